"""The shop on three real processes, and the clients that drive it from one trio process."""

import signal
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from itertools import cycle
from time import perf_counter

import trio

from p2node._bench.command import progress
from p2node._bench.orders_shop import Shop, Transaction
from p2node._bench.store_cluster import NODES, fresh_cluster
from p2node._client.async_connection import AsyncConnection, aconnect
from p2node._client.sockets import connect
from p2node._errors import Conflict, IntegrityError, OutcomeUnknown, Unavailable
from p2node._local_cluster import LocalCluster


@contextmanager
def open_shop(customers: int, seed: int) -> Iterator[tuple[LocalCluster, Shop]]:
    progress(f"loading {customers:,} customers on {NODES} nodes")
    with fresh_cluster() as local, connect(local.addresses[0], autocommit=True) as db:
        shop = Shop(customers, seed)
        shop.fill(db, NODES)
        local.settle()
        yield local, shop
        progress("checking money and stock")
        shop.audit(db)


@asynccontextmanager
async def clients(local: LocalCluster) -> AsyncIterator[tuple[trio.Nursery, Iterator[AsyncConnection]]]:
    """A nursery, and a connection to each node in turn. Raised at a random place in trio, Ctrl-C would wreck it."""

    async def await_interrupt() -> None:
        async for _ in signals:
            raise KeyboardInterrupt

    async with AsyncExitStack() as stack:
        signals = stack.enter_context(trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM))
        connections = [await stack.enter_async_context(aconnect(each, autocommit=True)) for each in local.addresses]
        try:
            async with trio.open_nursery() as watcher:
                watcher.start_soon(await_interrupt)
                async with trio.open_nursery() as nursery:
                    yield nursery, cycle(connections)
                watcher.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            first: BaseException = group
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None


def percentile(samples: list[float], share: float) -> float:
    return sorted(samples)[int(share * len(samples))]


class Tally:
    """What ends within a window of time. The fifth before it warms up, and fills the queues."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._opens = perf_counter() + seconds / 5
        self.latencies_ms = defaultdict[str, list[float]](list)  # By the kind that committed, or else the outcome.
        self.commits = Counter[str]()

    @property
    def is_over(self) -> bool:
        return perf_counter() > self._opens + self.seconds

    @property
    def per_second(self) -> float:
        return self.commits.total() / self.seconds

    def add(self, transaction: Transaction, started: float, failure: str | None) -> None:
        if (now := perf_counter()) >= self._opens and not self.is_over:
            self.latencies_ms[failure or transaction.kind].append(1000 * (now - started))
            self.commits[transaction.kind] += not failure

    def count(self, outcome: str) -> int:
        return len(self.latencies_ms.get(outcome, ()))


async def perform(db: AsyncConnection, shop: Shop, transaction: Transaction, tally: Tally) -> None:
    started, failure = perf_counter(), None
    try:
        for cursor in await db.execute_program(transaction.program):
            await cursor.fetchall()
    except IntegrityError:
        shop.decline(transaction)
        failure = "no credit"
    except (Conflict, Unavailable) as error:
        shop.postpone(transaction)
        failure = "conflict" if isinstance(error, Conflict) else "refused" if "overloaded" in str(error) else "failed"
    except OutcomeUnknown:
        shop.doubt(transaction)
        failure = "failed"
    else:
        shop.commit(transaction)
    tally.add(transaction, started, failure)


async def closed_loop(local: LocalCluster, shop: Shop, mix: dict[str, int], seconds: float, in_flight: int) -> Tally:
    async def work(db: AsyncConnection) -> None:
        while not tally.is_over:
            await perform(db, shop, next(transactions), tally)

    async with clients(local) as (nursery, connections):
        tally, transactions = Tally(seconds), shop.transactions(mix)
        for _ in range(in_flight):
            nursery.start_soon(work, next(connections))
    return tally
