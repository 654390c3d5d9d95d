"""Generated keys and a connection's counts, against one SQLite and under faults."""

import random

import pytest

import p2node
from tests.dbops.clusters import cluster, settle
from tests.dbops.keys.scripts import play

COUNTS = "SELECT last_insert_rowid(), changes(), total_changes()"


def statements(rng, is_keyless):
    key = "rowid" if is_keyless else "id"

    def name():
        return f"'{rng.randrange(40)}'"

    def rows():
        return ", ".join(f"({name()})" for _ in range(rng.randint(1, 4)))

    return rng.choice(
        [
            f"INSERT OR IGNORE INTO t (u) VALUES {rows()} RETURNING {key}, u",
            f"INSERT INTO t (u) VALUES {rows()} ON CONFLICT (u) DO UPDATE SET n = n + 1",
            f"INSERT INTO t (u) VALUES {rows()} ON CONFLICT (u) DO UPDATE SET n = (SELECT count(*) FROM t)",
            f"INSERT INTO t (u) VALUES ({name()})",
            f"REPLACE INTO t (u) VALUES {rows()}",
            "INSERT INTO t (n) VALUES (last_insert_rowid()) RETURNING (SELECT count(*) FROM t)",
            f"INSERT INTO t ({key}, n) VALUES (NULL, changes()), (NULL, 2)",
            f"INSERT INTO t ({key}) SELECT coalesce(max({key}), 0) + {rng.randint(1, 9)} FROM t",
            "INSERT INTO t (n) SELECT x FROM few ORDER BY x",
            "INSERT INTO t (n) SELECT count(*) FROM t",
            "UPDATE t SET n = n + 1 WHERE rowid = last_insert_rowid()",
            "UPDATE t SET n = changes() WHERE rowid % 5 = 0",
            ("INSERT OR IGNORE INTO t (u) VALUES (?)", [(str(rng.randrange(40)),) for _ in range(4)]),
        ]
    )


@pytest.mark.parametrize(
    ("key", "placement", "extra"),
    [
        ("id INTEGER PRIMARY KEY,", "", ""),
        ("id INTEGER PRIMARY KEY AUTOINCREMENT,", "PARTITION BY RANGE (id)", ""),
        ("", "", ""),
        ("id INTEGER PRIMARY KEY,", "REPLICATED", "INSERT INTO log VALUES (NULL, new.id, (SELECT count(*) FROM t))"),
        ("", "PARTITION BY HASH (u)", "UPDATE t SET n = n + last_insert_rowid() WHERE rowid = new.rowid"),
    ],
)
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 12))])
def test_keys_and_counts_are_those_of_one_sqlite(db, key, placement, extra, seed):
    rng = random.Random(f"{seed} {key} {placement}")
    script = [f"CREATE TABLE t ({key} u TEXT UNIQUE, n DEFAULT 0) /*{placement}*/", "CREATE TABLE few (x)"]
    script += ["CREATE TABLE log (id INTEGER PRIMARY KEY, key, seen)", "INSERT INTO few VALUES (1), (2), (3)"]
    script += [f"CREATE TRIGGER note AFTER INSERT ON t BEGIN {extra}; END"] * bool(extra)
    for number in range(6):
        some = [line for _ in range(5) for line in (statements(rng, not key), COUNTS)]
        script += ["BEGIN", *some, "COMMIT"] if number % 2 else some
    play(db, [*script, "SELECT rowid, * FROM t", "SELECT * FROM log"])


def test_gateways_take_turns_without_gaps(three, db):
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY CHECK (id != 1 OR v = 0), v)")
    keys = [three.sql("INSERT INTO t (v) VALUES (?), (?)", (n, n), at=f"n{n % 3}").last_key for n in range(6)]
    assert keys == [2, 4, 6, 8, 10, 12]
    three.sql("INSERT INTO t VALUES (50, 0)", at="n1")
    three.sim.run(0.01)
    mixed = three.sql("INSERT INTO t VALUES (NULL, 1), (60, 1), (NULL, 1) RETURNING id", at="n2")
    assert mixed.rows == [(51,), (60,), (61,)]
    racing = [three.sim.submit(f"n{n % 3}", "INSERT INTO t (v) VALUES (1) RETURNING id") for n in range(30)]
    assert three.sim.run(until=lambda: all(each.done for each in racing))
    assert sorted(each.rows[0][0] for each in racing) == list(range(62, 92))


