import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from textwrap import indent

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from elements.values import ID_BITS, Row, Value, show
from p2node import sample
from p2node._cli.signals import interrupt_once
from p2node._client.connection import Connection
from p2node._client.sockets import SocketChannel, connect
from p2node._errors import DatabaseError, OperationalError
from p2node._local_cluster import LocalCluster

_AIRPORTS = "EWR", "JFK", "LGA"
_TIMEOUT_S = 30.0
_BAR_CELLS = 10
_CREATE = """CREATE TABLE week (day INTEGER, sched_dep_time INTEGER, carrier TEXT, flight INTEGER, origin TEXT,
                   dest TEXT, dep_delay INTEGER, arr_delay INTEGER, distance INTEGER) WITH (replicas = 3)"""
_QUESTION = """SELECT origin, count(*) AS flights, round(avg(dep_delay), 1) AS mean_delay
FROM week GROUP BY origin ORDER BY origin"""
_LIVE_QUESTION = "SELECT origin, max(dep_delay) AS longest_delay FROM week GROUP BY origin"
_LIVE_WRITES = (
    "INSERT INTO week (day, origin, dep_delay) VALUES (8, 'JFK', 999)",
    "DELETE FROM week WHERE day = 8",
)
_LEADER = """SELECT node, sum("rows") FROM p2_replicas WHERE table_name = 'week' AND role = 'leader' AND node != ?
GROUP BY node ORDER BY 2 DESC LIMIT 1"""


@click.command()
def demo() -> None:
    """Start four nodes, load a week of New York's flights, query and watch them, kill a node, and clean up."""
    interrupt_once()
    console, started = Console(highlight=False), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="p2node-demo-") as folder, LocalCluster(data=Path(folder)) as local:
        _heading(console, "Starting four nodes, each a process that runs chord.olg")
        local.start(1 + len(_AIRPORTS))
        _heading(console, "Giving each airport's departures of 1 to 7 January 2013 to a node of their own")
        holdings = _load(local.addresses)
        console.print(_ring_table(holdings))
        console.print(_delay_table(_query_delays(console, local.addresses[0])))
        _survive_a_kill(console, local)
    console.print(f"Stopped the nodes and removed their files, {time.monotonic() - started:.1f} s after the start.")
    console.print(f"Data: {sample.CREDIT}", style="dim")
    console.print("For a ring of your own: [bold]p2node cluster -n 5[/], then [bold]p2node sql[/]")


def _heading(console: Console, text: str) -> None:
    console.print(text, style="bold")


def _show_request(console: Console, text: str) -> None:
    console.print(Text(indent(text, "  "), style="cyan"), soft_wrap=True)


def _show_time(console: Console, rows: int, started: float) -> None:
    console.print(f"  {rows:,} rows in {(time.perf_counter() - started) * 1000:,.0f} ms", style="dim")


def _ask(address: str, name: str, *fields: Value) -> list[Row]:
    """Send one of the data tuples, and return the rows of its answer."""
    rows: list[Row] = []
    with connect(address, _TIMEOUT_S) as connection:
        connection.send(name, connection.node, connection.address, 1, *fields)
        try:
            while (reply := connection.receive(_TIMEOUT_S)).name == "rows":
                rows += reply.fields[2]
        except TimeoutError as error:
            raise OperationalError(f"{name}: {error}") from None
    if reply.name != "done":
        raise DatabaseError(f"{name} {reply.name}: {reply.fields[2]}")
    return rows


def _load(addresses: list[str]) -> dict[str, str]:
    """Return what each node holds."""
    flights, airlines = sample.flights(), sample.airlines()
    _ask(addresses[0], "insertData", "airlines", airlines)
    holdings = {addresses[0]: f"{len(airlines)} airline names"}
    for address, airport in zip(addresses[1:], _AIRPORTS, strict=True):
        departures = [flight for flight in flights if flight.origin == airport]
        _ask(address, "insertData", "flights", departures)
        holdings[address] = f"{len(departures):,} flights from {airport}"
    return holdings


def _first_row(address: str, table: str) -> Row:
    with closing(SocketChannel(address, _TIMEOUT_S)) as channel:
        rows: list[Row] = list(channel.request("dump", table))
    return rows[0] if rows else (address, None, "none yet")


