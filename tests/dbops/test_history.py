"""Disks that go back in time, and replicas that diverge, in simulated clusters."""

from functools import cache

import pytest

import p2node
from dbops.storage import layout
from p2node._simulation.snapshots import open_memory
from tests.dbops.clusters import cluster, settle

REWOUND, DIVERGED = "went back in time", "has diverged"


class Scene:
    """A table of one fragment. `a` leads it, and `b` and `c` follow."""

    def __init__(self, count=3, replicas=3, **defines):
        self.sim, db = cluster(count, defines=defines)
        db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1, replicas = {replicas})")
        db.execute("INSERT INTO t VALUES (0)")
        settle(self.sim, "n0")
        holders = "SELECT node FROM p2_replicas WHERE table_name = 't' ORDER BY role != 'leader', node"
        self.holders = [name for (name,) in db.execute(holders)]
        self.sim.run(3)

    def write(self, name, *keys):
        for k in keys:
            self.sim.connect(name, autocommit=True).execute("INSERT INTO t VALUES (?)", (k,))
        self.sim.run(1.5)

    def copy(self, name):
        host, copy = self.sim._host(name), open_memory()
        if host.node:
            host.node.store.sync()
        with copy.backup("main", host._disk(), "main") as backup:
            backup.step()
        return copy

    def put_back(self, name, copy):
        self.sim.crash(name)
        self.sim._host(name)._disk = cache(lambda: copy)

    def crash(self, *names):
        for name in names:
            self.sim.crash(name)

    def restart(self, *names, then_s=10):
        for name in names:
            self.sim.restart(name)
        self.sim.run(then_s)

    def stopped(self):
        """The nodes that stopped themselves, and why."""
        errors = [each for each in self.sim.errors if not each.message.startswith("dropped")]
        return {each.node: next(why for why in (REWOUND, DIVERGED) if why in each.message) for each in errors}

    def stored_keys(self, name):
        disk = self.sim._host(name)._disk()
        return [
            row[0]
            for stored in layout.tables_of(disk, 1).values()
            for row in disk.execute(f"SELECT * FROM {stored.name}")
        ]


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("victim", ["leader", "follower"])
def test_an_old_copy_forms_no_majority_with_a_node_that_knows(victim, is_running):
    scene = Scene()
    a, b, c = scene.holders if victim == "follower" else (scene.holders[1], scene.holders[0], scene.holders[2])
    if not is_running:
        scene.crash(b)
    copy = scene.copy(b)
    if is_running:
        scene.write(a, 1)
    else:
        scene.restart(b)
    scene.crash(c)
    scene.write(a, 2)
    scene.crash(a)
    scene.put_back(b, copy)
    leaders = scene.sim.watch("db::leading")
    scene.restart(b)  # Alone, so that its probation passes.
    scene.restart(c)
    assert scene.stopped() == {b: REWOUND} and not [seen for seen in leaders if seen.fields[1] != "local"]
    scene.restart(a)
    assert (2,) in scene.sim.connect(c).execute("SELECT k FROM t").fetchall()


def test_it_waits_for_the_only_node_that_knows():
    scene = Scene()
    a, b, c = scene.holders
    scene.crash(c)
    copy = scene.copy(b)
    scene.write(a, 1)
    scene.crash(a, b)
    latest = scene.copy(b)
    scene.put_back(b, copy)
    scene.restart(b, c, then_s=2)
    scene.restart(a)
    assert scene.stopped() == {b: REWOUND}

    scene.sim.errors.clear()
    scene.put_back(b, latest)
    scene.restart(b)
    settle(scene.sim, a)
    assert not scene.stopped() and scene.stored_keys(b) == [0, 1]


def test_a_node_that_shares_no_group_is_witnessed_too_and_serves_nothing():
    scene = Scene()
    sim = scene.sim
    sim.add("alone", join="n0", defines={"HOLDS_REPLICAS": False})
    sim.run(10)
    sim.connect("alone", autocommit=True).execute("CREATE TABLE notes (k) LOCAL")
    copy = scene.copy("alone")
    sim.connect("alone", autocommit=True).execute("INSERT INTO notes VALUES (1)")
    sim.run(2)
    scene.put_back("alone", copy)
    served = sim.watch("db::serving")
    scene.restart("alone")
    assert scene.stopped() == {"alone": REWOUND} and not served


def test_crashes_raise_no_alarm_however_many_starts_a_witness_missed():
    scene = Scene(LIVES=3)
    a, b, c = scene.holders
    scene.crash(c)
    for k in range(1, 6):
        scene.sim.submit(a, "INSERT INTO t VALUES (?)", (k,))
        scene.sim.run(0.002 * k)
        scene.restart(a, b, then_s=4)
    scene.restart(c)
    settle(scene.sim, a)
    assert not scene.stopped()


def _forget(scene, elects_anew):
    """The writes 1 and 2 are on `a` alone, and nobody who is up can know. Then the others write on."""
    a, b, c = scene.holders
    scene.crash(c)
    if elects_anew:  # Both histories then have a leader in the same term.
        scene.crash(a, b)
    copy = scene.copy(b)
    if elects_anew:
        scene.restart(a, b)
    scene.write(a, 1, 2)
    scene.crash(a)
    scene.put_back(b, copy)
    scene.restart(b, c)
    scene.write(c, *range(10, 30))
    return a, b, c


@pytest.mark.parametrize(("elects_anew", "backlog_bytes"), [(True, 8_000_000), (False, 1000)])
def test_a_replica_that_has_diverged_stops_and_keeps_its_rows(elects_anew, backlog_bytes):
    scene = Scene(BACKLOG_BYTES=backlog_bytes)
    a, b, _ = _forget(scene, elects_anew)
    scene.crash(b)  # So that it is not the one that stops.
    scene.restart(a)
    assert scene.stopped() == {a: DIVERGED} and scene.stored_keys(a) == [0, 1, 2]
    scene.sim.partition([a])
    scene.restart(a)
    with pytest.raises(p2node.Unavailable, match="is down"):
        scene.sim.connect(a)


def test_a_diverged_replica_that_was_replaced_keeps_its_rows_too():
    scene = Scene(GRACE_S=5)
    a, b, c = _forget(scene, elects_anew=False)
    scene.sim.add("new", join=c, defines={"GRACE_S": 5})
    scene.sim.run(15)
    settle(scene.sim, c)
    scene.crash(b)
    scene.restart(a, then_s=15)
    assert scene.stopped() == {a: DIVERGED} and scene.stored_keys(a) == [0, 1, 2]
