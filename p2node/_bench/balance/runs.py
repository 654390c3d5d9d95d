"""One simulated cluster under one workload. Loads are counted on the nodes' disks, not taken from the balancer."""

from collections import Counter
from collections.abc import Callable
from random import Random

from dbops.storage import layout
from p2node import Simulation
from p2node._bench.harness.command import require
from p2node._bench.harness.simulated import Database
from p2node._bench.harness.wiretap import FLIGHT, SCAN
from p2node._columns import Cell

_TICK_S = 0.5
_RATE = 0.1  # In each tick, the rows written are this share of one node's part of the table.
_FROM_ROWS = 500  # For each node.
_ZIPF_VALUES = 10_000
_CREATE = "CREATE TABLE t (k REAL PRIMARY KEY) PARTITION BY RANGE (k)"


class Run:
    """Phase 0 grows the table, phase 1 replaces half of its rows, and phase 2 shrinks it again."""

    def __init__(self, seed: int, nodes: int, workload: str, rows_per_node: int, *, is_balanced: bool) -> None:
        self._cluster = Database(Simulation(seed), seed, nodes, BALANCE=is_balanced)
        self.sim, self._db = self._cluster.sim, self._cluster.db
        self._db.execute(_CREATE)
        self.random, self.keys = Random(seed), dict[float, None]()
        self.worst_ratio = 0.0
        self.skews: list[tuple[float, float]] = []
        self.costs: list[tuple[float, float]] = []
        self._nodes, self._written, self._moves = nodes, 0, self.sim.watch("db::moved")
        self._to_insert, self._to_delete = WORKLOADS[workload]
        least, most = _FROM_ROWS * nodes, rows_per_node * nodes
        self._growth_costs = []
        for target in most // 4, most // 2, most:
            before = self._written, self._moved
            while len(self.keys) < target:
                self._tick(True, False, len(self.keys) / most)
            self._growth_costs.append((self._moved - before[1]) / (self._written - before[0]))
        start = self._written
        while self._written - start < most:
            self._tick(True, True, 1 + (self._written - start) / most)
        self.settled_skew = self._settled_skew() if is_balanced else 0.0
        while len(self.keys) > least:
            self._tick(False, True, 2 + (most - len(self.keys)) / (most - least))
        self.cost = self._moved / self._written
        self.settled_skew = max(self.settled_skew, self._settled_skew() if is_balanced else 0.0)
        stored = [key for (key,) in self._db.execute("SELECT k FROM t ORDER BY k")]
        require(stored == sorted(self.keys), "the table does not hold the rows that were written")

    @property
    def _moved(self) -> int:
        return sum(seen.fields[2] for seen in self._moves)

    def fragments(self, node: str) -> dict[str, int]:
        """The rows in each of the node's stored tables."""
        disk = self.sim._host(node)._disk()
        groups = [row[1] for row in self.sim.table(node, "db::applied")]
        stored = [each for group in groups for each in layout.tables_of(disk, group).values()]
        return {each.name: disk.execute(f"SELECT count(*) FROM {each.name}").get for each in stored}

    def loads(self) -> dict[str, int]:
        return {node: sum(self.fragments(node).values()) for node in self._cluster.live}

    def keys_on(self, node: str, pick: Callable[..., str]) -> list[float]:
        """The keys of the node's heaviest or lightest fragment that has any."""
        sizes = {name: rows for name, rows in self.fragments(node).items() if rows}
        query = f"SELECT * FROM {pick(sizes, key=sizes.__getitem__)}" if sizes else "SELECT 1 WHERE 0"
        return [key for (key,) in self.sim._host(node)._disk().execute(query) if key in self.keys]

    def _tick(self, inserts: bool, deletes: bool, progress: float) -> None:
        end = self.sim.now + _TICK_S
        count = max(int(_RATE * len(self.keys) / self._nodes), 25)
        if inserts:
            new = [key for key in dict.fromkeys(self._to_insert(self, count)) if key not in self.keys]
            self._written += self._db.executemany("INSERT INTO t VALUES (?)", [(key,) for key in new]).rowcount
            self.keys.update(dict.fromkeys(new))
        if deletes:
            old = self._to_delete(self, count)
            self._written += self._db.executemany("DELETE FROM t WHERE k = ?", [(key,) for key in old]).rowcount
            for key in old:
                del self.keys[key]
        self.sim.run(max(end - self.sim.now, 0))
        if len(self.keys) >= _FROM_ROWS * self._nodes:
            loads = self.loads().values()
            self.worst_ratio = max(self.worst_ratio, max(loads) / max(min(loads), 1))
            self.skews.append((progress, max(loads) * len(loads) / sum(loads)))
            self.costs.append((progress, self._moved / self._written))

    def _settled_skew(self) -> float:
        self._cluster.settle()
        self.sim.run(1)
        loads = self.loads().values()
        return max(loads) * len(loads) / sum(loads)

    def moved_while_idle(self, seconds: float) -> int:
        before = self._moved, self.sim.traffic["db::chunk"].messages
        self.sim.run(seconds)
        require(self.sim.traffic["db::chunk"].messages == before[1], "a fragment was copied while nothing changed")
        return self._moved - before[0]

    def summary(self) -> dict[str, Cell]:
        return {
            "heaviest/lightest": round(self.worst_ratio, 2),
            "settled heaviest/mean": round(self.settled_skew, 2),
            "moved/written": round(self.cost, 2),
            "growing to 1/4, 1/2, all": ", ".join(f"{cost:.2f}" for cost in self._growth_costs),
        }


