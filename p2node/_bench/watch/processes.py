"""On three real processes: the delay of a change, and the writes that watches leave room for."""

from collections.abc import Iterator
from random import Random
from statistics import mean, median
from time import sleep
from typing import Any

import trio

from p2node._bench.harness.load import closed_loop, drive
from p2node._bench.harness.processes import NODES, fresh_cluster
from p2node._bench.harness.report import Report, spread
from p2node._bench.harness.timing import lap, take_turns
from p2node._bench.watch.sales import BY_CITY, PATIENCE_S, PAUSE_S, WRITE, Copy, fill

_SALES = 2000
_IN_FLIGHT, _ROUNDS = 24, 2
_TOTAL = "SELECT count(*), sum(amount) FROM sale"
_QUERIES = (
    _TOTAL,
    BY_CITY,
    "SELECT id, amount FROM sale WHERE amount > 90",
    "SELECT id, customer, amount FROM sale WHERE customer = 7",
    "SELECT DISTINCT amount FROM sale",
    "SELECT customer, sum(amount) FROM sale GROUP BY customer",
    "SELECT min(amount), max(amount) FROM sale",
    "SELECT id, amount FROM sale ORDER BY amount DESC, id LIMIT 10",
    "SELECT amount / 10, count(*) FROM sale GROUP BY 1",
    "SELECT sale.id, amount FROM sale JOIN customer ON customer.id = customer WHERE city = 'city 3'",
)


def latency(report: Report, changes: int) -> None:
    """The clock starts when the write is sent. Writes to an unwatched table come in between, on nodes just as idle."""
    plain, written, seen = list[float](), list[float](), list[float]()
    with fresh_cluster() as (cluster, db):
        fill(db, _SALES)
        db.execute("CREATE TABLE unwatched (id INTEGER PRIMARY KEY, amount INTEGER)")
        db.executemany("INSERT INTO unwatched VALUES (?, 0)", [(key,) for key in range(_SALES)])
        cluster.settle()
        for number, address in enumerate(cluster.addresses):  # One of them runs the query, and so is a hop nearer.
            with cluster.connect(address) as subscriber, subscriber.watch(_TOTAL) as watch:
                copy = Copy(watch.poll(0))
                for key in range(number, changes, NODES):
                    sleep(PAUSE_S / 2)
                    with lap(plain):
                        db.execute(WRITE.replace("sale", "unwatched"), (key,))
                    sleep(PAUSE_S / 2)
                    with lap(seen):
                        with lap(written):
                            db.execute(WRITE, (key,))
                        copy.expect(watch.poll(PATIENCE_S))
                copy.check(db.execute(_TOTAL))
    samples = {"an unwatched write": plain, "a watched write": written, "a watched write and its change": seen}
    rows = [{"what": what, **spread(each)} for what, each in samples.items()]
    report.tables[f"{1 / PAUSE_S:.0f} watched writes a second, with times in ms"] = rows
    title = f"Median time from sending a write to a subscriber's change, on {NODES} processes at light load"
    report.compare(title, "ms", "A keyed write", {"change_ms": median(seen), "write_ms": median(plain)})


async def _writes_per_s(clients: Iterator[Any], queries: tuple[str, ...], seconds: float, random: Random) -> float:
    async def write(db: Any) -> None:
        await db.execute(WRITE, (random.randrange(_SALES),))

    async def follow(db: Any, sql: str, task_status: trio.TaskStatus[None]) -> None:
        with await db.watch(sql) as watch:
            copy = Copy(await watch.poll(0))
            task_status.started()
            while not stopped.is_set():
                copy.apply(await watch.poll(PAUSE_S))
            rows = await (await db.execute(sql)).fetchall()
            while not copy.equals(rows) and (change := await watch.poll(PATIENCE_S)):
                copy.apply(change)
            copy.check(rows)

    stopped = trio.Event()
    async with trio.open_nursery() as nursery:
        for sql in queries:
            await nursery.start(follow, next(clients), sql)
        tally = await closed_loop(clients, write, _IN_FLIGHT, seconds)
        stopped.set()
    return tally.per_second()


def throughput(report: Report, seconds: float, seed: int) -> None:
    def rate(queries: tuple[str, ...]) -> float:
        return drive(cluster, _writes_per_s, queries, seconds / _ROUNDS, random)

    title, random = f"Keyed writes with {len(_QUERIES)} watches of their table, on {NODES} processes", Random(seed)
    with fresh_cluster() as (cluster, db):
        fill(db, _SALES)
        cluster.settle()
        alone, watched = take_turns(title, _ROUNDS, [(), _QUERIES], rate)
    report.tables[f"Keyed writes a second, {_IN_FLIGHT} at a time"] = [
        {"round": n + 1, "no watches": alone[n], f"{len(_QUERIES)} watches": watched[n]} for n in range(_ROUNDS)
    ]
    report.compare(title, "a second", "With none", {"watched_per_s": mean(watched), "alone_per_s": mean(alone)})
