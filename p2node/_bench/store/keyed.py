"""Keyed reads and writes, on p2node and on etcd. One workload drives both, and every value read is checked.

Requests go to the three nodes in turn, whichever leads the key, so on both sides about a third go to its leader.
In lines of their own, p2node's connections are given all the addresses and direct="all", and so ask the leader.
A client's `ask` writes a value, or without one returns the key's values.
"""

import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice, product
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from p2node import Connection, aconnect
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.load import closed_loop, drive_clients
from p2node._bench.harness.processes import NODES, Cluster, fresh_cluster, scratch_folder
from p2node._bench.harness.report import Report, amount, spread
from p2node._bench.harness.timing import lap, take_turns
from p2node._bench.store.etcd import AsyncEtcdClient, EtcdClient, etcd_cluster
from p2node._bench.store.http_client import HttpClient
from p2node._bench.store.libsql import PIPELINE, StandardHttpClient, first_column, pipeline
from p2node._keys.issuing import found

_KEYS = [f"key{number:04}" for number in range(256)]
_VALUE_LENGTH = 100
_IN_FLIGHT = 32
_WARM_UP = 10  # Reads on each new connection.
_KINDS = "read", "write"
_READ, _WRITE = "SELECT v FROM kv WHERE k = ?", "INSERT OR REPLACE INTO kv VALUES (?, ?)"


class _Client:
    def __init__(self, db: Connection) -> None:
        self._db, self.close = db, db.close

    def ask(self, key: str, value: str | None = None) -> list[str]:
        cursor = self._db.execute(_WRITE, (key, value)) if value else self._db.execute(_READ, (key,))
        return [] if value else [stored for (stored,) in cursor.fetchall()]


class _AsyncClient:
    def __init__(self, db: Any) -> None:
        self._db, self.aclose = db, db.aclose

    async def ask(self, key: str, value: str | None = None) -> list[str]:
        cursor = await (self._db.execute(_WRITE, (key, value)) if value else self._db.execute(_READ, (key,)))
        return [] if value else [stored for (stored,) in await cursor.fetchall()]


class _LibsqlClient:
    def __init__(self, http: HttpClient | StandardHttpClient) -> None:
        self._http, self.close = http, http.close

    def ask(self, key: str, value: str | None = None) -> list[str]:
        return first_column(self._http.post(PIPELINE, pipeline(_WRITE, key, value) if value else pipeline(_READ, key)))


