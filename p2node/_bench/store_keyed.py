"""Keyed reads and writes, on p2node and on etcd. One workload drives both, and every value read is checked.

Requests go to the three nodes in turn, whichever leads the key, so on both sides about a third go to its leader.
"""

import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import median, quantiles
from time import perf_counter
from typing import Self

import trio

from elements.errors import Error
from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import NODES, fresh_cluster, scratch_folder
from p2node._bench.store_etcd import AsyncEtcdClient, EtcdClient, etcd_cluster
from p2node._client.async_connection import AsyncConnection, aconnect
from p2node._client.sockets import connect
from p2node._columns import Cell

_KEYS = [f"key{number:04}" for number in range(256)]
_VALUE_LENGTH = 100
_IN_FLIGHT = 32
_WARM_UP = 10  # Reads on each new connection.
_KINDS = "read", "write"
_MOST_TLS_COST = 0.25
_MOST_LATENCY = {"read": 1.5, "write": 2.0}
_READ, _WRITE = "SELECT v FROM kv WHERE k = ?", "INSERT OR REPLACE INTO kv VALUES (?, ?)"
_NO_BASELINE = "Missing: etcd is not installed"


class _Client:
    def __init__(self, address: str, tls: Path | None) -> None:
        self._db = connect(address, autocommit=True, tls=tls)

    def read(self, key: str) -> str | None:
        rows = self._db.execute(_READ, (key,)).fetchall()
        return rows[0][0] if rows else None

    def write(self, key: str, value: str) -> None:
        self._db.execute(_WRITE, (key, value))

    def close(self) -> None:
        self._db.close()


class _AsyncClient:
    def __init__(self, db: AsyncConnection) -> None:
        self._db = db

    @classmethod
    async def dial(cls, address: str, tls: Path | None) -> Self:
        return cls(await aconnect(address, autocommit=True, tls=tls))

    async def read(self, key: str) -> str | None:
        rows = await (await self._db.execute(_READ, (key,))).fetchall()
        return rows[0][0] if rows else None

    async def write(self, key: str, value: str) -> None:
        await self._db.execute(_WRITE, (key, value))

    async def aclose(self) -> None:
        await self._db.aclose()


