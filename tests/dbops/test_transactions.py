"""Transactions of several statements, on simulated nodes."""

import itertools
import random
import sqlite3
import time

import pytest

import p2node
from dbops.model.packing import pack
from dbops.planner import costs
from tests.dbops.clusters import cluster, settle
from tests.dbops.faults.test_faults import planted
from tests.dbops.twin import canonical


@pytest.fixture
def bank():
    sim, db = cluster(4)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v INTEGER CHECK (v >= 0))")
    db.executemany("INSERT INTO t VALUES (?, 10)", [(k,) for k in range(20)])
    return sim, db


def total(db):
    return db.execute("SELECT sum(v) FROM t").fetchone()[0]


@pytest.mark.parametrize(
    ("definition", "placement"),
    [
        ("(k INTEGER PRIMARY KEY, g, v UNIQUE)", ""),
        ("(k INT, g TEXT COLLATE NOCASE, v, PRIMARY KEY (g, k), UNIQUE (g, v))", "PARTITION BY HASH (g)"),
        ("(k, g, v UNIQUE)", "PARTITION BY HASH (g)"),
        ("(k PRIMARY KEY, g, v UNIQUE)", "LOCAL"),
        ("(k PRIMARY KEY, g, v)", "REPLICATED"),
    ],
)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 20))])
def test_a_transaction_behaves_like_sqlites(definition, placement, seed):
    (sim, db), oracle, rng = cluster(3), sqlite3.connect(":memory:"), random.Random(seed)
    db.execute(f"CREATE TABLE t {definition} {placement}")
    db.execute("CREATE INDEX by_g ON t (g)")
    oracle.execute(f"CREATE TABLE t {definition}")
    db = sim.connect("n1")
    statements = [
        *["INSERT INTO t VALUES (:k, :g, :v)", "INSERT OR REPLACE INTO t VALUES (:k, :g, :v), (:v, :g, :k)"] * 2,
        "INSERT OR IGNORE INTO t VALUES (:k, :g, :v), (:k, :g, :k)",
        "INSERT INTO t VALUES (:k, :g, :v) ON CONFLICT DO UPDATE SET v = (v + 1) % 8",
        "UPDATE t SET v = :v WHERE k = :k AND g = :g",
        "UPDATE t SET g = :g WHERE v = :v",
        "DELETE FROM t WHERE k = :k",
        "SELECT * FROM t WHERE g = :g",
        "SELECT * FROM t WHERE v = :v",
        "SELECT count(*), sum(a.v) FROM t a JOIN t b USING (k)",
    ]

    def outcome(connection, sql, values):
        try:
            cursor = connection.execute(sql, values)
            return canonical(cursor.fetchall()), cursor.rowcount
        except (sqlite3.IntegrityError, p2node.IntegrityError):
            return "refused"

    for _ in range(150):
        sql, values = rng.choice(statements), {"k": rng.randrange(8), "g": rng.choice("ab"), "v": rng.randrange(8)}
        assert outcome(db, sql, values) == outcome(oracle, sql, values), (sql, values)
        if rng.random() < 0.15:
            end = rng.choice(["commit", "commit", "rollback"])
            getattr(db, end)(), getattr(oracle, end)()
            assert outcome(db, "SELECT * FROM t", ()) == outcome(oracle, "SELECT * FROM t", ())


def test_the_oldest_wins_a_deadlock_at_once(bank):
    sim, db = bank
    old, young = sim.connect("n1"), sim.connect("n2")
    old.execute("UPDATE t SET v = 1 WHERE k = 1")
    young.execute("UPDATE t SET v = 2 WHERE k = 2")
    started = sim.now
    assert total(db) == 200
    old.execute("UPDATE t SET v = 1 WHERE k = 2")
    with pytest.raises(p2node.Conflict):
        young.execute("UPDATE t SET v = 2 WHERE k = 1")
    old.commit()
    assert total(db) == 182 and sim.now - started < 0.5


@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN READ ONLY"])
def test_a_reader_keeps_its_snapshot_and_blocks_no_writer(bank, begin):
    sim, db = bank
    reader = sim.connect("n1")
    reader.execute(begin)
    assert reader.execute("SELECT v FROM t WHERE k = 1").fetchone() == (10,)
    started = sim.now
    db.execute("UPDATE t SET v = v + 1")
    assert sim.now - started < 0.5
    sim.run(60)
    db.execute("UPDATE t SET v = v + 1")
    assert total(reader) == 200
    assert reader.execute("SELECT sum(a.v) FROM t a JOIN t b ON a.v = b.k").fetchone() == (200,)
    with pytest.raises(p2node.OperationalError):
        reader.execute("DELETE FROM t")
    reader.rollback()
    assert total(reader) == 240


