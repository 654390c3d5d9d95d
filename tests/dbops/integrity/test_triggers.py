"""Triggers on three nodes, beside one SQLite."""

import pytest

import p2node
from tests.dbops.clusters import cluster

TABLES = """
    CREATE TABLE t (id INTEGER PRIMARY KEY, a, b)
    CREATE TABLE log (n INTEGER PRIMARY KEY, what, x, y)
"""


def note(what, x="NULL", y="NULL"):
    return f"INSERT INTO log (what, x, y) VALUES ('{what}', {x}, {y});"


def test_before_and_after_see_the_table_as_it_is_then(pair):
    pair.run(TABLES)
    for time in "BEFORE", "AFTER":
        for event, row in ("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old"):
            body = note(f"{time} {event}", f"{row}.id", "(SELECT total(a) FROM t)")
            pair.both(f"CREATE TRIGGER {time}_{event} {time} {event} ON t BEGIN {body} END")
    pair.run("""
        INSERT INTO t (a) VALUES (1), (2), (4) RETURNING id
        SELECT last_insert_rowid(), changes(), total_changes()
        UPDATE t SET a = a * 10 WHERE id > 1
        INSERT INTO t VALUES (1, 7, 0) ON CONFLICT DO UPDATE SET a = excluded.a
        REPLACE INTO t VALUES (2, 0, 0)
        PRAGMA recursive_triggers = ON
        REPLACE INTO t VALUES (2, 1, 0)
        DROP TRIGGER before_delete
        DELETE FROM t""")


def test_when_and_update_of(pair):
    pair.run(TABLES)
    pair.run(f"""
        CREATE TRIGGER of_a AFTER UPDATE OF a ON t BEGIN {note("of", "old.a", "new.a")} END
        CREATE TRIGGER twin AFTER UPDATE ON t FOR EACH ROW
            WHEN new.b IS NOT old.b AND EXISTS (SELECT 1 FROM t WHERE a = new.b) BEGIN {note("twin", "new.id")} END
        INSERT INTO t VALUES (1, 1, 1), (2, 2, 2), (3, 3, 3)
        UPDATE t SET b = b + 1
        UPDATE t SET a = a WHERE id = 2
        ALTER TABLE t RENAME a TO c
        ALTER TABLE log RENAME TO journal
        UPDATE t SET c = 9, b = 9 WHERE id = 3""")


def test_instead_of(pair):
    pair.run(TABLES)
    pair.run(f"""
        CREATE VIEW v AS SELECT id, a + b AS sum FROM t
        ! INSERT INTO v VALUES (1, 1)
        CREATE TRIGGER lose INSTEAD OF DELETE ON v BEGIN {note("lost", "old.sum")} DELETE FROM t WHERE id = old.id; END
        ! INSERT INTO v SELECT id, a FROM t
        ! UPDATE v SET sum = 0
        CREATE TRIGGER make INSTEAD OF INSERT ON v BEGIN INSERT INTO t VALUES (new.id, new.sum - 1, 1); END
        CREATE TRIGGER mend INSTEAD OF UPDATE OF sum ON v BEGIN UPDATE t SET b = new.sum - a WHERE id = old.id; END
        INSERT INTO v VALUES (1, 10), (NULL, 20), (NULL, 30)
        INSERT INTO v SELECT id + 10, sum FROM v RETURNING *
        UPDATE v SET sum = sum * 2 WHERE sum > 10
        ! UPDATE v SET id = 0
        DELETE FROM v WHERE sum = 40
        DROP VIEW v
        SELECT name FROM sqlite_master WHERE type = 'trigger'""")


@pytest.mark.parametrize("time", ["BEFORE", "AFTER"])
@pytest.mark.parametrize("how", ["IGNORE", "ABORT, 'no'", "FAIL, 'not ' || new.a", "ROLLBACK, 'never'"])
def test_each_raise(pair, time, how):
    fails = "! " * (how != "IGNORE")
    pair.run(TABLES)
    pair.run(f"""
        CREATE TRIGGER guard {time} INSERT ON t BEGIN
            {note("first", "new.id")} SELECT RAISE({how}) WHERE new.a < 0; {note("second", "new.id")} END
        {fails}INSERT INTO t VALUES (1, 1, 0), (2, -2, 0), (3, 3, 0)
        BEGIN
        INSERT INTO t VALUES (4, 4, 0)
        {fails}INSERT INTO t VALUES (5, 5, 0), (6, -6, 0), (7, 7, 0)
        {"! " * ("ROLLBACK" in how)}COMMIT""")