@dataclass
class System:
    name: str
    addresses: Sequence[Any]  # For each node, what a connection to it is given.
    dial: Callable[[Any], _Client | _LibsqlClient | EtcdClient]
    dial_async: Callable[[Any], Awaitable[_AsyncClient | AsyncEtcdClient]]
    random: Random
    _written: dict[str, str] = field(default_factory=dict)

    def _value(self, kind: str, key: str) -> str | None:
        if kind == "read":
            return None
        self._written[key] = self.random.randbytes(_VALUE_LENGTH // 2).hex()
        return self._written[key]

    def _check(self, kind: str, key: str, values: list[str]) -> None:
        require(kind == "write" or values == [self._written[key]], f"{self.name} did not return the last value written")

    def sweep(self, kind: str) -> None:
        """Write every key at the first node, or check every key at the last."""
        with closing(self.dial(self.addresses[0 if kind == "write" else -1])) as client:
            for key in _KEYS:
                self._check(kind, key, client.ask(key, self._value(kind, key)))

    def latencies_ms(self, kind: str, count: int) -> list[float]:
        """One request at a time. Request K goes to node K modulo the number of nodes."""
        times_ms: list[float] = []
        with ExitStack() as stack:
            clients = [stack.enter_context(closing(self.dial(address))) for address in self.addresses]
            for client, key in product(clients, _KEYS[:_WARM_UP]):
                self._check("read", key, client.ask(key))
            for client in islice(cycle(clients), count):
                value = self._value(kind, key := self.random.choice(_KEYS))
                with lap(times_ms):
                    values = client.ask(key, value)
                self._check(kind, key, values)
        return times_ms

    def rate(self, kind: str, seconds: float) -> float:
        """Each connection has one request in flight, and keys of its own, so that it knows their values."""

        async def request(share: tuple[_AsyncClient | AsyncEtcdClient, list[str]]) -> None:
            client, key = share[0], self.random.choice(share[1])
            self._check(kind, key, await client.ask(key, self._value(kind, key)))

        async def work(clients: Iterator[object]) -> float:
            shares = ((client, _KEYS[number::_IN_FLIGHT]) for number, client in enumerate(clients))
            return (await closed_loop(shares, request, _IN_FLIGHT, seconds)).per_second()

        return drive_clients(self.dial_async, list(islice(cycle(self.addresses), _IN_FLIGHT)), work)


@contextmanager
def _filled(system: System) -> Iterator[System]:
    system.sweep("write")
    yield system
    system.sweep("read")


@contextmanager
def _p2node(name: str, seed: int, *arguments: str, keys: Path | None = None) -> Iterator[tuple[System, Cluster]]:
    def dial(address: str | list[str]) -> _Client:
        db = cluster.connect(address)
        db.direct = "all"  # With one address, that means nothing.
        return _Client(db)

    async def dial_async(address: str | list[str]) -> _AsyncClient:
        return _AsyncClient(await aconnect(address, autocommit=True, tls=cluster.admin_key, direct="all"))

    with fresh_cluster(*arguments, keys=keys) as (cluster, db):
        db.execute("CREATE TABLE kv (k TEXT PRIMARY KEY, v TEXT)")
        cluster.settle()
        system = System(name, cluster.addresses, dial, dial_async, Random(seed))
        with _filled(system):
            yield system, cluster


def _asking_leaders(system: System) -> System:
    """The same cluster and values."""
    addresses = list(system.addresses)
    return replace(system, name="direct", addresses=[addresses[at:] + addresses[:at] for at in range(NODES)])


def _compare(report: Report, title: str, how: str, unit: str, values: dict[str, float]) -> None:
    """`values` are p2node's, p2node's when it asks the leaders, and etcd's if it is there."""
    ours, direct, *theirs = values.items()
    if theirs:
        report.compare(f"{title}, {how}", unit, "etcd, asked alike", dict([ours, *theirs]))
    else:
        report.add(f"{title}, {how}", amount(ours[1], unit), "Missing: etcd is not installed", dict([ours]))
    report.compare(f"{title}, asking each key's leader", unit, f"p2node, {how}", dict([direct, ours]))


def _latency(report: Report, systems: Sequence[System], count: int, rounds: int, kind: str) -> None:
    title, values = f"Keyed {kind}, median latency", {}
    turns = take_turns(title, rounds, systems, lambda system: system.latencies_ms(kind, count))
    for system, samples in zip(systems, (list(chain(*each)) for each in turns), strict=True):
        by_node = {f"node {number + 1}": median(samples[number::NODES]) for number in range(NODES)}
        row = {"request": kind, "system": system.name, **spread(samples), **by_node}
        report.tables.setdefault("Latency in ms, and its median by the node asked", []).append(row)
        values[f"{system.name}_ms"] = median(samples)
    _compare(report, title, "asking each node in turn", "ms", values)


def _rates(systems: Sequence[System], seconds: float, rounds: int, kind: str) -> dict[str, float]:
    turns = take_turns(f"{kind}s a second", rounds, systems, lambda system: system.rate(kind, seconds))
    return {f"{system.name}_per_s": median(rates) for system, rates in zip(systems, turns, strict=True)}


def against_etcd(report: Report, only: list[str], requests: int, seconds: float, rounds: int, seed: int) -> None:
    with ExitStack() as stack:
        ours, _ = stack.enter_context(_p2node("p2node", seed))
        systems = [ours, _asking_leaders(ours)]
        if program := shutil.which("etcd"):
            progress(f"starting {NODES} etcd nodes")
            addresses = stack.enter_context(etcd_cluster(program, stack.enter_context(scratch_folder()), NODES))
            etcd = System("etcd", addresses, EtcdClient, AsyncEtcdClient.dial, Random(seed))
            systems.append(stack.enter_context(_filled(etcd)))
        else:
            progress("etcd is not installed, so the baseline is missing; on Debian, install etcd-server")
        for kind in _KINDS if "latency" in only else ():
            _latency(report, systems, NODES * requests, rounds, kind)
        for kind in _KINDS if "throughput" in only else ():
            title = f"Keyed {kind}s, {_IN_FLIGHT} in flight"
            _compare(report, title, "spread over the nodes", "a second", _rates(systems, seconds, rounds, kind))


def http_cost(report: Report, requests: int, rounds: int, seed: int) -> None:
    """One cluster, read by libSQL's protocol and by its own."""
    with _p2node("native", seed, "--libsql", "0") as (native, cluster):
        addresses = [node.libsql.removeprefix("http://") for node in cluster.nodes]
        by_http = {
            "the client that asks etcd": lambda address: _LibsqlClient(HttpClient(address)),
            "Python's http.client": lambda address: _LibsqlClient(StandardHttpClient(address)),
        }
        systems = [
            native,
            *(replace(native, name=how, addresses=addresses, dial=dial) for how, dial in by_http.items()),
        ]
        turns = take_turns("HTTP", rounds, systems, lambda system: system.latencies_ms("read", NODES * requests))
        native_ms, *others_ms = (median(chain(*each)) for each in turns)
        for how, http_ms in zip(by_http, others_ms, strict=True):
            values = {"http_ms": http_ms, "native_ms": native_ms}
            report.compare(f"Keyed read by HTTP, median latency, with {how}", "ms", "The native protocol", values)


def tls_cost(report: Report, seed: int, seconds: float, rounds: int) -> None:
    """Two clusters, one with TLS between its nodes and to its clients. Handshakes come before the clock starts."""
    with scratch_folder() as keys:
        found(keys)
        with _p2node("tls", seed, keys=keys) as (secure, _), _p2node("plain", seed) as (plain, _):
            for kind in _KINDS:
                rates = _rates([secure, plain], seconds, rounds, kind)
                report.compare(f"Keyed {kind}s with TLS, {_IN_FLIGHT} in flight", "a second", "Without TLS", rates)
