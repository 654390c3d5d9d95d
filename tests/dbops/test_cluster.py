"""The database's rules on simulated nodes: placement, repair, and what clients are told when nodes are away."""

import pytest

import p2node
from tests.dbops.clusters import cluster, move, request, settle
from tests.support import compile_text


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
        sim.run(40)  # The census goes on for a while after the last request.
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


def test_drop_does_not_return_while_the_old_table_can_still_be_written():
    sim, db = cluster(5)
    filled(db, "WITH (fragments = 1, replicas = 1)", rows=1)
    holder = leader(db)
    assert holder not in copies(db, "p2_catalog")[0]
    sim.partition([holder])
    with pytest.raises(p2node.Unavailable, match="has no leader within reach"):
        sim.connect("n0", timeout=10).execute("DROP TABLE t")
    sim.heal()
    assert count(db) == 1


def test_a_leader_that_is_back_at_once_on_another_address_leads_again():
    sim, db = cluster(4)
    filled(db, rows=20)
    settle(sim, "n0")
    move(sim, "n3", "elsewhere", "n0")
    assert [count(sim.connect(name)) for name in ("n0", "n1", "n2", "elsewhere")] == [20] * 4


def test_a_large_scan_crosses_a_slow_link_once():
    sim, db = cluster(3, bandwidth=1_000_000)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 1)")
    for k in range(30):
        db.execute("INSERT INTO t VALUES (?, zeroblob(200000))", (k,))
    reader = sim.connect(min({"n0", "n1", "n2"} - {leader(db)}))
    assert len(reader.execute("SELECT * FROM t").fetchall()) == 30
    assert sim.traffic["db::batch"].bytes < 6_100_000


def test_no_statement_or_rule_of_a_user_stops_a_node(tmp_path):
    (tmp_path / "rude.olg").write_text("""
        #include "chord.olg"
        materialize(rude, infinity, 1, keys(1)).
        answer(@N, Ticket, 1) :- asked(@N, Ticket, _), rude(@N).
        sql(@N, N, 1, "nonsense", []) :- failed(@N, 1, _), rude(@N).
    """)
    sim, db = cluster(3, rules=tmp_path / "rude.olg")
    filled(db, rows=0)
    db.execute("INSERT INTO t VALUES (10, x'ff')")
    db.execute("CREATE TABLE here (x) LOCAL")
    with pytest.raises(p2node.DatabaseError):
        db.execute("SELECT k FROM t WHERE json_extract('{}', v) IS NOT NULL AND k > 9").fetchall()
    for name in "n1", "n2":
        sim.send("rude", name)
    sim.send("failed", "n1", 1, "")
    with pytest.raises(p2node.OperationalError, match="a user's rule"):
        db.execute("SELECT count(*) FROM here").fetchall()
    assert len(db.execute("SELECT * FROM p2_nodes").fetchall()) == 3
    assert count(db) == 1 and not sim.errors


def test_a_queue_for_one_key_costs_a_few_wakings_for_each_waiter():
    sim, db = cluster(3)
    filled(db, rows=1)
    wakings = sim.watch("db::reconsider")
    writers = [sim.submit("n1", "UPDATE t SET v = 1 + v WHERE k = 0") for _ in range(60)]
    sim.run(until=lambda: all(writer.done for writer in writers))
    assert db.execute("SELECT v FROM t").fetchone() == (60,) and len(wakings) < 4 * 60


def test_an_unread_cursor_keeps_no_outcomes():
    sim, db = cluster(1)
    filled(db, rows=1500)
    cursor = db.execute("SELECT * FROM t")
    sim.run(3)  # Until then it counts as a short statement.
    for k in range(2000, 2030):
        db.execute("INSERT INTO t VALUES (?, 0)", (k,))
        sim.run(0.06)  # A horizon serves for less.
    assert sum(memo[2] == "outcome" for memo in sim.table("n0", "db::memo")) < 4 and len(cursor.fetchall()) == 1500


def test_a_leader_without_a_majority_steps_down_and_says_so():
    sim, db = cluster(3)
    filled(db, "WITH (fragments = 1)", rows=1)
    settle(sim, "n0")
    alone = leader(db)
    sim.partition([alone])
    sim.run(6)
    with pytest.raises(p2node.Unavailable, match=r"of t .* has no leader"):
        sim.connect(alone, timeout=3, autocommit=True).execute("INSERT INTO t VALUES (7, 7)")


def test_a_lone_node_creates_a_table_and_fills_it_at_once():
    _, db = cluster(1)
    assert request(db, "insertData", "sales", [["tea", 3]])["done"] == 1


def test_a_rule_that_misreads_a_reply_does_not_compile():
    with pytest.raises(p2node.RuleError, match=r"test.olg:2.* done has 2 fields"):
        compile_text('#include "chord.olg"\ngot(@N) :- done(@N, _).')
