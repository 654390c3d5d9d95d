"""What staying available costs: the pause when a leader dies, writes with a node down, and idle traffic."""

import signal
from statistics import median

from p2node import Connection, Simulation
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.processes import NODES, Cluster, fresh_cluster
from p2node._bench.harness.report import Bars, Report
from p2node._bench.harness.simulated import Database
from p2node._bench.harness.timing import take_turns, timed

_FEW_FRAGMENTS = 10
_QUIET_S, _IDLE_S = 30, 60
# A killed process closes its connections, which gives it away. A frozen one is like a machine that has lost power.
_DEATHS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}


def _create_table(cluster: Cluster, db: Connection) -> str:
    """Return the address of its one fragment's leader."""
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1)")
    cluster.settle()
    ((address,),) = db.execute("SELECT node FROM p2_replicas WHERE table_name = 't' AND role = 'leader'")
    return str(address)


def _pause_s(death: str) -> float:
    with fresh_cluster() as (cluster, first):
        address = _create_table(cluster, first)
        leader = cluster.nodes[cluster.addresses.index(address)].process
        with cluster.connect([other for other in cluster.addresses if other != address]) as db:
            db.execute("INSERT INTO t VALUES (1)")
            leader.send_signal(_DEATHS[death])
            try:
                pause_s, _ = timed(lambda: db.execute("INSERT INTO t VALUES (2)"))
            finally:
                leader.kill()
            require(db.execute("SELECT k FROM t ORDER BY k").fetchall() == [(1,), (2,)], "a write was lost")
        return pause_s


def failover(report: Report, rounds: int) -> None:
    worst = dict(zip(_DEATHS, map(max, take_turns("failover", rounds, list(_DEATHS), _pause_s)), strict=True))
    for death, pause_s in worst.items():
        title = f"Leader {death} until a write succeeds, worst of {rounds}"
        report.add(title, f"{pause_s:.2f} s", "", {"pause_s": pause_s})
    report.charts.append(Bars("Until a write succeeds", "seconds", worst))


def _mean_write_ms(db: Connection, keys: range) -> float:
    """The mean, since upkeep that comes now and then would not move the median."""
    seconds, _ = timed(lambda: [db.execute("INSERT INTO t VALUES (?)", (key,)).rowcount for key in keys])
    return 1000 * seconds / len(keys)


def _degraded_and_healthy_ms(writes: int) -> tuple[float, float]:
    tenth = writes // 10
    with fresh_cluster() as (cluster, first), cluster.connect(leader := _create_table(cluster, first)) as db:
        _mean_write_ms(db, range(-2 * tenth, -tenth))
        healthy_ms = _mean_write_ms(db, range(-tenth, 0))
        next(node for node in reversed(cluster.nodes) if node.address != leader).process.kill()
        _mean_write_ms(db, range(writes - tenth))
        degraded_ms = _mean_write_ms(db, range(writes - tenth, writes))
        require(db.execute("SELECT count(*) FROM t").fetchall() == [(writes + 2 * tenth,)], "a write was lost")
    return degraded_ms, healthy_ms


def degraded_writes(report: Report, writes: int, rounds: int) -> None:
    title = f"The last tenth of {writes:,} writes with one node of {NODES} down"
    (pairs,) = take_turns(title, rounds, [writes], _degraded_and_healthy_ms)
    degraded_ms, healthy_ms = map(median, zip(*pairs, strict=True))
    report.compare(title, "ms", "With all up", {"degraded_ms": degraded_ms, "healthy_ms": healthy_ms})


def _idle_rates(seed: int, fragments: int) -> tuple[float, float]:
    progress(f"idle traffic: {fragments:,} fragments")
    cluster = Database(Simulation(seed), seed, NODES)
    cluster.db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = {fragments})")
    cluster.db.executemany("INSERT INTO t VALUES (?)", [(key,) for key in range(fragments)])
    cluster.settle()
    ((copies,),) = cluster.db.execute("SELECT count(*) FROM p2_replicas WHERE table_name = 't'")
    require(copies == NODES * fragments, f"{fragments:,} fragments have {copies:,} copies")
    cluster.sim.run(_QUIET_S)
    return cluster.idle(_IDLE_S)


def idle_traffic(report: Report, seed: int, fragments: int) -> None:
    """Simulated, since real nodes do not count what they send. The rules and the encoding are the same."""
    few, many = (_idle_rates(seed, count) for count in (_FEW_FRAGMENTS, fragments))
    for what, with_few, with_many in zip(("messages", "bytes"), few, many, strict=True):
        title = f"Idle {what} with {fragments:,} fragments, in the simulator"
        values = {f"{what}_per_s": with_many, f"few_{what}_per_s": with_few}
        report.compare(title, "a second", f"With {_FEW_FRAGMENTS}", values)