_ZIPF_WEIGHTS = [1 / rank for rank in range(1, _ZIPF_VALUES + 1)]


def _zipfian(run: Run, count: int) -> list[float]:
    return [value + run.random.random() for value in run.random.choices(range(_ZIPF_VALUES), _ZIPF_WEIGHTS, k=count)]


def _ascending(run: Run, count: int) -> list[float]:
    last = next(reversed(run.keys), 0.0)
    return [last + step for step in range(1, count + 1)]


def _at_heaviest(run: Run, count: int) -> list[float]:
    loads = run.loads()
    keys = run.keys_on(max(loads, key=loads.__getitem__), max) or [0.0, 1e9]
    return [run.random.uniform(min(keys), max(keys)) for _ in range(count)]


def _at_lightest(run: Run, count: int) -> list[float]:
    loads = {node: rows for node, rows in run.loads().items() if rows}
    keys = run.keys_on(min(loads, key=loads.__getitem__), min)
    return run.random.sample(keys, min(count, len(keys)))


WORKLOADS: dict[str, tuple[Callable[[Run, int], list[float]], Callable[[Run, int], list[float]]]] = {
    "zipfian": (_zipfian, lambda run, count: run.random.sample(list(run.keys), count)),
    "hotspot": (_ascending, lambda run, count: list(run.keys)[:count]),
    "adversary": (_at_heaviest, _at_lightest),
}


def busiest_share(seed: int, minds_heat: bool, warm_up_s: float = 90) -> float:
    """Eight nodes get 50 keyed reads a second. After a warm-up, the share of them that one node serves."""
    cluster = Database(sim := Simulation(seed), seed, 8, **({} if minds_heat else {"HOT_READS": 10**9}))
    db = cluster.db
    db.execute(_CREATE)
    db.executemany("INSERT INTO t VALUES (?)", [(key,) for key in range(16_000)])
    cluster.settle()
    random, gets, scans, measured_from = Random(seed), sim.watch(FLIGHT), sim.watch(SCAN), sim.now + warm_up_s
    while sim.now < measured_from + 20:
        key, end = random.randrange(7000, 7160), sim.now + 0.02
        require(db.execute("SELECT k FROM t WHERE k = ?", (key,)).fetchall() == [(key,)], "a read was wrong")
        sim.run(max(end - sim.now, 0))
    served = Counter(seen.node for seen in [*gets, *scans] if seen.time >= measured_from)
    return max(served.values()) / served.total()