def test_effects_are_undone_with_their_statement_savepoint_or_transaction(pair):
    pair.run(f"""
        CREATE TABLE t (id INTEGER PRIMARY KEY, a CHECK (a > 0))
        CREATE TABLE log (what, x, y)
        CREATE TRIGGER noted BEFORE INSERT ON t BEGIN {note("new", "new.a")} END
        ! INSERT INTO t VALUES (1, 1), (2, 0)
        BEGIN
        INSERT INTO t VALUES (3, 3)
        SAVEPOINT s
        INSERT INTO t VALUES (4, 4)
        DROP TRIGGER noted
        INSERT INTO t VALUES (5, 5)
        SELECT * FROM log
        ROLLBACK TO s
        INSERT INTO t VALUES (6, 6)""")
    with pair.sim.connect("n1", autocommit=True) as other:
        assert other.execute("SELECT * FROM log").fetchall() == []
    pair.run("ROLLBACK")


def test_recursion_and_triggers_that_a_cascade_fires(pair):
    pair.run(TABLES)
    pair.run(f"""
        CREATE TABLE child (id INTEGER PRIMARY KEY, t REFERENCES t ON DELETE CASCADE)
        CREATE TRIGGER gone AFTER DELETE ON child BEGIN {note("gone", "old.id")} END
        CREATE TRIGGER more AFTER INSERT ON t WHEN new.a BEGIN
            INSERT INTO t VALUES (new.id + 1, new.a - 1, 0); INSERT INTO child VALUES (new.id, new.id + 1); END
        INSERT INTO t VALUES (10, 5, 0)
        PRAGMA recursive_triggers = ON
        INSERT INTO t VALUES (20, 5, 0)
        ! INSERT INTO t VALUES (30, -1, 0)
        DELETE FROM t WHERE id % 2""")


@pytest.mark.parametrize("key", ["INTEGER PRIMARY KEY", "TEXT PRIMARY KEY", "INT"])
def test_a_trigger_that_names_its_rowid_moves_no_other_row(pair, key):
    pair.run(f"""
        CREATE TABLE t (k {key}, v, edits DEFAULT 0)
        CREATE TRIGGER made AFTER INSERT ON t BEGIN UPDATE t SET edits = 1 WHERE rowid = new.rowid; END
        CREATE TRIGGER edited AFTER UPDATE OF v ON t
            BEGIN UPDATE t SET edits = edits + 1 WHERE rowid = new.rowid; END""")
    pair.round_trips("INSERT INTO t (k, v) VALUES (?, ?)", [(n, f"{n:1000}") for n in range(300)])
    before = pair.sim.bytes
    costs = map(pair.round_trips, ["INSERT INTO t (k, v) VALUES (900, 0)", "UPDATE t SET v = 1 WHERE k = 7"])
    assert max(costs) <= 5 and pair.sim.bytes - before < 20_000
    pair.compare_tables()


def test_each_form_of_write_has_its_consequences(pair):
    pair.run(f"""
        CREATE TABLE p (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT DEFAULT 'x', code INT AS (id * 10) UNIQUE)
        CREATE TABLE "c d" (p DEFAULT 1 REFERENCES p ON DELETE CASCADE, code REFERENCES p (code) ON UPDATE CASCADE, v)
        CREATE TABLE log (what, x, y)
        CREATE VIEW names AS SELECT id, upper(name) AS name FROM p
        CREATE TRIGGER IF NOT EXISTS main."new one" AFTER INSERT ON "C D" BEGIN
            {note("new", "(SELECT name FROM names WHERE id = NEW.p)", "changes()")} END
        CREATE TRIGGER edited UPDATE ON "c d" BEGIN
            INSERT INTO log SELECT 'each', value, (WITH n AS (SELECT id FROM p) SELECT max(id) FROM n)
                FROM json_each(json_array(old.v, new.v));
            UPDATE p SET name = log.what FROM log WHERE log.x = p.id AND log.what = 'each' AND p.id = new.p; END
        CREATE TRIGGER made AFTER INSERT ON p BEGIN INSERT INTO "c d" VALUES (last_insert_rowid(), new.code, 0); END
        INSERT INTO p DEFAULT VALUES
        INSERT INTO main.p AS q (name) VALUES ('b'), ('c') RETURNING id, (SELECT count(*) FROM names WHERE id = 1)
        INSERT INTO "c d" DEFAULT VALUES
        WITH n (i) AS (VALUES (1), (3)) INSERT INTO "c d" SELECT i, NULL, i FROM n
        ! INSERT INTO "c d" SELECT * FROM log
        UPDATE "c d" AS c SET v = q.id FROM p AS q WHERE q.code = c.code AND q.id > 1
        UPDATE "c d" SET (p, v) = (SELECT max(id), 7 FROM p) WHERE p = 2
        UPDATE p SET rowid = 20 WHERE id = 2
        CREATE UNIQUE INDEX lowered ON p (lower(name)) WHERE id < 10
        INSERT INTO p (id, name) VALUES (5, 'five')
        REPLACE INTO p (id, name) VALUES (6, 'FIVE')
        DELETE FROM p NOT INDEXED WHERE id IN (SELECT x FROM log WHERE x = 1)""")