@pytest.mark.parametrize("ending", ["idle", "closed", "crashed"])
def test_a_lost_clients_locks_are_released(bank, ending):
    sim, db = bank
    holder = sim.connect("n3")
    holder.execute("UPDATE t SET v = 0")
    {"idle": lambda: None, "closed": holder.close, "crashed": lambda: sim.crash("n3")}[ending]()
    db.execute("UPDATE t SET v = v + 1")
    assert total(db) == 220
    if ending == "idle":
        with pytest.raises(p2node.Conflict, match="sent nothing"):
            holder.commit()


def test_a_transaction_outlives_a_change_of_the_schema(bank):
    sim, db = bank
    client = sim.connect("n1")
    key = client.execute("INSERT INTO t (v) VALUES (5)").lastrowid
    client.execute("CREATE TABLE other (k PRIMARY KEY)")
    client.execute("INSERT INTO other VALUES (?)", (key,))
    db.execute("CREATE VIEW v AS SELECT 1")
    client.commit()
    assert db.execute("SELECT v FROM t JOIN other USING (k)").fetchall() == [(5,)]


def test_a_program_is_all_or_nothing_and_its_statements_share_rounds(bank):
    sim, db = bank
    db.execute("CREATE TABLE log (k PRIMARY KEY)")
    pay = "UPDATE t SET v = v + ? WHERE k = ?"
    for failing in [(pay, [(11, 1), (-11, 2)])], ["INSERT INTO log VALUES (1)"]:
        with pytest.raises(p2node.IntegrityError):
            db.execute_program(["INSERT INTO log VALUES (1)", *failing])
    assert db.execute("SELECT count(*) FROM log").fetchone() == (0,)
    fetches = sim.watch("db::fetch")
    cursors = db.execute_program([("SELECT v FROM t WHERE k = ?", (k,)) for k in range(9)])
    assert [cursor.fetchall() for cursor in cursors] == [[(10,)]] * 9 and len(fetches) == 1


def test_an_increment_runs_at_the_data(bank):
    sim, db = bank
    fetches = sim.watch("db::fetch")
    writes = [sim.submit(f"n{n % 4}", "UPDATE t SET v = v + 1 WHERE k = 3") for n in range(30)]
    sim.run(until=lambda: all(pending.done for pending in writes))
    assert not fetches and total(db) == 230
    assert db.execute("UPDATE t SET v = v + 1 WHERE k = 99").rowcount == 0


def test_a_stale_read_needs_no_majority():
    sim, db = cluster(3)
    db.execute("CREATE TABLE t AS SELECT 7 AS v")
    sim.run(1)  # Followers hear of a commit a little later.
    sim.partition(["n0", "n1"], ["n2"])
    sim.run(10)
    assert total(sim.connect("n2", reads="stale")) == 7


def test_an_index_is_built_while_its_table_is_written():
    sim, db = cluster(4)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(9000)])
    build, rng = sim.submit("n1", "CREATE UNIQUE INDEX by_v ON t (v)"), random.Random(1)
    changed = []
    while not build.done:
        changed.append(rng.randrange(9000))
        db.execute("UPDATE t SET v = -k - 1 WHERE k = ?", (changed[-1],))
    assert build.error is None and len(changed) > 3
    settle(sim, "n0")
    query = "SELECT sum(\"rows\") FROM p2_replicas WHERE table_name = 't(v)' AND role = 'leader'"
    assert db.execute(query).fetchone() == (9000,)
    for k in changed:
        assert db.execute("SELECT k FROM t WHERE v IN (?, ?)", (k, -k - 1)).fetchall() == [(k,)]
    assert "index" in str(db.execute("EXPLAIN SELECT k FROM t WHERE v BETWEEN 5 AND 9").fetchall())
    db.execute("DROP INDEX by_v")
    assert db.execute(query).fetchone() == (None,)


