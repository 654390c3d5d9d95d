"""Processes that do tasks, and hand back the results in the order of the tasks.

Each has a pipe of its own, so it can be killed at any moment. The standard pools share locks and queues among their
workers, and can hang when one dies or is stopped in mid-task.
"""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

from elements.errors import Error

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_TASKS_EACH = 2  # So that a worker need not wait for its next.


def _serve(work: Callable[[Any], Any], pipe: Connection, parents_ends: Iterable[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent ends them.
    for end in parents_ends:  # Or the parent's death would not close them.
        end.close()
    with suppress(EOFError, ConnectionError):
        while True:
            task = pipe.recv()
            try:
                result = work(task)
            except Exception as error:
                result = error
            pipe.send(result)


class Workers(Generic[_Task, _Result]):
    """They are forked, so `work` may be a closure, and what has been compiled is not compiled again."""

    def __init__(self, work: Callable[[_Task], _Result], jobs: int) -> None:
        self._processes: dict[Connection, BaseProcess] = {}
        self._running: dict[Connection, deque[int]] = {}
        self._waiting: deque[tuple[int, _Task]] = deque()
        self._results: dict[int, _Result | Exception] = {}
        self._numbers, self._untaken = count(), deque[int]()
        context = multiprocessing.get_context("fork")
        for _ in range(jobs):
            ours, theirs = context.Pipe()
            self._running[ours] = deque()
            self._processes[ours] = context.Process(target=_serve, args=(work, theirs, self._running), daemon=True)
            self._processes[ours].start()
            theirs.close()

    def __len__(self) -> int:
        return len(self._untaken)

    def give(self, task: _Task) -> None:
        self._untaken.append(next(self._numbers))
        self._waiting.append((self._untaken[-1], task))

    def take(self, timeout_s: float) -> _Result | None:
        """The oldest task's result, if it is there after at most this wait."""
        for pipe, running in self._running.items():
            while self._waiting and len(running) < _TASKS_EACH:
                number, task = self._waiting.popleft()
                running.append(number)
                with suppress(ConnectionError):  # Reading will tell why.
                    pipe.send(task)
        ready = wait(list(self._running), 0 if self._untaken[0] in self._results else timeout_s)
        for pipe in self._running:
            if pipe in ready:
                self._receive(pipe)
        if self._untaken[0] not in self._results:
            return None
        if isinstance(result := self._results.pop(self._untaken.popleft()), Exception):
            raise result
        return result

    def _receive(self, pipe: Connection) -> None:
        try:
            result = pipe.recv()
        except (EOFError, OSError):
            self._processes[pipe].join()
            raise Error(f"a process of the search ended with status {self._processes[pipe].exitcode}") from None
        self._results[self._running[pipe].popleft()] = result

    def close(self) -> None:
        for pipe, process in self._processes.items():
            process.kill()
            process.join()
            pipe.close()
