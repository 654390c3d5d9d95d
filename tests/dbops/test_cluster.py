"""The database's rules on simulated nodes: placement, repair, and what clients are told when nodes are away."""

import pytest

import p2node
from tests.dbops.clusters import cluster, request, settle


def copies(db, table="t"):
    query = "SELECT fragment, node FROM p2_replicas WHERE table_name = ? AND role != 'learner'"
    found = {}
    for fragment, node in db.execute(query, (table,)):
        found.setdefault(fragment, set()).add(node)
    return list(found.values())


def leader(db, table="t"):
    query = "SELECT node FROM p2_replicas WHERE table_name = ? AND role = 'leader'"
    return db.execute(query, (table,)).fetchone()[0]


def filled(db, options="", rows=200):
    db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY, v) {options}")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, "x" * 2000) for k in range(rows)])


def count(db):
    return db.execute("SELECT count(*) FROM t").fetchone()[0]


def test_replica_sets_grow_as_nodes_join_and_the_founder_is_not_special():
    sim, db = cluster(1)
    filled(db)
    for name in "n1", "n2", "n3":
        sim.add(name, join="n0")
    sim.run(2)
    settle(sim, "n0")
    assert {len(nodes) for nodes in copies(db)} == {3}
    sim.crash("n0")
    other = sim.connect("n3", autocommit=True)
    other.execute("CREATE TABLE u (k PRIMARY KEY)")
    assert count(other) == 200
    sim.run(10)
    settle(sim, "n3")
    assert copies(other) == copies(other, "p2_catalog") == [{"n1", "n2", "n3"}]
    assert ("n0", "dead") in other.execute("SELECT address, state FROM p2_nodes").fetchall()


def test_a_node_that_was_given_up_drops_its_old_copies_and_revives_no_row():
    sim, db = cluster(4, defines={"GRACE_S": 5})
    filled(db)
    sim.crash("n2")
    db.execute("DELETE FROM t WHERE k >= 50")
    sim.run(10)
    settle(sim, "n0")
    sim.restart("n2")
    sim.run(10)
    settle(sim, "n0")
    assert count(sim.connect("n2")) == 50
    assert db.execute("SELECT sum(rows) FROM p2_replicas WHERE table_name = 't'").fetchone() == (150,)
    assert db.execute("SELECT nodes, live FROM p2_cluster").fetchone() == (4, 4)


def test_a_follower_that_was_briefly_away_catches_up_from_the_log():
    sim, db = cluster(3)
    filled(db, "WITH (fragments = 1)")
    settle(sim, "n0")
    follower = min({"n1", "n2"} - {leader(db)})
    sim.crash(follower)
    db.execute("UPDATE t SET v = 1 WHERE k = 1")
    sim.run(5)
    before = sim.traffic["db::chunk"]
    sim.restart(follower)
    settle(sim, "n0")
    assert sim.traffic["db::chunk"] == before


@pytest.mark.parametrize(("options", "nodes", "each"), [("replicas = 2", 5, 2), ("max_nodes = 3", 3, 3)])
def test_options_decide_how_many_nodes_hold_a_table(options, nodes, each):
    _, db = cluster(5)
    filled(db, f"WITH ({options})", rows=10)
    assert len(set.union(*copies(db))) == nodes and {len(holders) for holders in copies(db)} == {each}


def test_a_node_without_replicas_answers_and_holds_none():
    sim, db = cluster(3)
    sim.add("edge", join="n0", defines={"HOLDS_REPLICAS": False})
    sim.run(2)
    filled(sim.connect("edge", autocommit=True), rows=10)
    assert count(db) == 10 and "edge" not in set.union(*copies(db), *copies(db, "p2_catalog"))


def test_errors_say_whether_anything_may_have_changed():
    sim, db = cluster(3)
    filled(db, "WITH (fragments = 1)", rows=1)
    settle(sim, "n0")
    alone = leader(db)
    cut_off = sim.connect(alone, autocommit=True, timeout=8)
    sim.partition([alone], {"n0", "n1", "n2"} - {alone})
    with pytest.raises(p2node.OutcomeUnknown):
        cut_off.execute("INSERT INTO t VALUES (7, 7)")
    with pytest.raises(p2node.Unavailable):
        count(cut_off)
    sim.heal()
    assert count(sim.connect(alone)) == 1


def test_writes_resume_within_five_seconds_of_a_silent_leader():
    sim, db = cluster(3)
    filled(db, "WITH (fragments = 1)", rows=1)
    settle(sim, "n0")
    dead = leader(db)
    sim.crash(dead)
    start = sim.now
    sim.connect(min({"n0", "n1", "n2"} - {dead}), autocommit=True).execute("INSERT INTO t VALUES (7, 7)")
    assert sim.now - start < 5


def test_idle_traffic_does_not_grow_with_fragments():
    def idle_bytes(fragments):
        sim, db = cluster(3)
        filled(db, f"WITH (fragments = {fragments})", rows=10)
        settle(sim, "n0")
        sim.run(10)
        before = sim.bytes
        sim.run(30)
        return sim.bytes - before

    assert idle_bytes(60) <= 1.1 * idle_bytes(3)


def test_a_node_that_missed_a_schema_change_never_uses_the_old_one():
    sim, db = cluster(4)
    filled(db, rows=1)
    away = sim.connect("n3", autocommit=True)
    assert count(away) == 1
    sim.partition(["n3"], ["n0", "n1", "n2"])
    db.execute("ALTER TABLE t RENAME COLUMN v TO w")
    sim.heal()
    assert [column[0] for column in away.execute("SELECT * FROM t").description] == ["k", "w"]


@pytest.mark.parametrize("strategy", ["central", "distributed", "tree"])
def test_a_silent_member_is_named_and_all_others_are_counted(strategy):
    sim, db = cluster(9)
    for number in range(9):
        request(sim.connect(f"n{number}"), "insertData", "load", [[number]])
    sim.crash("n4")
    replies = request(db, "aggregateData", "load", [], [1, "*"], ["sum", "count"], strategy)
    assert replies == {"rows": [(36 - 4, 8)], "missed": ("n4",), "done": 1}


def test_a_cut_off_node_writes_its_local_rows():
    sim, db = cluster(4)
    db.execute("CREATE TABLE log (line) LOCAL")
    sim.partition(["n3"], ["n0", "n1", "n2"])
    sim.connect("n3", autocommit=True).execute("INSERT INTO log VALUES ('alone')")
    sim.restart("n3")
    sim.heal()
    sim.run(60)
    cursor = db.execute("SELECT line, _node FROM log")
    assert cursor.fetchall() == [("alone", "n3")] and not cursor.messages


def test_a_rule_on_the_node_has_stored_the_rows_when_it_hears_done(tmp_path):
    (tmp_path / "client.olg").write_text("""
        #include "chord.olg"
        materialize(got, infinity, infinity, keys()).
        sql(@N, N, 1, "SELECT 1 UNION SELECT 2", []) :- go(@N).
        got(@N, Row) :- rows(@N, 1, Rows), for Row in Rows.
        out(@N, count<*>) :- done(@N, 1, _), got(@N, _).
    """)
    sim, _ = cluster(1, rules=tmp_path / "client.olg")
    seen = sim.watch("out")
    sim.send("go", "n0")
    sim.run(1)
    assert [each.fields for each in seen] == [("n0", 2)]
