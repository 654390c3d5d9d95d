"""One task reads all the connections that carry tuples. What they have at one moment makes one turn of the node."""

import selectors
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import trio

from p2node._network.outbox import Outbox
from p2node._network.tcp import Wire
from p2node._wire import ProtocolError

Pause: TypeAlias = Callable[[], Awaitable[None]]  # What a connection's own task must do before it is read again.

# A wake-up through trio costs as much as a small request. So after a turn the poller waits for the next one itself,
# while trio has nothing else to run. That keeps new connections and web pages waiting for at most so long.
_STAY_S = 0.004


class _Reader(NamedTuple):
    wire: Wire
    take: Callable[[], Pause | None]
    yield_to: Callable[[list[Outbox]], Pause | None] | None
    task: trio.lowlevel.Task
    pauses: list[Pause]  # The one for which its task has been woken.


async def _fail(error: Exception) -> None:
    raise error


class Poller:
    def __init__(self, end_turn: Callable[[], list[Outbox]], expects_threads: Callable[[], bool]) -> None:
        """`end_turn` returns the congested queues that it added to."""
        self._end_turn, self._expects_threads = end_turn, expects_threads
        self._selector = selectors.DefaultSelector()
        self._readers: dict[int, _Reader] = {}

    async def serve(
        self,
        wire: Wire,
        take: Callable[[], Pause | None],
        yield_to: Callable[[list[Outbox]], Pause | None] | None = None,
    ) -> None:
        """Call `take` whenever the wire has more bytes, and `yield_to` if that turn has met congestion.

        It ends only with an OSError or a ProtocolError, which `take` may raise too.
        Once it is cancelled, neither is called again.
        """
        reader, number = _Reader(wire, take, yield_to, trio.lowlevel.current_task(), []), wire.socket.fileno()

        def abort(_: object) -> trio.lowlevel.Abort:
            self._forget(number)
            return trio.lowlevel.Abort.SUCCEEDED

        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            pause = take()
            if (congested := self._end_turn()) and yield_to and not pause:
                pause = yield_to(congested)
            if not pause:
                self._selector.register(number, selectors.EVENT_READ)
                self._readers[number] = reader
                await trio.lowlevel.wait_task_rescheduled(abort)
                pause = reader.pauses.pop()
            await pause()

    async def run(self) -> None:
        selector: Any = self._selector  # Both epoll and kqueue have a descriptor of their own.
        while True:
            await trio.lowlevel.wait_readable(selector)
            leave_at, wait_s = time.monotonic() + _STAY_S, 0.0
            while ready := selector.select(wait_s):
                self._turn([key.fd for key, _ in ready])
                others = trio.lowlevel.current_statistics()
                wait_s = min(leave_at - time.monotonic(), others.seconds_to_next_deadline)
                if wait_s <= 0 or others.tasks_runnable or self._expects_threads():
                    break

    def close(self) -> None:
        self._selector.close()

    def _turn(self, numbers: list[int]) -> None:
        readers = self._readers
        for number in numbers:
            if reader := readers.get(number):
                try:
                    reader.wire.read()
                    if pause := reader.take():
                        self._wake(number, pause)
                except (OSError, ProtocolError) as error:
                    self._wake(number, partial(_fail, error))
        if congested := self._end_turn():
            for number in numbers:
                if (reader := readers.get(number)) and reader.yield_to and (pause := reader.yield_to(congested)):
                    self._wake(number, pause)

    def _wake(self, number: int, pause: Pause) -> None:
        if reader := self._forget(number):
            reader.pauses.append(pause)
            trio.lowlevel.reschedule(reader.task)

    def _forget(self, number: int) -> _Reader | None:
        if reader := self._readers.pop(number, None):
            self._selector.unregister(number)
        return reader
