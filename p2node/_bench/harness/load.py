"""Many requests at once, from one trio process: in a closed loop, or by the clock."""

import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from itertools import cycle, islice
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

import trio

from p2node import aconnect
from p2node._bench.harness.processes import Cluster

_T = TypeVar("_T")
Request: TypeAlias = Callable[[Any], Awaitable[str | None]]  # Makes one request of a client, and may name its outcome.


class Tally:
    """What ends within a window of time. The fifth before it warms up, and fills the queues."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.offered_per_s = seconds, 0.0
        self._opens = perf_counter() + seconds / 5
        self.times_ms = defaultdict[str, list[float]](list)  # By outcome.

    @property
    def is_over(self) -> bool:
        return perf_counter() > self._opens + self.seconds

    def add(self, started: float, outcome: str | None) -> None:
        if (now := perf_counter()) >= self._opens and not self.is_over:
            self.times_ms[outcome or "done"].append(1000 * (now - started))

    async def time(self, request: Request, client: object) -> None:
        self.add(perf_counter(), await request(client))

    def of(self, *outcomes: str) -> list[float]:
        return [ms for outcome in outcomes or ["done"] for ms in self.times_ms.get(outcome, ())]

    def per_second(self, *outcomes: str) -> float:
        return len(self.of(*outcomes)) / self.seconds


async def closed_loop(clients: Iterator[object], request: Request, in_flight: int, seconds: float) -> Tally:
    async def work(client: object) -> None:
        while not tally.is_over:
            await tally.time(request, client)

    tally = Tally(seconds)
    async with trio.open_nursery() as nursery:
        for client in islice(clients, in_flight):
            nursery.start_soon(work, client)
    return tally


async def open_loop(clients: Iterator[object], request: Request, rate: float, seconds: float) -> Tally:
    """Requests go by the clock, whatever becomes of earlier ones. Otherwise a stall would delay only one."""
    tally, start, sent = Tally(seconds), perf_counter(), 0
    async with trio.open_nursery() as nursery:
        while not tally.is_over:
            while sent < rate * (perf_counter() - start) and not tally.is_over:
                nursery.start_soon(tally.time, request, next(clients))
                sent += 1
            await trio.sleep(max(start + sent / rate - perf_counter(), 0))
        tally.offered_per_s = sent / (perf_counter() - start)
    return tally


def drive_clients(
    dial: Callable[[str], Awaitable[Any]], addresses: Sequence[str], main: Callable[..., Awaitable[_T]], *arguments: Any
) -> _T:
    """Run `main(clients, *arguments)`, where `clients` yields a connection to each of the addresses in turn."""

    async def await_interrupt() -> None:
        """Raised at a random place in trio, Ctrl-C would wreck it."""
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async for _ in signals:
                raise KeyboardInterrupt

    async def run() -> _T:
        async with AsyncExitStack() as stack, trio.open_nursery() as nursery:
            nursery.start_soon(await_interrupt)
            clients = [await stack.enter_async_context(aclosing(await dial(address))) for address in addresses]
            result = await main(cycle(clients), *arguments)
            nursery.cancel_scope.cancel()
        return result

    try:
        return trio.run(run)
    except BaseExceptionGroup as group:
        first: BaseException = group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None


def drive(cluster: Cluster, main: Callable[..., Awaitable[_T]], *arguments: Any) -> _T:
    return drive_clients(lambda address: aconnect(address, autocommit=True), cluster.addresses, main, *arguments)