def _table(*columns: Column | str, rows: Iterable[Iterable[str]]) -> Table:
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _ring_table(holdings: dict[str, str]) -> Table:
    ring = sorted((_first_row(address, "node")[1], address) for address in holdings)
    rows = [
        (f"{node_id >> (ID_BITS - 32):08x}", address, _first_row(address, "bestSucc")[2], holdings[address])
        for node_id, address in ring
    ]
    return _table(Column("Ring ID", style="cyan"), "Node", "Successor", "Holds", rows=rows)


def _query_delays(console: Console, address: str) -> list[Row]:
    def ask(name: str, *fields: Value) -> list[Row]:
        _show_request(console, f"{name}(@Node, Client, 1, {', '.join(map(show, fields))})")
        started = time.perf_counter()
        rows = _ask(address, name, *fields)
        _show_time(console, len(rows), started)
        return rows

    carrier, delay = (sample.Flight._fields.index(name) + 1 for name in ("carrier", "dep_delay"))
    _heading(console, "Aggregating delay by airline: each node sends only its partial results")
    delays = ask("aggregateData", "flights", (carrier,), ("*", delay, delay), ("count", "avg", "max"), "distributed")
    _heading(console, "Storing those rows as the table delays, and joining it with the airlines' names")
    _ask(address, "insertData", "delays", delays)
    return ask("joinStart", "delays", "airlines", (1,), (1,), ("==",), "broadcast")


def _delay_table(joined: list[Row]) -> Table:
    joined = sorted(joined, key=lambda row: -row[2])
    worst_mean = joined[0][2]
    rows = [
        (name, f"{count:,}", f"{mean:.1f} min", "■" * round(_BAR_CELLS * mean / worst_mean), f"{longest} min")
        for _, count, mean, longest, _, name in joined
    ]
    flights, mean, longest = (Column(title, justify="right") for title in ("Flights", "Mean delay", "Longest"))
    return _table("Airline", flights, mean, Column(style="yellow"), longest, rows=rows)


def _survive_a_kill(console: Console, local: LocalCluster) -> None:
    _heading(console, "Loading the whole week into a table that keeps each row on three of the four nodes")
    _show_request(console, _CREATE)
    local.settle()
    with connect(local.addresses[0], _TIMEOUT_S, autocommit=True) as db:
        db.execute(_CREATE)
        flights, started = sample.flights(), time.perf_counter()
        db.executemany(f"INSERT INTO week VALUES ({', '.join('?' * len(sample.Flight._fields))})", flights)
        _show_time(console, len(flights), started)
        _watch_delays(console, db, local.addresses[-1])
        _heading(console, "Asking in SQL")
        before = _query_airports(console, db)
        local.settle()
        ((address, rows),) = db.execute(_LEADER, (db.node,))
        _heading(console, f"Killing {address}, the leader for {rows:,} of those rows, and asking again")
        victim = local.nodes[local.addresses.index(address)]
        victim.process.kill()
        victim.wait()
        if _query_airports(console, db) != before:
            raise DatabaseError("the answer changed when a node was killed")
    console.print("The same answer: the other copies elected a new leader.")


def _watch_delays(console: Console, db: Connection, address: str) -> None:
    def show_change() -> None:
        if not (change := watch.poll(_TIMEOUT_S)):
            raise OperationalError(f"the watch saw no change within {_TIMEOUT_S:g} s")
        for diff, (origin, delay) in sorted(change, key=lambda each: each[1][0]):
            console.print(Text(f"  {diff:+}  {origin}  {delay} min", style="green" if diff > 0 else "red"))
        _show_time(console, len(change), started)

    _heading(console, f"Watching a query on {address}, while writing to {db.node}")
    _show_request(console, _LIVE_QUESTION)
    started = time.perf_counter()
    with connect(address, _TIMEOUT_S) as subscriber, subscriber.watch(_LIVE_QUESTION) as watch:
        show_change()
        for write in _LIVE_WRITES:
            _show_request(console, write)
            started = time.perf_counter()
            db.execute(write)
            show_change()


def _query_airports(console: Console, db: Connection) -> list[Row]:
    _show_request(console, _QUESTION)
    started = time.perf_counter()
    rows = db.execute(_QUESTION).fetchall()
    _show_time(console, len(rows), started)
    numbers = (Column(title, justify="right") for title in ("flights", "mean_delay"))
    console.print(_table("origin", *numbers, rows=(map(str, row) for row in rows)))
    return rows
