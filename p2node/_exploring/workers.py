"""Processes that do tasks, and hand back the results in the order of the tasks."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable
from multiprocessing.pool import AsyncResult
from typing import Any, Generic, TypeVar

from elements.errors import Error

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_work: Callable[[Any], Any]  # In a worker.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _prepare(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent ends them.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _do(task: Any) -> Any:
    return _work(task)


class Workers(Generic[_Task, _Result]):
    """They are forked, so `work` may be a closure, and what has been compiled is not compiled again."""

    def __init__(self, work: Callable[[_Task], _Result], count: int) -> None:
        others = set(multiprocessing.active_children())
        self._pool = multiprocessing.get_context("fork").Pool(count, _prepare, (work,))
        self._processes = set(multiprocessing.active_children()) - others
        self._pending: deque[AsyncResult[_Result]] = deque()

    def __len__(self) -> int:
        return len(self._pending)

    def give(self, task: _Task) -> None:
        self._pending.append(self._pool.apply_async(_do, (task,)))

    def take(self, timeout_s: float) -> _Result | None:
        """The oldest task's result, if it comes in time."""
        self._pending[0].wait(timeout_s)
        if self._pending[0].ready():
            return self._pending.popleft().get()
        for process in self._processes:
            if process.exitcode is not None:  # The pool would wait for its task for ever.
                raise Error(f"a process of the search ended with status {process.exitcode}")
        return None

    def close(self) -> None:
        self._pool.terminate()
        self._pool.join()
