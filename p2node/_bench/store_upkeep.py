"""What staying available costs: the pause when a leader dies, and the traffic of a cluster with nothing to do."""

import signal
from contextlib import suppress
from time import perf_counter

from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import NODES, fresh_cluster
from p2node._client.sockets import connect
from p2node._errors import OperationalError
from p2node._simulation.simulation import Simulation

_MOST_PAUSE_S, _MOST_IDLE_RATIO = 5, 1.5
_FEW_FRAGMENTS = 10
_PATIENCE_S, _QUIET_S, _IDLE_S = 120, 30, 60
# A killed process closes its connections, which gives it away. A frozen one is like a machine that has lost power.
_DEATHS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}


def _pause_s(death: signal.Signals) -> float:
    with fresh_cluster() as local:
        with connect(local.addresses[0], autocommit=True) as db:
            db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1)")
            local.settle()
            ((address,),) = db.execute("SELECT node FROM p2_replicas WHERE table_name = 't' AND role = 'leader'")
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