@pytest.mark.parametrize("placement", ["", "LOCAL", "PARTITION BY HASH (v)"])
@pytest.mark.parametrize("columns", ["v", "abs(v)"])
def test_a_failed_unique_build_leaves_nothing(placement, columns):
    _, db = cluster(2)
    db.execute(f"CREATE TABLE t (k, v) {placement}")
    db.execute("INSERT INTO t VALUES (1, 1), (2, 1), (3, NULL), (4, NULL)")
    with pytest.raises(p2node.IntegrityError, match="UNIQUE"):
        db.execute(f"CREATE UNIQUE INDEX i ON t ({columns})")
    assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("t",)]
    db.execute("DELETE FROM t WHERE k = 2")
    db.execute(f"CREATE UNIQUE INDEX i ON t ({columns})")
    with pytest.raises(p2node.IntegrityError, match="UNIQUE"):
        db.execute("INSERT INTO t VALUES (5, 1)")


def test_overload_is_refused_quickly():
    sim, db = cluster(3, latency=0.005, defines={"SHORT_PATH": False})  # Which would keep up with this.
    db.execute("CREATE TABLE t (k PRIMARY KEY, v)")
    db.execute("INSERT INTO t VALUES (1, 0)")
    writes = []
    for _ in range(400):
        writes.append(sim.submit("n0", "UPDATE t SET v = v + 1 WHERE k = 1"))
        sim.run(0.005)
    refused = [pending for pending in writes if "overloaded" in str(pending.error)]
    assert refused and all(pending.finished - pending.started < 0.01 for pending in refused)


@pytest.mark.parametrize(
    "failing",
    [
        "SELECT k FROM t WHERE json('x' || v)",
        "SELECT count(*) FROM t a JOIN t b ON a.v = b.k WHERE json('x' || a.k || b.v)",
        "DELETE FROM t WHERE json('x' || v)",
    ],
)
def test_a_statement_that_fails_at_the_data_leaves_its_transaction_open(bank, failing):
    sim, db = bank
    db.execute("CREATE TABLE log (k PRIMARY KEY)")
    client = sim.connect("n1", strategy="rehash")
    client.execute("INSERT INTO log VALUES (1)")
    with pytest.raises(p2node.OperationalError, match="JSON"):
        client.execute(failing)
    assert total(client) == 200 and not sim.table("n1", "db::site")
    client.commit()
    assert db.execute("SELECT * FROM log").fetchall() == [(1,)]


def test_a_reader_gets_its_snapshot_after_a_change_of_the_schema(bank):
    sim, db = bank
    reader = sim.connect("n1")
    reader.execute("BEGIN")
    assert total(reader) == 200
    db.execute("CREATE TABLE other (k)")
    db.execute("UPDATE t SET v = v + 1")
    assert total(reader) == 200
    reader.commit()


def test_a_replay_notices_a_change_of_order(bank):
    sim, db = bank
    client = sim.connect("n1")
    client.execute("BEGIN")
    client.execute("SELECT k FROM t WHERE k < 2 ORDER BY v, k")
    db.execute("UPDATE t SET v = 11 WHERE k = 0")
    with pytest.raises(p2node.Conflict):
        client.execute("DELETE FROM t WHERE k = 0")


def test_a_transaction_may_look_at_the_schema_and_then_change_it(bank):
    sim, _ = bank
    client = sim.connect("n1")
    client.execute("DELETE FROM t")
    client.execute("SELECT name FROM sqlite_master")
    with pytest.raises(p2node.OperationalError, match="no such table"):
        client.execute("INSERT INTO other VALUES (1)")
    client.execute("CREATE TABLE other (k)")
    client.commit()
    for sql in "BEGIN", "SELECT * FROM other", "DROP TABLE other", "COMMIT":
        client.execute(sql)


def test_reads_are_confirmed_at_commit_even_after_a_new_attempt():
    """The rule stands for whatever ends an attempt while its client is quiet."""
    restart = 'retry(@N, Txn, "doubt") :- quiet#insert{@N, Q}, attempt{@N, Txn, Statement: Q}, Txn.Try == 0.'
    sim, db = cluster(2, rules=planted("// Between statements.", restart))
    db.execute("CREATE TABLE t AS SELECT 1 AS v")
    db.send("p2Step", db.node, db.address, "T", 900, "SELECT v FROM t WHERE v", pack([()]), False, 5, (), True)
    sim.run(1)
    sim.connect("n1", autocommit=True).execute("UPDATE t SET v = 2")
    failures = sim.watch("db::giveUp")
    db.send("p2Step", db.node, db.address, "T", 901, "COMMIT", pack([()]), False, 5, (), False)
    sim.run(1)
    assert "have changed since" in str(failures)


