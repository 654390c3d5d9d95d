"""Standing queries whose surroundings change: owners, parents, schemas, links and leaders."""

import random

import pytest

import p2node
from dbops.storage.usage import Usage
from dbops.watches.journals import AllJournals
from dbops.watches.standing import Running
from tests.dbops.clusters import cluster, settle
from tests.dbops.test_watches import Copy
from tests.dbops.twin import canonical
from tests.support import one_sqlite

STATE = "standing stirred cutDue cutting paced fed tapper listening tappedAt subscriber newcomer upstream relay"
STATE += " catchingUp blocked lagging judged assured doubted interest"


def table(nodes, options="", **more):
    sim, db = cluster(nodes, **more)
    db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY, a, b) {options}")
    db.executemany("INSERT INTO t VALUES (?, ?, ?)", [(k, k, 1) for k in range(8)])
    return sim, db


def is_exact(db, copy):
    return copy.catch_up() == sorted(repr(list(row)) for row in db.execute(copy.sql))


def wording(db, sql, is_good):
    """The query, with a first column whose name puts its standing query on a suitable node."""
    for number in range(50):
        text = sql.replace("SELECT", f"SELECT k AS k{number},")
        with db.watch(text):
            ((node,),) = db.execute("SELECT node FROM p2_streams WHERE sql = ?", (text,))
        if is_good(node):
            return text, node
    raise AssertionError("the ring picks no such node")


def test_a_standing_query_that_moves_does_not_feed_from_its_old_self():
    sim, db = table(3)
    texts = [f"SELECT k AS k{number} FROM t WHERE a > -{number}" for number in range(6)]
    copies = [Copy(sim.connect(f"n{n}"), sql) for sql in texts for n in range(3)]
    for number in range(3, 6):
        sim.add(f"n{number}", join="n0", defines={"HOLDS_REPLICAS": "false"})
    sim.run(12)
    db.execute("DELETE FROM t WHERE k = 3")
    sim.run(1)
    assert {node for (node,) in db.execute("SELECT node FROM p2_streams")} - {"n0", "n1", "n2"}
    assert all(is_exact(db, copy) for copy in copies)


@pytest.mark.parametrize(
    ("parent", "statements"),
    [
        ("SELECT * FROM t", ["ALTER TABLE t ADD COLUMN c"]),
        ("SELECT a, abs(b) FROM t", ["UPDATE t SET b = -9223372036854775808"]),
        ("SELECT a FROM v", ["DROP VIEW v", "CREATE VIEW v AS SELECT a FROM t WHERE a > 5"]),
    ],
)
def test_a_standing_query_does_not_share_the_fate_of_its_parent(parent, statements):
    sim, db = table(2)
    db.execute("CREATE VIEW v AS SELECT a FROM t")
    _wide, narrow = db.watch(parent), Copy(db, "SELECT sum(a) FROM t")
    for sql in [*statements, "UPDATE t SET a = a + 1"]:
        db.execute(sql)
    sim.run(2)
    assert is_exact(db, narrow)


def test_a_column_is_not_taken_for_a_number_in_a_parents_filter():
    _, db = table(1)
    _parents = [db.watch(f"SELECT a, b FROM t WHERE a > {number}.2") for number in range(4)]
    db.execute("UPDATE t SET b = 5")
    assert is_exact(db, Copy(db, "SELECT a FROM t WHERE a > b"))


def test_the_first_state_of_a_fed_query_is_no_older_than_the_call():
    _, db = table(3)
    _kept = db.watch("SELECT a FROM t"), db.watch("SELECT sum(a) FROM t")
    for total in range(36, 200, 8):
        db.execute("UPDATE t SET a = a + 1")
        with db.watch("SELECT sum(a) FROM t") as watch:
            assert watch.poll(0) == [(1, (total,))]


def test_a_watch_begun_just_after_a_change_of_schema_gets_the_new_columns():
    _, db = table(2)
    old = db.watch("SELECT * FROM t")
    for _ in range(8):  # It uses up the burst, so that the standing query has yet to notice.
        db.execute("UPDATE t SET a = a + 1")
        old.poll(1)
    db.execute("ALTER TABLE t ADD COLUMN c")
    assert len(db.watch("SELECT * FROM t").description) == 4
    with pytest.raises(p2node.OperationalError, match="schema has changed"):
        list(old)


