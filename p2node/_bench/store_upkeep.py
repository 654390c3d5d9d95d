"""What staying available costs: the pause when a leader dies, writes with a node down, and idle traffic."""

import signal
from contextlib import suppress
from statistics import median
from time import perf_counter

from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import NODES, fresh_cluster
from p2node._client.connection import Connection
from p2node._client.sockets import connect
from p2node._errors import OperationalError
from p2node._local_cluster import LocalCluster
from p2node._simulation.simulation import Simulation

_MOST_PAUSE_S, _MOST_DEGRADED_RATIO, _MOST_IDLE_RATIO = 5, 1.3, 1.5
_FEW_FRAGMENTS = 10
_PATIENCE_S, _QUIET_S, _IDLE_S = 120, 30, 60
# A killed process closes its connections, which gives it away. A frozen one is like a machine that has lost power.
_DEATHS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}


def _create_table(local: LocalCluster) -> str:
    """Return the address of its one fragment's leader."""
    with connect(local.addresses[0], autocommit=True) as db:
        db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1)")
        local.settle()
        ((address,),) = db.execute("SELECT node FROM p2_replicas WHERE table_name = 't' AND role = 'leader'")
    return str(address)


def _pause_s(death: signal.Signals) -> float:
    with fresh_cluster() as local:
        address = _create_table(local)
        leader = local.nodes[local.addresses.index(address)].process
        with connect([other for other in local.addresses if other != address], autocommit=True) as db:
            db.execute("INSERT INTO t VALUES (1)")
            started = perf_counter()
            leader.send_signal(death)
            try:
                db.execute("INSERT INTO t VALUES (2)")
                pause_s = perf_counter() - started
            finally:
                leader.kill()
            require(db.execute("SELECT k FROM t ORDER BY k").fetchall() == [(1,), (2,)], "a write was lost")
        return pause_s


def failover(report: Report, rounds: int) -> None:
    worst = {}
    for name, death in _DEATHS.items():
        progress(f"failover: a leader is {name}")
        pause_s = worst[name] = max(_pause_s(death) for _ in range(rounds))
        title, target = f"Leader {name} until a write succeeds, worst of {rounds}", f"under {_MOST_PAUSE_S} s"
        values = {"pause_s": pause_s}
        report.measures.append(Measure(title, "", target, f"{pause_s:.2f} s", pause_s < _MOST_PAUSE_S, values))
    report.charts.append(Bars("Until a write succeeds", "seconds", worst))


def _mean_write_ms(db: Connection, keys: range) -> float:
    """The mean, since upkeep that comes now and then would not move the median."""
    started = perf_counter()
    for key in keys:
        db.execute("INSERT INTO t VALUES (?)", (key,))
    return 1000 * (perf_counter() - started) / len(keys)


def _healthy_and_degraded_ms(writes: int) -> tuple[float, float]:
    timed = writes // 10
    with fresh_cluster() as local:
        leader = _create_table(local)
        with connect(leader, autocommit=True) as db:
            _mean_write_ms(db, range(-2 * timed, -timed))
            healthy_ms = _mean_write_ms(db, range(-timed, 0))
            next(node for node in reversed(local.nodes) if node.address != leader).process.kill()
            _mean_write_ms(db, range(writes - timed))
            degraded_ms = _mean_write_ms(db, range(writes - timed, writes))
            require(db.execute("SELECT count(*) FROM t").fetchall() == [(writes + 2 * timed,)], "a write was lost")
    return healthy_ms, degraded_ms


def degraded_writes(report: Report, writes: int, rounds: int) -> None:
    progress(f"degraded: {writes:,} writes with a follower down")
    healthy_ms, degraded_ms = map(median, zip(*(_healthy_and_degraded_ms(writes) for _ in range(rounds)), strict=True))
    ratio = degraded_ms / healthy_ms
    report.measures.append(
        Measure(
            f"The last tenth of {writes:,} writes with one node of {NODES} down",
            f"With all up: {healthy_ms:.2f} ms",
            f"at most {_MOST_DEGRADED_RATIO}x",
            f"{ratio:.2f}x ({degraded_ms:.2f} ms)",
            ratio <= _MOST_DEGRADED_RATIO,
            {"healthy_ms": healthy_ms, "degraded_ms": degraded_ms, "ratio": ratio},
        )
    )
    report.charts.append(Bars("A write", "milliseconds", {"all up": healthy_ms, "one down": degraded_ms}))


def _settle(sim: Simulation) -> None:
    deadline = sim.now + _PATIENCE_S
    while sim.now < deadline:
        sim.run(2)
        with suppress(OperationalError), sim.connect("n1") as db:
            if db.execute("SELECT live, settled FROM p2_cluster").fetchall() == [(NODES, 1)]:
                return
    require(False, "the simulated cluster did not settle")


def _idle_rates(seed: int, fragments: int) -> tuple[float, float]:
    """Messages and bytes per second, between all nodes."""
    progress(f"idle traffic: {fragments:,} fragments")
    sim = Simulation(seed)
    for number in range(1, NODES + 1):
        sim.add(f"n{number}", "chord.olg", join="n1")
    _settle(sim)
    with sim.connect("n1", autocommit=True) as db:
        db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = {fragments})")
        db.executemany("INSERT INTO t VALUES (?)", [(key,) for key in range(fragments)])
        _settle(sim)
        ((copies,),) = db.execute("SELECT count(*) FROM p2_replicas WHERE table_name = 't'")
        require(copies == NODES * fragments, f"{fragments:,} fragments have {copies:,} copies")
    sim.run(_QUIET_S)
    messages, size_bytes = sim.messages, sim.bytes
    sim.run(_IDLE_S)
    return (sim.messages - messages) / _IDLE_S, (sim.bytes - size_bytes) / _IDLE_S


def idle_traffic(report: Report, seed: int, fragments: int) -> None:
    """Simulated, since real nodes do not count what they send. The rules and the encoding are the same."""
    (few_messages, few_bytes), (messages, size_bytes) = (_idle_rates(seed, n) for n in (_FEW_FRAGMENTS, fragments))
    ratio = max(messages / few_messages, size_bytes / few_bytes)
    report.measures.append(
        Measure(
            f"Idle traffic with {fragments:,} fragments, in the simulator",
            f"With {_FEW_FRAGMENTS}: {few_messages:.1f} messages/s, {few_bytes:,.0f} bytes/s",
            f"at most {_MOST_IDLE_RATIO}x",
            f"{ratio:.2f}x ({messages:.1f} messages/s, {size_bytes:,.0f} bytes/s)",
            ratio <= _MOST_IDLE_RATIO,
            {"messages_per_s": messages, "bytes_per_s": size_bytes, "ratio": ratio},
        )
    )
    heights = {f"{_FEW_FRAGMENTS} fragments": few_bytes, f"{fragments:,} fragments": size_bytes}
    report.charts.append(Bars("Idle traffic", "bytes per second", heights))
