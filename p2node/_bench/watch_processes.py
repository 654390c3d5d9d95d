"""On three real processes: the delay of a change, and the writes that watches leave room for."""

from random import Random
from statistics import mean, median
from time import perf_counter, sleep

import trio

from p2node._bench.command import progress
from p2node._bench.orders_cluster import clients
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import NODES, fresh_cluster
from p2node._bench.watch_sales import BY_CITY, PATIENCE_S, PAUSE_S, WRITE, Copy, fill
from p2node._client.async_connection import AsyncConnection
from p2node._client.sockets import connect
from p2node._local_cluster import LocalCluster

_SALES = 2000
_MOST_DELAY, _LEAST_THROUGHPUT = 10, 0.7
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
    progress(f"the delay of a change on {NODES} nodes")
    plain: list[float] = []
    written: list[float] = []
    seen: list[float] = []
    with fresh_cluster() as local, connect(local.addresses[0], autocommit=True) as db:
        fill(db, _SALES)
        db.execute("CREATE TABLE unwatched (id INTEGER PRIMARY KEY, amount INTEGER)")
        db.executemany("INSERT INTO unwatched VALUES (?, 0)", [(key,) for key in range(_SALES)])
        local.settle()
        for number, address in enumerate(local.addresses):  # One of them runs the stream, and so is a hop nearer.
            with connect(address) as subscriber, subscriber.watch(_TOTAL) as watch:
                copy = Copy(watch.poll(0))
                for key in range(number, changes, NODES):
                    sleep(PAUSE_S / 2)
                    started = perf_counter()
                    db.execute(WRITE.replace("sale", "unwatched"), (key,))
                    plain.append(perf_counter() - started)
                    sleep(PAUSE_S / 2)
                    started = perf_counter()
                    db.execute(WRITE, (key,))
                    written.append(perf_counter() - started)
                    copy.expect(watch.poll(PATIENCE_S))
                    seen.append(perf_counter() - started)
                copy.check(db.execute(_TOTAL))
    samples = {"an unwatched write": plain, "a watched write": written, "a watched write and its change": seen}
    report.tables[f"{1 / PAUSE_S:.0f} watched writes a second, with times in ms"] = [
        {"what": what, "count": len(each), "median": 1000 * median(each), "longest": 1000 * max(each)}
        for what, each in samples.items()
    ]
    write_ms, seen_ms = 1000 * median(plain), 1000 * median(seen)
    ratio = seen_ms / write_ms
    report.measures.append(
        Measure(
            f"Median time from sending a write to a subscriber's change, on {NODES} processes at light load",
            f"A keyed write: {write_ms:.2f} ms",
            f"at most {_MOST_DELAY}x",
            f"{ratio:.2f}x ({seen_ms:.2f} ms)",
            ratio <= _MOST_DELAY,
            {"write_ms": write_ms, "change_ms": seen_ms, "ratio": ratio},
        )
    )
    report.charts.append(Bars("Median time", "ms", {"keyed write": write_ms, "to a subscriber": seen_ms}))


async def _writes_per_s(local: LocalCluster, queries: tuple[str, ...], seconds: float, random: Random) -> float:
    """The fifth before the time that counts warms up."""
    commits, has_stopped = 0, False

    async def write(db: AsyncConnection) -> None:
        nonlocal commits
        while perf_counter() < opens + seconds:
            await db.execute(WRITE, (random.randrange(_SALES),))
            commits += opens <= perf_counter() < opens + seconds

    async def follow(db: AsyncConnection, sql: str, task_status: trio.TaskStatus[None]) -> None:
        with await db.watch(sql) as watch:
            copy = Copy(await watch.poll(0))
            task_status.started()
            while not has_stopped:
                copy.apply(await watch.poll(PAUSE_S))
            rows = await (await db.execute(sql)).fetchall()
            while not copy.equals(rows) and (change := await watch.poll(PATIENCE_S)):
                copy.apply(change)
            copy.check(rows)

    async with clients(local) as (nursery, connections):
        for sql in queries:
            await nursery.start(follow, next(connections), sql)
        opens = perf_counter() + seconds / 5
        async with trio.open_nursery() as writers:
            for _ in range(_IN_FLIGHT):
                writers.start_soon(write, next(connections))
        has_stopped = True
    return commits / seconds


def throughput(report: Report, seconds: float, seed: int) -> None:
    progress(f"writes on {NODES} nodes, with {len(_QUERIES)} watches and without")
    random = Random(seed)
    with fresh_cluster() as local:
        with connect(local.addresses[0], autocommit=True) as db:
            fill(db, _SALES)
        local.settle()
        rounds = [
            [trio.run(_writes_per_s, local, queries, seconds / _ROUNDS, random) for queries in ((), _QUERIES)]
            for _ in range(_ROUNDS)
        ]
    report.tables[f"Keyed writes a second, {_IN_FLIGHT} at a time"] = [
        {"round": number, "no watches": alone, f"{len(_QUERIES)} watches": watched}
        for number, (alone, watched) in enumerate(rounds, 1)
    ]
    alone, watched = map(mean, zip(*rounds, strict=True))
    ratio = watched / alone if alone else 0.0
    report.measures.append(
        Measure(
            f"Keyed writes with {len(_QUERIES)} different watches of their table, on {NODES} processes",
            f"With none: {alone:,.0f} a second",
            f"at least {_LEAST_THROUGHPUT:.0%}",
            f"{ratio:.0%} ({watched:,.0f} a second)",
            ratio >= _LEAST_THROUGHPUT,
            {"alone_per_s": alone, "watched_per_s": watched, "ratio": ratio},
        )
    )
    report.charts.append(Bars("Keyed writes", "a second", {"no watches": alone, f"{len(_QUERIES)} watches": watched}))