def test_a_program_keeps_a_value_unique_that_it_has_freed():
    _, db = cluster(2)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v UNIQUE)")
    db.execute("INSERT INTO t VALUES (1, 5)")
    with pytest.raises(p2node.IntegrityError):
        db.execute_program(["DELETE FROM t WHERE k = 1", "INSERT INTO t VALUES (2, 5)", "INSERT INTO t VALUES (3, 5)"])


def test_a_program_sees_its_writes_through_a_view(bank):
    _, db = bank
    db.execute("CREATE VIEW w AS SELECT * FROM t")
    cursors = db.execute_program(["UPDATE t SET v = 1 WHERE k = 1", "SELECT v FROM w WHERE k = 1"])
    assert cursors[1].fetchall() == [(1,)]


def test_a_search_that_is_cut_short_is_not_taken_for_complete(monkeypatch):
    monkeypatch.setattr(costs, "_MAX_ENTRIES", 5)
    sim, db = cluster(2)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.execute("CREATE INDEX by_v ON t (v)")
    db.executemany("INSERT INTO t VALUES (?, 1)", [(k,) for k in range(20)])
    client = sim.connect("n1")
    client.execute("DELETE FROM t WHERE k = 0")
    assert total(client) == client.execute("DELETE FROM t WHERE v = 1").rowcount == 19


def test_an_index_finds_every_row_of_a_table_without_a_key():
    _, db = cluster(2)
    db.execute("CREATE TABLE t (v UNIQUE)")
    db.executemany("INSERT INTO t VALUES (?)", [(v,) for v in range(2000)])
    assert db.executemany("DELETE FROM t WHERE v = ?", [(v,) for v in range(2000)]).rowcount == 2000


def test_a_transaction_changes_many_unique_values_in_linear_time():
    sim, db = cluster(1)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v UNIQUE)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(8000)])
    client, started = sim.connect("n0"), time.process_time()
    client.execute("UPDATE t SET v = -v - 1")
    client.commit()
    assert time.process_time() - started < 4


@pytest.mark.parametrize("name", ["i", "j"])
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_equal_builds_at_once_agree(name, has_duplicates):
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.execute("INSERT INTO t VALUES (1, 1), (2, ?)", (1 if has_duplicates else 2,))
    changes = sim.watch("db::fencing")
    builds = [sim.submit("n1", "CREATE UNIQUE INDEX IF NOT EXISTS i ON t (v)")]
    sim.run(until=lambda: changes or builds[0].done)
    builds.append(sim.submit("n2", f"CREATE UNIQUE INDEX IF NOT EXISTS {name} ON t (v)"))
    sim.run(until=lambda: all(each.done for each in builds))
    assert [isinstance(each.error, p2node.IntegrityError) or each.error for each in builds] == [
        has_duplicates or None
    ] * 2


def test_a_build_whose_client_leaves_is_discarded(bank):
    sim, db = bank
    holder, builder = sim.connect("n1"), sim.connect("n2", autocommit=True)
    holder.execute("DELETE FROM t")
    builder.send("p2Execute", builder.node, builder.address, 1, "CREATE INDEX i ON t (v)", pack([()]), False, 600, ())
    sim.run(2)
    builder.close()
    holder.rollback()
    sim.run(2)
    db.execute("CREATE INDEX i ON t (v)")


def test_malformed_steps_and_programs_harm_nobody(bank):
    sim, db = bank
    client, sets = sim.connect("n1"), pack([()])
    odd = [None, -1, 1e300, "x", b"\xc1", (), ((),), (("again", ()),), pack(7), pack([]), pack([7]), pack([[7, 7, 7]])]
    for number, (at, value) in enumerate(itertools.product(range(6), odd)):
        for text, packed in ("UPDATE t SET v = v", sets), (("SELECT 1",), pack([([()], False)])):
            fields = [text, packed, False, 5, (), True]
            fields[at] = value
            client.send("p2Execute", client.node, client.address, number, *fields[:5])
            for _ in range(2):
                client.send("p2Step", client.node, client.address, ("T", number), number, *fields)
                fields[5] = False
        sim.run(0.01)
    client.close()
    assert total(db) == 200
    assert not sim.errors and not sim.table("n1", "db::statement")


