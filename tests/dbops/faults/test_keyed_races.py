"""The short path for one key, at the moments that its shortcuts have to get right."""

import pytest

import p2node
from tests.dbops.clusters import cluster, settle
from tests.dbops.faults.bugs.keyed import BUGS
from tests.dbops.faults.test_faults import planted

HOSTS = "n0", "n1", "n2"
ADD, GET = "UPDATE {} SET v = v + ? WHERE k = 1", "SELECT v FROM {} WHERE k = 1"


class Scene:
    """Each table has one fragment, with the row (1, 0). The gateway g holds no copy, and knows their leaders."""

    def __init__(self, rules="chord.olg", tables="a", replicas=3):
        self.sim, db = cluster(len(HOSTS), rules=rules)
        self.sim.add("g", rules=rules, join="n0", defines={"HOLDS_REPLICAS": False})
        for table in tables:
            db.execute(f"CREATE TABLE {table} (k PRIMARY KEY, v) WITH (fragments = 1, replicas = {replicas})")
        self.sim.run(2)
        settle(self.sim, "n0")
        self.db, self.leaders = self.sim.connect("g", autocommit=True), {}
        for table in tables:
            self.db.execute(f"INSERT INTO {table} VALUES (1, 0)")
            flights = self.sim.watch("db::flight")
            assert self.value(table) == 0
            self.leaders[table] = flights[0].fields[3]

    def value(self, table="a"):
        ((value,),) = self.db.execute(GET.format(table)).fetchall()
        return value

    def finish(self, pending):
        assert self.sim.run(40, until=lambda: pending.done)
        return pending


def get_during_a_commit(rules):
    scene = Scene(rules, "ab", replicas=1)
    scene.sim.cut(*scene.leaders.values())
    assert not scene.finish(scene.sim.submit("g", [(ADD.format(table), [1]) for table in "ab"])).error
    gets = [scene.sim.submit("g", GET.format(table)) for table in "ab"]
    scene.sim.run(0.2)
    scene.sim.heal()
    return [scene.finish(get).rows for get in gets] == [[(1,)], [(1,)]]


def put_during_a_transaction(rules):
    scene = Scene(rules)
    with scene.sim.connect("n0") as other:
        other.execute(ADD.format("a"), [1])
        scene.sim.run(0.01)  # So that it is the older.
        put = scene.sim.submit("g", ADD.format("a"), [10])
        scene.sim.run(0.02)
        other.commit()
    return not scene.finish(put).error and scene.value() == 11


def put_whose_answer_is_lost(rules):
    scene = Scene(rules)
    stores = scene.sim.watch("db::store")
    put = scene.sim.submit("g", f"{ADD.format('a')} RETURNING v", [1])
    scene.sim.run(until=lambda: stores)
    scene.sim.crash(scene.leaders["a"])
    return scene.finish(put).rows == [(1,)] and scene.value() == 1


SCENES = {
    "a get ignores a commit under way": get_during_a_commit,
    "a put ignores a lock": put_during_a_transaction,
    "a put in doubt is run again": put_whose_answer_is_lost,
}


@pytest.mark.parametrize("scene", SCENES.values())
def test_a_shortcut_keeps_the_order_of_transactions(scene):
    assert scene("chord.olg")


@pytest.mark.parametrize("bug", SCENES)
@pytest.mark.soak
def test_its_scene_catches_a_planted_bug(bug):
    assert not SCENES[bug](planted(*BUGS[bug][:2]))


def test_a_silent_leader_leaves_puts_in_doubt_and_gets_unanswered():
    scene = Scene()
    sim, get, put = scene.sim, GET.format("a"), "DELETE FROM a WHERE k = 1"
    sim.pause(scene.leaders["a"])
    began, cancelled = sim.now, [sim.submit("g", sql) for sql in (get, put)]
    for each in cancelled:
        sim.send("p2Cancel", "g", each._session.address, each._statement.id)
    for sql, error in (get, p2node.Unavailable), (put, p2node.OutcomeUnknown):
        with pytest.raises(error, match=r"no answer within 1\.2 s"):
            sim.connect("g", timeout=1.2, autocommit=True).execute(sql)
    assert sim.now - began < 2.4
    assert [(str(each.error), each.finished - began < 0.6) for each in cancelled] == [
        ("interrupted; nothing changed", True),
        ("interrupted; the statement may have taken effect", True),
    ]
    assert not [table for table in ("flight", "delayed", "statement") if sim.table("g", f"db::{table}")]
    assert not [row for row in sim.table("g", "db::sent") if row[2].name == "db::ofFlight"]