def test_open_transactions_do_not_wait_for_each_others_keys(three, db):
    db.execute("CREATE TABLE p (id INTEGER PRIMARY KEY)")
    db.execute("CREATE TABLE c (id INTEGER PRIMARY KEY, p REFERENCES p)")
    others = [three.sim.connect(f"n{n}", timeout=2) for n in (1, 2)]
    for table in "pc":
        keys = [each.execute(f"INSERT INTO {table} DEFAULT VALUES").lastrowid for each in others * 2]
        assert keys == [1, 2, 3, 4]
    for each in others:
        each.commit()


def test_keys_that_were_never_stored_come_again(db):
    play(
        db,
        """
        CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, u UNIQUE)
        INSERT INTO t (u) VALUES (1)
        INSERT INTO t (u) VALUES (1)
        BEGIN
        INSERT INTO t (u) VALUES (2), (3) RETURNING id
        INSERT INTO t (u) VALUES (3)
        INSERT INTO t (u) VALUES (4) RETURNING id
        INSERT INTO t VALUES (9223372036854775807, 5)
        ROLLBACK
        INSERT INTO t (u) VALUES (2) RETURNING id
        INSERT INTO t VALUES (70, 70)
        DELETE FROM t WHERE id = 70
        INSERT INTO t (u) VALUES (3) RETURNING id
        """,
    )


@pytest.mark.parametrize("insert", ["INSERT", "REPLACE", "INSERT OR IGNORE"])
@pytest.mark.parametrize("autocommit", [True, False])
def test_a_key_that_the_counter_has_not_heard_of_is_skipped(three, db, insert, autocommit):
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, v)")
    assert db.execute("INSERT INTO t (v) VALUES ('made')").lastrowid == 1
    three.sql("INSERT INTO t VALUES (2, 'given')", at="n1")
    three.many("INSERT INTO t VALUES (?, 'given')", [(k,) for k in range(3, 400)], at="n1")
    db.autocommit, began = autocommit, three.sim.now
    assert db.execute(f"{insert} INTO t (v) VALUES ('made')").lastrowid == 400
    db.commit()
    assert three.sim.now - began < 0.1
    assert db.execute("SELECT v, count(*) FROM t GROUP BY v").fetchall() == [("given", 398), ("made", 2)]


def test_a_given_key_asks_nobody(three, db):
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    db.execute("CREATE TABLE named (name TEXT PRIMARY KEY)")
    for table in "t", "named":
        three.many(f"INSERT INTO {table} VALUES (?)", [(k,) for k in range(20)])
        assert max(three.sql(f"INSERT INTO {table} VALUES (?)", (k,)).round_trips for k in range(20, 30)) <= 2


def test_the_largest_key(db):
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    db.execute("CREATE TABLE a (id INTEGER PRIMARY KEY AUTOINCREMENT)")
    for table in "ta":
        db.execute(f"INSERT INTO {table} VALUES (9223372036854775807)")
    assert len({db.execute("INSERT INTO t VALUES (NULL)").lastrowid for _ in range(3)}) == 3
    with pytest.raises(p2node.OperationalError, match="full: a has used up its keys"):
        db.execute("INSERT INTO a VALUES (NULL)")


def test_a_row_cannot_refer_to_a_deleted_key_just_before_its_own(db):
    play(
        db,
        """
        CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, up REFERENCES t)
        CREATE TABLE u (id INTEGER PRIMARY KEY, up REFERENCES u)
        INSERT INTO u VALUES (NULL, NULL), (NULL, 1), (NULL, 1)
        DELETE FROM u WHERE id = 3
        INSERT INTO u VALUES (NULL, 77)
        """,
    )
    with pytest.raises(p2node.IntegrityError):
        db.execute("INSERT INTO u VALUES (NULL, 3)")