def test_columns_that_change_during_a_failover_end_the_watch():
    sim, db = table(4)
    sql, node = wording(db, "SELECT * FROM t", "n0".__ne__)
    watch = db.watch(sql)
    watch.poll(0)
    sim.crash(node)
    db.execute("ALTER TABLE t ADD COLUMN c")
    with pytest.raises(p2node.OperationalError, match="schema has changed"):
        watch.poll(60)


def test_a_cut_that_waits_for_a_lost_fragment_holds_up_no_writer():
    sim, db = table(3, "WITH (replicas = 1, fragments = 6)")
    settle(sim, "n0")
    copy = Copy(db, wording(db, "SELECT a FROM t", "n2".__ne__)[0])
    sim.crash("n2")
    sim.run(15)
    writes = [sim.submit("n0", "UPDATE t SET a = -1 WHERE k = ?", (k,)) for k in range(8)]
    sim.run(0.2)
    assert 0 < sum(each.done and not each.error for each in writes) < 8
    sim.restart("n2")
    sim.run(15)
    assert is_exact(db, copy)


def test_the_locks_go_before_the_first_result_has_come():
    sim, db = table(3, "WITH (replicas = 1)", bandwidth=1_000_000)
    db.execute("UPDATE t SET b = zeroblob(300000)")
    claims, ends = sim.watch("db::claim"), sim.watch("db::completed")
    db.watch("SELECT b FROM t")
    assert claims and claims[-1].time < ends[0].time - 0.2


def test_slow_cuts_are_taken_less_often():
    sim, db = table(3, latency=(0.02, 0.02))
    _watch, cuts = db.watch("SELECT sum(a) FROM t"), sim.watch("db::completed")
    start = sim.now
    while sim.now < start + 10:
        db.execute("UPDATE t SET a = a + 1 WHERE k = 1")
    assert 9 <= len(cuts) <= 16


def test_newcomers_are_let_in_while_others_keep_coming():
    sim, db = table(3, latency=(0.05, 0.05))
    sql, _ = wording(db, "SELECT a FROM t", "n0".__ne__)
    for number in range(100):
        db.send("subscribe", db.node, db.address, number, sql, [])
        sim.run(0.02)
    assert db.receive(0).name == "changes"


def test_a_subscription_from_another_node_ends_with_its_link():
    sim, _ = table(3)
    sim.send("subscribe", "n0", "n1", 7, "SELECT a FROM t", [])
    sim.run(1)
    assert sim.table("n0", "db::subscriber")
    sim.partition(["n1"])
    sim.run(10)
    assert sim.table("n0", "db::subscriber") == []


def test_a_standing_query_without_subscribers_leaves_nothing():
    sim, db = table(3)
    db.execute("CREATE TABLE own (a) LOCAL")
    texts = "SELECT a FROM t", "SELECT sum(a) FROM t", "SELECT a FROM own", "SELECT a FROM t UNION SELECT 1"
    watches = [db.watch(sql, every=1) for sql in texts]
    db.execute("UPDATE t SET a = a + 1")
    for watch in watches:
        watch.close()
    sim.run(2)
    for name in "n0", "n1", "n2":
        shared = sim._host(name).node._stages.shared
        assert not shared.get(Running) and not shared.get(AllJournals)
        assert not any(each.tap for each in shared[Usage].values())
        for each in STATE.split():
            assert sim.table(name, f"db::{each}") == [], each


def test_every_keeps_its_period():
    sim, db = table(1)
    watch, times = db.watch("SELECT unixepoch('now')", initial=False, every=4), []
    for _ in range(4):
        assert watch.poll(10)
        times.append(sim.now)
    assert times[-1] - times[0] == pytest.approx(12, abs=0.1)