@dataclass
class System:
    name: str
    addresses: Sequence[str]
    dial: Callable[[str], _Client | EtcdClient]
    dial_async: Callable[[str], Awaitable[_AsyncClient | AsyncEtcdClient]]
    random: Random
    _written: dict[str, str] = field(default_factory=dict)

    def _next_value(self, key: str) -> str:
        value = self._written[key] = self.random.randbytes(_VALUE_LENGTH // 2).hex()
        return value

    def _check(self, key: str, value: str | None) -> None:
        require(value == self._written.get(key), f"{self.name} did not return the last value written")

    def fill(self) -> None:
        with closing(self.dial(self.addresses[0])) as client:
            for key in _KEYS:
                client.write(key, self._next_value(key))

    def check_all(self) -> None:
        with closing(self.dial(self.addresses[-1])) as client:
            for key in _KEYS:
                self._check(key, client.read(key))

    def latencies_ms(self, kind: str, count: int) -> list[float]:
        """One request at a time. Request K goes to node K modulo the number of nodes."""
        with ExitStack() as stack:
            clients = [stack.enter_context(closing(self.dial(address))) for address in self.addresses]
            for client, key in product(clients, _KEYS[:_WARM_UP]):
                self._check(key, client.read(key))
            latencies = []
            for number in range(count):
                client, key = clients[number % NODES], self.random.choice(_KEYS)
                value = self._next_value(key) if kind == "write" else None
                started = perf_counter()
                if value is None:
                    value = client.read(key)
                else:
                    client.write(key, value)
                latencies.append(1000 * (perf_counter() - started))
                self._check(key, value)
            return latencies

    async def rate(self, kind: str, seconds: float) -> float:
        """Each connection has one request in flight, and keys of its own, so that it knows their values."""
        finished = 0

        async def work(client: _AsyncClient | AsyncEtcdClient, keys: Sequence[str]) -> None:
            nonlocal finished
            while perf_counter() - started < seconds:
                key = self.random.choice(keys)
                if kind == "write":
                    await client.write(key, self._next_value(key))
                else:
                    self._check(key, await client.read(key))
                finished += 1

        async with AsyncExitStack() as stack:
            clients = []
            for number in range(_IN_FLIGHT):
                clients.append(client := await self.dial_async(self.addresses[number % NODES]))
                stack.push_async_callback(client.aclose)
            started = perf_counter()
            try:
                async with trio.open_nursery() as nursery:
                    for number, client in enumerate(clients):
                        nursery.start_soon(work, client, _KEYS[number::_IN_FLIGHT])
            except* Error as errors:
                raise errors.exceptions[0] from None
            return finished / (perf_counter() - started)


@contextmanager
def _p2node(name: str, seed: int, keys: Path | None = None) -> Iterator[System]:
    progress(f"starting {NODES} nodes{' with TLS' if keys else ''}")
    with fresh_cluster(keys=keys) as local:
        tls = local.admin_key
        with connect(local.addresses[0], autocommit=True, tls=tls) as db:
            db.execute("CREATE TABLE kv (k TEXT PRIMARY KEY, v TEXT)")
        local.settle()
        yield System(
            name, local.addresses, partial(_Client, tls=tls), partial(_AsyncClient.dial, tls=tls), Random(seed)
        )


@contextmanager
def filled_systems(seed: int) -> Iterator[list[System]]:
    """p2node, and etcd if it is installed."""
    with ExitStack() as stack:
        systems = [stack.enter_context(_p2node("p2node", seed))]
        if program := shutil.which("etcd"):
            progress(f"starting {NODES} etcd nodes")
            addresses = stack.enter_context(etcd_cluster(program, stack.enter_context(scratch_folder()), NODES))
            systems.append(System("etcd", addresses, EtcdClient, AsyncEtcdClient.dial, Random(seed)))
        else:
            progress("etcd is not installed, so the baseline is missing; on Debian, install etcd-server")
        for system in systems:
            system.fill()
        yield systems
        for system in systems:
            system.check_all()


def _turns(title: str, systems: Sequence[System], rounds: int) -> Iterator[tuple[str, System]]:
    for number in range(rounds):
        progress(f"{title}: round {number + 1} of {rounds}")
        yield from product(_KINDS, reversed(systems) if number % 2 else systems)


def _spread(samples: list[float]) -> dict[str, Cell]:
    by_node = {f"node {number + 1}": median(samples[number::NODES]) for number in range(NODES)}
    return {"median": median(samples), "p99": quantiles(samples, n=100, method="inclusive")[-1], **by_node}


def latency(report: Report, systems: Sequence[System], requests_per_node: int, rounds: int) -> None:
    samples: dict[tuple[str, str], list[float]] = {}
    for kind, system in _turns("latency", systems, rounds):
        samples.setdefault((kind, system.name), []).extend(system.latencies_ms(kind, NODES * requests_per_node))
    report.tables["Latency in ms, and its median by the node asked"] = [
        {"request": kind, "system": name, **_spread(each)} for (kind, name), each in samples.items()
    ]
    medians = {f"{name}\n{kind}": median(each) for (kind, name), each in samples.items()}
    report.charts.append(Bars("Median latency", "ms", medians))
    for kind, most in _MOST_LATENCY.items():
        title, target = f"Keyed {kind}, median latency, asking each node in turn", f"at most {most:g}x"
        ours = median(samples[kind, "p2node"])
        if (kind, "etcd") not in samples:
            report.measures.append(Measure(title, _NO_BASELINE, target, f"{ours:.2f} ms", None, {"p2node_ms": ours}))
            continue
        theirs = median(samples[kind, "etcd"])
        values = {"p2node_ms": ours, "etcd_ms": theirs, "ratio": (ratio := ours / theirs)}
        reference, figure = f"etcd, asked alike: {theirs:.2f} ms", f"{ratio:.2f}x ({ours:.2f} ms)"
        report.measures.append(Measure(title, reference, target, figure, ratio <= most, values))


def _median_rates(
    report: Report, title: str, systems: Sequence[System], seconds: float, rounds: int
) -> dict[tuple[str, str], float]:
    """By kind of request and name of system. Also adds their chart."""
    rates: dict[tuple[str, str], list[float]] = {}
    for kind, system in _turns(title, systems, rounds):
        rates.setdefault((kind, system.name), []).append(trio.run(system.rate, kind, seconds))
    medians = {side: median(each) for side, each in rates.items()}
    heights = {f"{name}\n{kind}": rate for (kind, name), rate in medians.items()}
    report.charts.append(Bars(f"{title}, {_IN_FLIGHT} in flight", "per second", heights))
    return medians


def throughput(report: Report, systems: Sequence[System], seconds: float, rounds: int) -> None:
    rates = _median_rates(report, "Throughput", systems, seconds, rounds)
    for kind in _KINDS:
        title, target = f"Keyed {kind}s, {_IN_FLIGHT} in flight, spread over the nodes", "at least 0.5x"
        ours = rates[kind, "p2node"]
        if (kind, "etcd") not in rates:
            report.measures.append(Measure(title, _NO_BASELINE, target, f"{ours:,.0f}/s", None, {"p2node_per_s": ours}))
            continue
        theirs = rates[kind, "etcd"]
        values = {"p2node_per_s": ours, "etcd_per_s": theirs, "ratio": (ratio := ours / theirs)}
        reference, figure = f"etcd, asked alike: {theirs:,.0f}/s", f"{ratio:.2f}x ({ours:,.0f}/s)"
        report.measures.append(Measure(title, reference, target, figure, ratio >= 0.5, values))


def tls_cost(report: Report, seed: int, seconds: float, rounds: int) -> None:
    """Two clusters, one with TLS between its nodes and to its clients. Handshakes come before the clock starts."""
    from p2node._keys.issuing import found  # Importing cryptography is slow.

    with scratch_folder() as keys:
        found(keys)
        with _p2node("plain", seed) as plain, _p2node("TLS", seed, keys) as secure:
            for system in plain, secure:
                system.fill()
            rates = _median_rates(report, "With and without TLS", [plain, secure], seconds, rounds)
            for system in plain, secure:
                system.check_all()
    for kind in _KINDS:
        without, with_tls = rates[kind, plain.name], rates[kind, secure.name]
        ratio, least = with_tls / without, 1 - _MOST_TLS_COST
        report.measures.append(
            Measure(
                f"Keyed {kind}s with TLS, {_IN_FLIGHT} in flight",
                f"Without TLS: {without:,.0f}/s",
                f"at least {least:g}x",
                f"{ratio:.2f}x ({with_tls:,.0f}/s)",
                ratio >= least,
                {"tls_per_s": with_tls, "plain_per_s": without, "ratio": ratio},
            )
        )