@pytest.mark.parametrize("columns", ["(n) SELECT k", "SELECT NULL, k"])
def test_a_large_copy_counts_up(db, columns):
    db.execute("CREATE TABLE many (k INTEGER PRIMARY KEY)")
    db.executemany("INSERT INTO many VALUES (?)", [(k,) for k in range(1500)])
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, n)")
    db.execute(f"INSERT INTO t {columns} FROM many")
    assert db.execute("SELECT min(id), max(id), count(*) FROM t").fetchall() == [(1, 1500, 1500)]
    db.execute("INSERT INTO t SELECT k + 2000, k FROM many")
    assert db.execute("INSERT INTO t (n) VALUES (0)").lastrowid == 3500


def test_a_local_table_counts_while_its_node_is_cut_off():
    sim, db = cluster(3)
    db.execute("CREATE TABLE own (id INTEGER PRIMARY KEY) LOCAL")
    sim.run(1)
    sim.partition(["n2"], ["n0", "n1"])
    alone = sim.connect("n2", autocommit=True)
    assert [alone.execute("INSERT INTO own VALUES (NULL)").lastrowid for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 30))])
def test_keys_rise_under_faults(seed):
    """Each row is deleted again, so that only the counter stands between a key and its second use."""
    sim, db = cluster(3, seed)
    rng, names, inserts = random.Random(seed), ["n0", "n1", "n2"], []
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT)")
    program = ["INSERT INTO t VALUES (NULL) RETURNING id", "DELETE FROM t WHERE id = last_insert_rowid()"]
    for fault in ["cut", "pause", "crash"] * 2:
        victim = rng.choice([name for name in names if any(row[1] == 0 for row in sim.table(name, "db::serving"))])
        for step in range(24):
            if step == 4:
                others = [name for name in names if name != victim]
                sim.partition([victim], others) if fault == "cut" else getattr(sim, fault)(victim)
            if step == 20:
                {"cut": lambda _: sim.heal(), "pause": sim.resume, "crash": sim.restart}[fault](victim)
            inserts.append(sim.submit(rng.choice(names), program))
            sim.run(rng.choice([0.002, 0.05, 0.3, 0.7]))
        settle(sim, "n0")
    sim.run(31)
    done = [(each.started, each.finished, each.rows[0][0][0]) for each in inserts if not each.error]
    assert len({key for *_, key in done}) == len(done) > len(inserts) / 2
    assert not [(one, other) for one in done for other in done if one[1] < other[0] and one[2] > other[2]]


def test_sqlite_sequence_is_read_and_written(db):
    play(
        db,
        """
        CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, v)
        CREATE TABLE u (id INTEGER PRIMARY KEY AUTOINCREMENT)
        CREATE TABLE plain (id INTEGER PRIMARY KEY)
        SELECT * FROM sqlite_sequence
        INSERT INTO t (v) VALUES (1), (2), (3)
        INSERT INTO plain VALUES (NULL)
        DELETE FROM t WHERE id = 3
        SELECT seq, (SELECT count(*) FROM t) FROM sqlite_sequence WHERE name = 't'
        INSERT INTO sqlite_sequence VALUES ('u', 41)
        INSERT INTO u VALUES (NULL) RETURNING id
        BEGIN
        UPDATE "sqlite_sequence" SET "seq" = 0 WHERE "name" IN ('t', 'plain')
        DELETE FROM t
        SELECT * FROM sqlite_sequence
        INSERT INTO t (v) VALUES (4) RETURNING id
        ROLLBACK
        INSERT INTO t (v) VALUES (5) RETURNING id
        BEGIN
        DELETE FROM t
        UPDATE sqlite_sequence SET seq = 0 WHERE name = 't'
        COMMIT
        INSERT INTO t (v) VALUES (6), (7), (8) RETURNING id
        DELETE FROM t WHERE id > 1
        UPDATE sqlite_sequence SET seq = (SELECT max(id) FROM t) WHERE name = 't' RETURNING seq
        INSERT INTO t (v) VALUES (9) RETURNING id
        DELETE FROM sqlite_sequence
        INSERT INTO u VALUES (NULL) RETURNING id
        """,
    )


