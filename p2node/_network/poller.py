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
# unless a timer, a job or a full socket needs the loop. Handshakes and web pages wait for at most so long.
_STAY_S = 0.01


class _Reader(NamedTuple):
    wire: Wire
    take: Callable[[], Pause | None]
    yield_to: Callable[[list[Outbox]], Pause | None] | None
    task: trio.lowlevel.Task
    pauses: list[Pause]  # The one for which its task has been woken.


async def _fail(error: Exception) -> None:
    raise error


class Poller:
    def __init__(self, end_turn: Callable[[], list[Outbox]], free_s: Callable[[], float]) -> None:
        """`end_turn` returns the congested queues that it added to, and `free_s` how long no task needs to run."""
        self._end_turn, self._free_s = end_turn, free_s
        self._leave_at = 0.0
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

    def listen(self, descriptor: int, hear: Callable[[], object]) -> None:
        """Call `hear` within a turn whenever this can be read."""
        self._selector.register(descriptor, selectors.EVENT_READ, hear)

    async def run(self) -> None:
        selector: Any = self._selector  # Both epoll and kqueue have a descriptor of their own.
        while True:
            await trio.lowlevel.wait_readable(selector)
            self._leave_at, wait_s = time.monotonic() + _STAY_S, 0.0
            while ready := selector.select(wait_s):
                self._turn(ready)
                if (wait_s := min(self._leave_at - time.monotonic(), self._free_s())) <= 0:
                    break

    def leave(self) -> None:
        """Another task is about to run."""
        self._leave_at = 0.0

    def close(self) -> None:
        self._selector.close()

    def _turn(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        readers = self._readers
        for key, _ in ready:
            if key.data:
                key.data()
            elif reader := readers.get(number := key.fd):
                try:
                    reader.wire.read()
                    if pause := reader.take():
                        self._wake(number, pause)
                except (OSError, ProtocolError) as error:
                    self._wake(number, partial(_fail, error))
        if congested := self._end_turn():
            for key, _ in ready:
                if (reader := readers.get(key.fd)) and reader.yield_to and (pause := reader.yield_to(congested)):
                    self._wake(key.fd, pause)

    def _wake(self, number: int, pause: Pause) -> None:
        if reader := self._forget(number):
            reader.pauses.append(pause)
            trio.lowlevel.reschedule(reader.task)

    def _forget(self, number: int) -> _Reader | None:
        if reader := self._readers.pop(number, None):
            self._selector.unregister(number)
            self.leave()
        return reader