CORNERS = [
    "SELECT sum(1e308), avg(-1e308) FROM t WHERE k = 1",
    "SELECT k, max(a) FROM t GROUP BY k % 2",
    "SELECT k + 1, min(-a) FROM t GROUP BY k > 3",
    "SELECT count(*) FROM own, p2_nodes",
    "SELECT a FROM own INDEXED BY by_a WHERE a IN (SELECT a FROM t)",
    "SELECT a, name FROM own, sqlite_master",
    "SELECT a, _node FROM own UNION SELECT 1, 2",
    "SELECT count(*) FROM own LEFT JOIN t ON 0",
    "SELECT count(*) FROM t GROUP BY b HAVING max('a' COLLATE NOCASE) = 'A'",
    "SELECT DISTINCT (a COLLATE NOCASE) || (b COLLATE RTRIM) FROM t",
    "SELECT count(DISTINCT (a COLLATE NOCASE) || (b COLLATE RTRIM)) FROM t",
    "SELECT count(*), 1 FROM t HAVING 0",
    "SELECT name FROM sqlite_master",
    "SELECT k FROM t LIMIT 0",
    "SELECT k FROM t ORDER BY k LIMIT '2'",
    "VALUES (1), (1.0)",
]


def test_corners_agree_with_a_query():
    sim, db = table(1)
    db.execute("CREATE TABLE own (a) LOCAL")
    db.execute("CREATE INDEX by_a ON own (a)")
    copies = [Copy(db, sql) for sql in CORNERS]
    db.execute("INSERT INTO own VALUES (1), (2)")
    db.execute("CREATE TABLE later (a)")
    sim.run(4)
    assert [copy.sql for copy in copies if not is_exact(db, copy)] == []


def test_a_silent_members_rows_stay_in_a_query_that_keeps_no_copy():
    sim, db = cluster(3)
    db.execute("CREATE TABLE own (a) LOCAL")
    sim.connect("n1", autocommit=True).execute("INSERT INTO own VALUES (1)")
    watch = db.watch("SELECT a, name FROM own, sqlite_master")
    assert watch.poll(0) == [(1, (1, "own"))]
    sim.crash("n1")
    db.execute("INSERT INTO own VALUES (2)")
    assert watch.poll(20) == [] and watch.missed == ["n1"]
    sim.restart("n1")
    assert watch.poll(20) == [(1, (2, "own"))]


NESTED = """
SELECT * FROM t
SELECT b, a, k FROM t
SELECT k, a FROM t WHERE a > 2
SELECT b, count(*), sum(a), min(a) FROM t GROUP BY b
SELECT k FROM t ORDER BY a DESC, k LIMIT 3
SELECT x.k, y.k FROM t x JOIN t y ON x.a = y.b
SELECT k FROM t WHERE a IN (SELECT b FROM t)
""".strip().splitlines()


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(30))
def test_every_state_of_a_copy_was_committed_whatever_fails(seed):
    (sim, _), oracle, rng = cluster(4, seed), one_sqlite(), random.Random(seed)
    db = sim.connect("n0", timeout=300, autocommit=True)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, a, b) " + rng.choice(["", "PARTITION BY RANGE (k)"]))
    oracle.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, a, b)")
    committed = {sql: [canonical(oracle.execute(sql))] for sql in NESTED}
    copies = [Copy(sim.connect(name, timeout=300), sql) for sql in NESTED for name in ("n0", "n1")]

    def write():
        rows = ", ".join(f"({k}, {rng.randrange(9)}, {rng.randrange(4)})" for k in rng.sample(range(30), 4))
        sql = rng.choice([f"REPLACE INTO t VALUES {rows}"] * 3 + [f"DELETE FROM t WHERE k % 7 = {rng.randrange(7)}"])
        db.execute(sql)
        oracle.execute(sql)
        for query, states in committed.items():
            states.append(canonical(oracle.execute(query)))
        for copy in copies:
            while copy.take(0):
                assert copy.state in committed[copy.sql], copy.sql

    for number in range(6):
        victim, fault = rng.choice(["n2", "n3"]), rng.choice(["crash", "crash", "partition", "loss", "join"])
        if fault == "crash":
            sim.crash(victim)
        elif fault == "partition":
            sim.partition([rng.choice([victim, "n1"])])
        elif fault == "join":
            sim.add(f"m{number}", join="n0")
        sim.loss = 0.005 * (fault == "loss")
        for step in range(30):
            if step == 15:
                sim.heal()
                if fault == "crash":
                    sim.restart(victim)
            write()
            sim.run(rng.choice([0, 0.05, 1]))
        sim.loss = 0
        sim.run(20)
        assert [copy.sql for copy in copies if copy.catch_up() != committed[copy.sql][-1]] == []
    for copy in copies:
        copy.watch.close()
    sim.run(15)
    assert db.execute("SELECT * FROM p2_streams").fetchall() == []