def test_a_new_table_counts_within_its_transaction_and_after(three, db):
    play(
        db,
        """
        BEGIN
        CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, v)
        INSERT INTO t (v) VALUES (1), (2) RETURNING id
        ROLLBACK
        BEGIN
        CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, v)
        INSERT INTO t (v) VALUES (1) RETURNING id
        INSERT INTO t VALUES (7, 2)
        INSERT INTO t (v) VALUES (3) RETURNING id
        DELETE FROM t WHERE id = 8
        SELECT * FROM sqlite_sequence
        COMMIT
        """,
    )
    three.sim.run(0.01)
    assert three.sql("INSERT INTO t (v) VALUES (4)", at="n1").last_key == 9
    db.executescript("""
        DELETE FROM t WHERE id = 9; BEGIN; CREATE TABLE new (id INTEGER PRIMARY KEY AUTOINCREMENT, v NOT NULL);
        INSERT INTO new SELECT * FROM t; DROP TABLE t; ALTER TABLE new RENAME TO t; COMMIT
    """)
    assert three.sql("INSERT INTO t (v) VALUES (5)", at="n2").last_key == 10


def test_a_transaction_that_runs_again_keeps_its_keys(three, db):
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, v)")
    db.execute("BEGIN")
    assert db.execute("INSERT INTO t (v) VALUES ('a'), ('b')").lastrowid == 2
    assert three.sql("INSERT INTO t (v) VALUES ('c')", at="n1").last_key == 3
    three.sql("CREATE TABLE other (k)", at="n1")
    assert db.execute("INSERT INTO t (v) VALUES ('d')").lastrowid == 4
    db.commit()
    assert db.execute("SELECT group_concat(v, '' ORDER BY id), max(id) FROM t").fetchall() == [("abcd", 4)]


def test_counts_pass_through_a_program_and_outlast_a_node():
    sim, db = cluster(3)
    db.executescript("CREATE TABLE a (id INTEGER PRIMARY KEY); CREATE TABLE b (id INTEGER PRIMARY KEY, a)")
    db = sim.connect(["n1", "n2"], autocommit=True)
    *_, seen = db.execute_program(
        ["INSERT INTO a VALUES (7), (8)", "INSERT INTO b VALUES (1, last_insert_rowid())", "SELECT a, changes() FROM b"]
    )
    assert seen.fetchall() == [(8, 1)]
    sim.crash(db.node)
    sim.run(5)
    assert (db.execute(COUNTS).fetchall(), db.total_changes) == ([(1, 1, 3)], 3)


def test_a_block_is_given_back_and_a_dropped_counter_forgotten():
    sim, db = cluster(1)
    for name in "gone", "kept":
        db.executescript(f"DROP TABLE IF EXISTS gone; CREATE TABLE {name} (k); INSERT INTO {name} VALUES (1)")
        sim.run(1)
    assert [row[-1] for row in sim.table("n0", "db::memo") if row[2] == "keys"] == [1]
    sim.crash("n0")
    sim.restart("n0")
    assert sim.connect("n0").execute("INSERT INTO kept VALUES (2)").lastrowid == 2


def test_counts_in_triggers_and_actions(db):
    insert = "INSERT INTO c VALUES (NULL, last_insert_rowid(), 0), (NULL, new.id, 0)"
    update = "UPDATE c SET n = changes() + total_changes() WHERE id = last_insert_rowid()"
    play(
        db,
        f"""
        CREATE TABLE p (id INTEGER PRIMARY KEY, v)
        CREATE TABLE c (id INTEGER PRIMARY KEY, p REFERENCES p ON DELETE CASCADE, n)
        CREATE TRIGGER more AFTER INSERT ON p BEGIN {insert}; {update}; END
        INSERT INTO p (v) VALUES (1), (2), (3)
        SELECT last_insert_rowid(), changes(), total_changes()
        SELECT c.*, changes() FROM c JOIN p ON p = p.id WHERE p.id = last_insert_rowid()
        DELETE FROM p WHERE id < 3
        SELECT last_insert_rowid(), changes(), total_changes()
        UPDATE p SET id = id WHERE 0
        SELECT changes(), count(*) FROM c
        """,
    )