def test_chance_and_the_clock_are_the_same_in_every_run(pair):
    pair.db.executescript("""
        CREATE TABLE die (side INTEGER PRIMARY KEY, hits); CREATE TABLE throw (side, at);
        WITH RECURSIVE n (i) AS (VALUES (0) UNION SELECT i + 1 FROM n WHERE i < 99) INSERT INTO die SELECT i, 0 FROM n;
        CREATE TRIGGER hit AFTER INSERT ON throw BEGIN
            UPDATE die SET hits = hits + (new.at = datetime('now', 'subsec')) WHERE side = new.side;
        END;
        INSERT INTO throw SELECT abs(random() % 100), datetime('now', 'subsec') FROM die WHERE side < 20""")
    thrown = pair.db.execute("SELECT side, count(*) FROM throw GROUP BY 1 ORDER BY 1").fetchall()
    assert pair.db.execute("SELECT * FROM die WHERE hits ORDER BY 1").fetchall() == thrown and len(thrown) > 5


def test_a_trigger_cannot_look_for_orphans(pair):
    pair.run(TABLES)
    pair.both("CREATE TRIGGER g AFTER INSERT ON t BEGIN SELECT count(*) FROM pragma_foreign_key_check; END")
    with pytest.raises(p2node.NotSupportedError, match="pragma_foreign_key_check is not supported in a trigger"):
        pair.db.execute("INSERT INTO t DEFAULT VALUES")


def test_a_local_table_has_triggers_on_each_node(pair):
    pair.db.executescript("""
        CREATE TABLE reading (v) LOCAL; CREATE TABLE peak (k PRIMARY KEY, v); INSERT INTO peak VALUES (0, 0);
        CREATE TRIGGER rise AFTER INSERT ON reading BEGIN UPDATE peak SET v = v + (SELECT sum(v) FROM reading); END""")
    for number in range(3):
        with pair.sim.connect(f"n{number}", autocommit=True) as db:
            db.execute("INSERT INTO reading VALUES (?)", (10**number,))
    assert pair.db.execute("SELECT v FROM peak").fetchall() == [(111,)]


def test_a_node_that_has_not_heard_of_a_new_trigger_or_child_obeys_it():
    sim, db = cluster(1)
    sim.add("late", join="n0", defines={"HOLDS_REPLICAS": False})
    db.executescript("CREATE TABLE t (id INTEGER PRIMARY KEY); CREATE TABLE log (x); INSERT INTO t VALUES (1), (2)")
    sim.run(5)
    late = sim.connect("late", autocommit=True)
    for key, change, table in [
        (1, "CREATE TABLE c (t REFERENCES t ON DELETE CASCADE); INSERT INTO c VALUES (1)", "c"),
        (2, "INSERT INTO log VALUES (2); CREATE TRIGGER g AFTER DELETE ON t BEGIN DELETE FROM log; END", "log"),
    ]:
        late.execute("SELECT * FROM t").fetchall()
        sim.partition(["late"])
        db.executescript(change)
        assert sim.table("late", "db::catalog")[0][2] != sim.table("n0", "db::catalog")[0][2]
        sim.heal()
        late.execute("DELETE FROM t WHERE id = ?", (key,))
        assert db.execute(f"SELECT * FROM {table}").fetchall() == []


def test_a_node_with_an_old_trigger_loses_no_row_to_it():
    """None of these writes reaches a fragment of the table or view whose trigger has changed."""
    sim, db = cluster(1)
    sim.add("late", join="n0", defines={"HOLDS_REPLICAS": False})
    db.executescript("""
        CREATE TABLE t (x); CREATE TABLE door (x); CREATE TABLE known (x PRIMARY KEY); CREATE VIEW v AS SELECT 1 AS x;
        CREATE TRIGGER passing AFTER INSERT ON door BEGIN INSERT INTO t VALUES (new.x); END""")
    sim.run(5)
    late = sim.connect("late", autocommit=True)
    opened = "; CREATE TRIGGER g INSTEAD OF INSERT ON v BEGIN INSERT INTO t VALUES (new.x); END"
    for key, old, new, target in [
        (1, "BEFORE INSERT ON t BEGIN SELECT RAISE(IGNORE); END", "", "t"),
        (2, "BEFORE INSERT ON t BEGIN SELECT RAISE(IGNORE); END", "", "door"),
        (3, "BEFORE INSERT ON t WHEN new.x NOT IN known BEGIN SELECT RAISE(ABORT, 'no'); END", "", "t"),
        (4, "INSTEAD OF INSERT ON v WHEN new.x > 9 BEGIN INSERT INTO t VALUES (new.x); END", opened, "v"),
    ]:
        db.execute(f"CREATE TRIGGER g {old}")
        late.execute("SELECT * FROM sqlite_master").fetchall()
        sim.partition(["late"])
        db.executescript(f"DROP TRIGGER g{new}")
        sim.heal()
        late.execute(f"INSERT INTO {target} VALUES (?)", (key,))
        assert db.execute("SELECT max(x) FROM t").fetchall() == [(key,)]