def test_a_read_only_transaction_keeps_its_schema(bank):
    sim, db = bank
    reader = sim.connect("n1")
    reader.execute("BEGIN READ ONLY")
    assert total(reader) == 200
    db.execute("CREATE TABLE new (k)")
    db.execute_program(["DELETE FROM t WHERE k = 1", "INSERT INTO new VALUES (1)"])
    with pytest.raises(p2node.OperationalError, match="no such table"):
        reader.execute("SELECT * FROM t, new")
    assert reader.execute("SELECT name FROM sqlite_master").fetchall() == [("t",)]
    assert total(reader) == 200
    reader.commit()


def test_a_reader_that_meets_a_conflict_is_told_how_to_avoid_it(bank):
    sim, _ = bank
    older, reader = sim.connect("n1"), sim.connect("n2")
    older.execute("UPDATE t SET v = 1 WHERE k = 1")
    reader.execute("BEGIN")
    reader.execute("SELECT v FROM t WHERE k = 2")
    older.execute("UPDATE t SET v = 1 WHERE k = 2")
    older.commit()
    with pytest.raises(p2node.Conflict, match="BEGIN READ ONLY"):
        total(reader)


def test_a_dump_of_sqlite_loads():
    (sim, db), source = cluster(3), sqlite3.connect(":memory:")
    source.executescript("""
        CREATE TABLE a (id INTEGER PRIMARY KEY AUTOINCREMENT, e TEXT UNIQUE, n); CREATE INDEX by_n ON a (n);
        CREATE TABLE z (x, y); CREATE UNIQUE INDEX by_x ON z (x); CREATE VIEW v AS SELECT * FROM a;
        INSERT INTO a (e, n) VALUES ('sqlite_sequence', 1), ('on conflict', 1); INSERT INTO z VALUES (1, 2), (3, 4);
        ANALYZE""")
    *lines, commit = source.iterdump()
    newer_shell = "PRAGMA writable_schema=ON; CREATE TABLE IF NOT EXISTS sqlite_sequence(name,seq);"
    sim.connect("n1").executescript("\n".join(["PRAGMA foreign_keys=OFF;", *lines, newer_shell, commit]))
    for query in "SELECT * FROM v WHERE n = 1 ORDER BY id", "SELECT y FROM z WHERE x = 3":
        assert db.execute(query).fetchall() == source.execute(query).fetchall()
    with pytest.raises(p2node.IntegrityError):
        db.execute("INSERT INTO z VALUES (1, 0)")


def test_a_slow_node_refuses_too_and_recovers():
    sim, db = cluster(3, latency=0.05, defines={"SHORT_PATH": False})
    db.execute("CREATE TABLE t (k PRIMARY KEY, v)")
    db.execute("INSERT INTO t VALUES (1, 0)")
    writes = []
    for _ in range(100):
        writes.append(sim.submit("n0", "UPDATE t SET v = v + 1 WHERE k = 1"))
        sim.run(0.04)
    assert any("overloaded" in str(pending.error) for pending in writes)
    sim.run(15)
    burst = [sim.submit("n0", "INSERT INTO t VALUES (?, 0)", (key,)) for key in range(2, 100)]
    sim.run(3)
    assert all(pending.done and not pending.error for pending in burst)


def test_slow_watches_do_not_make_a_node_refuse_a_lone_writer():
    sim, db = cluster(2, latency=0.4)
    db.execute("CREATE TABLE own (k) LOCAL")
    for number in range(60):
        db.send("subscribe", "n0", db.address, number, f"SELECT {number}, count(*) FROM own", [])
        sim.run(0.02)
    for key in range(20):
        db.execute("INSERT INTO own VALUES (?)", (key,))
        sim.run(0.15)
    assert db.execute("SELECT count(*) FROM own").fetchall() == [(20,)]


def test_puts_that_fall_back_to_a_queue_are_refused_too():
    sim, db = cluster(3, latency=0.05)
    db.execute("CREATE TABLE t (k PRIMARY KEY, v)")
    db.execute("INSERT INTO t VALUES (1, 0)")
    sim.run(3)
    writes = []
    for number in range(220):  # The first few take the general path, and every later one finds them in its way.
        writes.append(sim.submit("n0", f"UPDATE t SET v = v + 1 WHERE k = {'(SELECT 1)' if number < 5 else 1}"))
        sim.run(0.01)
    assert any("overloaded" in str(pending.error) for pending in writes)