def test_no_flight_follows_a_late_one():
    scene = Scene()
    scene.sim.pause(scene.leaders["a"])
    puts = [scene.sim.submit("g", ADD.format("a"), [1])]
    scene.sim.run(0.6)
    puts.append(scene.sim.submit("g", ADD.format("a"), [1]))
    scene.sim.run(0.1)
    assert not scene.sim.table("g", "db::flight")
    scene.sim.resume(scene.leaders["a"])
    assert not any(scene.finish(put).error for put in puts)
    assert scene.value() == 2


def test_a_put_that_was_lost_on_its_way_runs_once():
    scene = Scene()
    scene.sim.crash(scene.leaders["a"])
    assert scene.db.execute(ADD.format("a"), [1]).rowcount == 1
    assert scene.value() == 1


def test_puts_of_two_gateways_that_undo_each_other_run_once_each():
    scene = Scene()
    sim, leader = scene.sim, scene.leaders["a"]
    followers = [host for host in HOSTS if host != leader]
    for host in followers:
        sim.pause(host)
    sim.submit(leader, "INSERT INTO a VALUES (2, 0)")  # Both wait for its entry, and so run together.
    sim.run(0.01)
    puts = [sim.submit("g", ADD.format("a"), [1]), sim.submit(leader, ADD.format("a"), [-1])]
    assert sim.run(0.1, until=lambda: len(sim.table(leader, "db::waitingPuts")) == 2)
    sim.cut(leader, "g", one_way=True)
    for host in followers:
        sim.resume(host)
    scene.finish(puts[1])
    sim.heal()
    assert not any(scene.finish(put).error for put in puts)
    assert scene.value() == 0


@pytest.mark.parametrize(("stall_s", "gives_up"), [(0.1, False), (0.3, True)])
def test_a_put_behind_a_commit_sleeps_until_that_or_its_patience_ends(stall_s, gives_up):
    scene = Scene()
    sim, leader = scene.sim, scene.leaders["a"]
    followers = [host for host in HOSTS if host != leader]
    for host in followers:
        sim.pause(host)
    sim.submit("g", "UPDATE a SET v = 1")
    assert sim.run(0.1, until=lambda: sim.table(leader, "db::committing"))
    looks, fallbacks = sim.watch("db::takePuts"), sim.watch("db::passOn")
    put = sim.submit("g", ADD.format("a"), [10])
    sim.run(stall_s)
    for host in followers:
        sim.resume(host)
    assert sim.run(0.02, until=lambda: put.done)
    assert (len(list(looks)), bool(list(fallbacks))) == (2, gives_up)
    assert scene.value() == 11


@pytest.mark.parametrize("at_leader", [False, True])
def test_a_put_that_waits_while_its_table_is_replaced_goes_to_the_new_one(at_leader):
    scene = Scene(tables="ab")
    sim, leader = scene.sim, scene.leaders["a"]
    swap = sim.submit("n0", [("DROP TABLE a", []), ("ALTER TABLE b RENAME TO a", [])])
    assert sim.run(1, until=lambda: sim.table(leader, "db::committing"))
    put = sim.submit(leader if at_leader else "g", ADD.format("a"), [1])
    assert sim.run(0.1, until=lambda: sim.table(leader, "db::waitingPuts"))
    assert (scene.finish(swap).error, scene.finish(put).error) == (None, None)
    assert scene.value() == 1


@pytest.mark.parametrize("rows", ["({0}, 0)", "({0}, 0), (-{0}, 0)"], ids=["short path", "general path"])
def test_writes_on_their_way_to_a_table_that_was_replaced_go_to_the_new_one(rows):
    scene = Scene(tables="ab")
    sim, retirements, writes = scene.sim, scene.sim.watch("db::retireReplica"), []
    sim.submit("n0", [("DROP TABLE a", []), ("ALTER TABLE b RENAME TO a", [])])
    assert sim.run(1, until=lambda: any(each.node == scene.leaders["a"] for each in retirements))
    for key in 2, 3, 4:
        writes.append(sim.submit("g", f"INSERT INTO a VALUES {rows.format(key)}"))
        sim.run(0.0002)
    assert [scene.finish(each).error for each in writes] == [None] * 3
    assert scene.db.execute("SELECT k FROM a WHERE k > 1 ORDER BY k").fetchall() == [(2,), (3,), (4,)]
