"""Foreign keys on three nodes, beside one SQLite."""

import sqlite3

import pytest

import p2node
from tests.dbops.clusters import request
from tests.dbops.faults.transactions import Transaction

FAMILY = """
    CREATE TABLE parent (id INTEGER PRIMARY KEY, name)
    CREATE TABLE child (id INTEGER PRIMARY KEY, parent INTEGER DEFAULT 3 REFERENCES parent {})
    INSERT INTO parent VALUES (1, 'a'), (2, 'b'), (3, 'c'), (4, 'd')
    INSERT INTO child VALUES (1, 1), (2, 1), (3, 2), (4, NULL)
"""
DEFERRED = "DEFERRABLE INITIALLY DEFERRED"


@pytest.mark.parametrize("action", ["NO ACTION", "RESTRICT", "CASCADE", "SET NULL", "SET DEFAULT"])
def test_each_action(pair, action):
    refusal = "! " * (action in ("NO ACTION", "RESTRICT"))
    pair.run(FAMILY.format(f"ON DELETE {action} ON UPDATE {action}"))
    pair.run(f"""
        ! INSERT INTO child VALUES (5, 1), (6, 9)
        ! INSERT OR IGNORE INTO child VALUES (5, 9)
        ! UPDATE child SET parent = 9 WHERE id = 1
        UPDATE parent SET id = id, name = 'same key'
        DELETE FROM parent WHERE id = 4
        {refusal}UPDATE parent SET id = 10 WHERE id = 1
        SELECT changes(), total_changes() WHERE {not refusal}
        SELECT * FROM child
        {refusal}DELETE FROM parent WHERE id = 2
        {"! " * (action == "RESTRICT")}REPLACE INTO parent VALUES (1, 'new'), (10, 'new')
        SELECT * FROM child
        {"! " * (bool(refusal) or action == "SET DEFAULT")}DROP TABLE parent""")


def test_dropping_a_parent_deletes_its_rows_without_its_triggers(pair):
    pair.run(FAMILY.format("ON DELETE CASCADE"))
    pair.run(f"""
        CREATE TABLE toy (child REFERENCES child ON DELETE SET NULL, maker REFERENCES maker {DEFERRED})
        CREATE TABLE maker (id INTEGER PRIMARY KEY, parent REFERENCES parent ON DELETE SET NULL)
        CREATE TABLE log (id)
        CREATE TRIGGER silent BEFORE DELETE ON parent BEGIN SELECT RAISE(ABORT, 'no'); END
        CREATE TRIGGER heard AFTER DELETE ON child BEGIN INSERT INTO log VALUES (old.id); END
        INSERT INTO maker VALUES (1, 1), (2, 2)
        INSERT INTO toy VALUES (1, 1), (4, NULL)
        ! DROP TABLE maker
        BEGIN
        DROP TABLE maker
        ! COMMIT
        ROLLBACK
        DROP TABLE parent
        SELECT * FROM child, toy
        DROP TABLE child""")


def test_a_deferred_key_is_checked_at_the_commit_which_can_be_tried_again(pair):
    pair.run(FAMILY.format(DEFERRED))
    pair.run("""
        ! INSERT INTO child VALUES (5, 9)
        BEGIN
        INSERT INTO child VALUES (5, 9), (6, 9), (7, 8)
        DELETE FROM parent WHERE id = 1
        ! COMMIT
        INSERT INTO parent VALUES (9, 'late'), (1, 'back')
        ! COMMIT
        SAVEPOINT s
        DELETE FROM child WHERE id = 7
        ROLLBACK TO s
        ! COMMIT
        UPDATE child SET parent = 2 WHERE id = 7
        COMMIT
        SAVEPOINT outermost
        INSERT INTO child VALUES (8, 404)
        ! RELEASE outermost
        ROLLBACK TO outermost
        RELEASE outermost
        BEGIN
        INSERT INTO child VALUES (8, 404)
        ALTER TABLE child RENAME TO kid
        ! COMMIT
        DROP TABLE kid
        COMMIT""")


def test_a_statement_that_mends_one_key_is_still_blamed_for_another(pair):
    pair.run(f"""
        CREATE TABLE p (id INTEGER PRIMARY KEY)
        CREATE TABLE c (id INTEGER PRIMARY KEY, a REFERENCES p {DEFERRED}, b REFERENCES p {DEFERRED})
        BEGIN
        INSERT INTO c VALUES (1, NULL, NULL), (2, NULL, 404)
        UPDATE c SET a = iif(id = 1, 404, NULL), b = NULL
        ! COMMIT""")


def test_the_pragmas_belong_to_one_connection(pair):
    pair.run(FAMILY.format("ON DELETE RESTRICT"))
    pair.run("""
        BEGIN
        PRAGMA defer_foreign_keys = ON
        DELETE FROM parent WHERE id = 1
        ! COMMIT
        INSERT INTO parent VALUES (1, 'back')
        COMMIT
        PRAGMA defer_foreign_keys
        BEGIN
        PRAGMA foreign_keys = OFF
        ! DELETE FROM parent WHERE id = 1
        COMMIT
        PRAGMA foreign_keys = OFF
        DELETE FROM parent WHERE id = 1""")
    with pair.sim.connect("n0", autocommit=True) as other, pytest.raises(p2node.IntegrityError):
        other.execute("DELETE FROM parent WHERE id = 2")
    pair.run("""
        PRAGMA foreign_keys = ON
        PRAGMA foreign_key_check
        PRAGMA foreign_key_check(parent)
        ! PRAGMA foreign_key_check(nothing)
        UPDATE child SET id = 20 WHERE id = 2
        ! UPDATE child SET parent = parent WHERE id = 1
        DELETE FROM child WHERE id = 1
        PRAGMA foreign_key_check(child)
        INSERT INTO parent VALUES (1, 'adopts')
        PRAGMA foreign_key_check""")


def test_several_columns_in_any_order_to_a_key_or_a_unique_index(pair):
    pair.run("""
        CREATE TABLE p (a INT, b TEXT, c, d, PRIMARY KEY (a, b), UNIQUE (c, d)) /*PARTITION BY RANGE (a)*/
        CREATE TABLE c (k PRIMARY KEY, x, y, z, w,
            FOREIGN KEY (y, x) REFERENCES p (b, a) ON UPDATE CASCADE ON DELETE CASCADE,
            FOREIGN KEY (z, w) REFERENCES p (c, d) ON DELETE SET NULL)
        INSERT INTO p VALUES (1, 'x', 1, 1), (1, 'y', 1, 2), (2, 'x', 2, NULL)
        INSERT INTO c VALUES (1, 1, 'x', 1, 2), (2, 1, 'y', 1, 1), (3, 9, NULL, NULL, 9), (4, 2, 'x', 2, NULL)
        ! INSERT INTO c VALUES (5, 2, 'y', NULL, NULL)
        ! INSERT INTO c VALUES (5, 1, 'x', 2, 1)
        ! UPDATE p SET d = 7 WHERE d = 2
        UPDATE p SET a = 5 WHERE b = 'x' AND a = 2
        DELETE FROM p WHERE b = 'y'""")


def test_a_table_that_refers_to_itself(pair):
    pair.run("""
        CREATE TABLE node (id INTEGER PRIMARY KEY, up INTEGER REFERENCES node ON DELETE CASCADE ON UPDATE CASCADE)
        INSERT INTO node VALUES (1, 1), (2, 3), (3, 1)
        INSERT INTO node (up) VALUES (2), (4)
        ! INSERT INTO node VALUES (6, 7)
        INSERT INTO node SELECT id + 10, up + 10 FROM node
        UPDATE node SET id = id + 100 WHERE id IN (1, 3)
        DELETE FROM node WHERE id = 2
        WITH RECURSIVE n (i) AS (VALUES (200) UNION SELECT i + 1 FROM n WHERE i < 280)
            INSERT INTO node SELECT i, nullif(i - 1, 199) FROM n
        DELETE FROM node WHERE id = 202""")


@pytest.mark.parametrize("action", ["RESTRICT", "CASCADE"])
def test_dropping_a_table_takes_the_actions_of_its_key_to_itself(pair, action):
    pair.run(f"""
        CREATE TABLE node (id INTEGER PRIMARY KEY, up REFERENCES node ON DELETE {action})
        CREATE TABLE log (id)
        CREATE TRIGGER gone AFTER DELETE ON node BEGIN INSERT INTO log VALUES (old.id); END
        INSERT INTO node VALUES (1, NULL), (2, 1)
        {"! " * (action == "RESTRICT")}DROP TABLE node""")


def test_tables_that_refer_to_each_other(pair):
    pair.run(f"""
        CREATE TABLE team (id INTEGER PRIMARY KEY, boss NOT NULL REFERENCES person ON DELETE CASCADE {DEFERRED})
        ! INSERT INTO team VALUES (1, 1)
        CREATE TABLE person (id INTEGER PRIMARY KEY, team NOT NULL REFERENCES team ON DELETE CASCADE) /*REPLICATED*/
        BEGIN
        INSERT INTO team VALUES (1, 1), (2, 2), (3, 4)
        INSERT INTO person VALUES (1, 1), (2, 1), (3, 2), (4, 3)
        COMMIT
        DELETE FROM person WHERE id = 1""")


@pytest.mark.parametrize(
    ("parent", "child", "keys"),
    [
        ("INTEGER", "TEXT", "(1), (2)"),
        ("TEXT", "INTEGER", "('1'), ('02')"),
        ("TEXT", "", "('1'), ('2.0')"),
        ("REAL", "", "(1), (2.5)"),
        ("", "TEXT", "(1), ('2')"),
        ("TEXT COLLATE NOCASE", "TEXT", "('A'), ('1')"),
        ("TEXT", "TEXT COLLATE NOCASE", "('A'), ('a')"),
        ("TEXT COLLATE RTRIM", "TEXT", "('a'), ('1 ')"),
    ],
)
def test_a_child_is_compared_by_its_parents_affinity_and_collation(pair, parent, child, keys):
    pair.run(f"""
        CREATE TABLE p (k {parent} PRIMARY KEY)
        CREATE TABLE c (id INTEGER PRIMARY KEY, k {child} REFERENCES p ON DELETE CASCADE)
        CREATE INDEX by_k ON c (k)
        INSERT INTO p VALUES {keys}""")
    values = ["1", "'1'", "1.0", "'01'", "2", "2.0", "'2.5'", "'a'", "'A'", "'a  '", "x'31'"]
    refusals = [pair.both(f"INSERT INTO c VALUES ({at}, {value})") for at, value in enumerate(values)]
    assert any(refusals) and not all(refusals)
    pair.both("PRAGMA foreign_key_check")
    for key in keys.split(", "):
        pair.both(f"DELETE FROM p WHERE k = {key}")
        pair.compare_tables()


def test_a_parent_that_is_no_key_is_a_mismatch(pair):
    pair.run("""
        CREATE TABLE p (id INTEGER PRIMARY KEY, name)
        CREATE TABLE c (name REFERENCES p (name))
        INSERT INTO p VALUES (1, 'a')
        ! INSERT INTO c VALUES ('a')
        ! DELETE FROM p
        ! PRAGMA foreign_key_check
        CREATE UNIQUE INDEX names ON p (name)
        INSERT INTO c VALUES ('a')
        ! DELETE FROM p""")


def test_keys_follow_changes_of_the_schema(pair):
    pair.run(FAMILY.format("ON DELETE CASCADE"))
    pair.run("""
        ALTER TABLE parent RENAME TO elder
        ALTER TABLE elder RENAME id TO number
        ALTER TABLE child ADD COLUMN aunt REFERENCES elder ON DELETE SET NULL
        ! UPDATE child SET aunt = 9
        UPDATE child SET aunt = 2
        PRAGMA foreign_keys = OFF
        BEGIN
        CREATE TABLE rebuilt (number INTEGER PRIMARY KEY)
        INSERT INTO rebuilt SELECT number FROM elder
        DROP TABLE elder
        ALTER TABLE rebuilt RENAME TO elder
        PRAGMA foreign_key_check
        COMMIT
        PRAGMA foreign_keys = ON
        DELETE FROM elder WHERE number = 2""")


def test_a_dump_loads_though_children_come_first_and_its_orphans_need_the_keys_off(pair):
    source = sqlite3.connect(":memory:")
    source.executescript("""
        CREATE TABLE a (id INTEGER PRIMARY KEY, next REFERENCES a, z REFERENCES z (code));
        CREATE TABLE z (code, a REFERENCES a); CREATE UNIQUE INDEX codes ON z (code);
        INSERT INTO a VALUES (1, 2, 'x'), (2, NULL, 'x'), (3, NULL, 'lost'); INSERT INTO z VALUES ('x', 1);
        CREATE TRIGGER never AFTER INSERT ON a BEGIN DELETE FROM z; END""")

    def dump():
        return "\n".join(line for line in source.iterdump() if not line.startswith("PRAGMA"))

    with pytest.raises(p2node.IntegrityError, match="FOREIGN KEY"):
        pair.db.executescript(dump())
    pair.db.rollback()
    pair.db.executescript(f"PRAGMA foreign_keys = OFF; {dump()}")
    assert pair.db.execute("PRAGMA foreign_key_check").fetchall() == [("a", 3, "z", 0)]
    source.execute("DELETE FROM a WHERE id = 3")
    pair.db.executescript(f"DROP TABLE a; DROP TABLE z; PRAGMA foreign_keys = ON; {dump()}")
    query = "SELECT * FROM a, z ORDER BY id"
    assert pair.db.execute(query).fetchall() == source.execute(query).fetchall()


def test_a_key_from_or_to_a_local_table_is_refused_by_name(pair):
    db = pair.db
    db.executescript("""CREATE TABLE own (k PRIMARY KEY) LOCAL; CREATE TABLE shared (k PRIMARY KEY REFERENCES later)""")
    for sql, name in {
        "CREATE TABLE c (k REFERENCES own)": "own",
        "CREATE TABLE c (k REFERENCES shared) LOCAL": "c",
        "CREATE TABLE later (k PRIMARY KEY) LOCAL": "later",
        "ALTER TABLE own ADD COLUMN up REFERENCES shared": "own",
        "ALTER TABLE own RENAME TO later": "later",
    }.items():
        with pytest.raises(p2node.NotSupportedError, match=f"cannot be enforced, since {name} is a LOCAL table"):
            db.execute(sql)
    db.executescript("PRAGMA foreign_keys = OFF; CREATE TABLE c (id INTEGER PRIMARY KEY, k REFERENCES shared) LOCAL")
    with pair.sim.connect("n1", autocommit=True) as other:
        other.execute("INSERT INTO c VALUES (7, 'nobody')")
    assert db.execute("PRAGMA foreign_key_check(c)").fetchall() == [("c", 7, "shared", 0)]


def test_a_stored_key_on_a_local_table_hinders_no_other_key_or_trigger(pair):
    pair.run(f"""
        PRAGMA foreign_keys = OFF
        CREATE TABLE own (k PRIMARY KEY) /*LOCAL*/
        CREATE TABLE p (id INTEGER PRIMARY KEY)
        CREATE TABLE c (id INTEGER PRIMARY KEY, a REFERENCES p,
            b CONSTRAINT "b)" REFERENCES "own" (k) ON DELETE SET NULL MATCH simple NOT NULL, d {DEFERRED},
            CONSTRAINT last FOREIGN KEY (d) REFERENCES own ON UPDATE NO ACTION NOT DEFERRABLE)
        CREATE TABLE mine (a REFERENCES p) /*LOCAL*/
        CREATE TRIGGER copy AFTER INSERT ON mine BEGIN INSERT INTO c (a, b) VALUES (new.a, 1); END
        PRAGMA foreign_keys = ON
        INSERT INTO p VALUES (1)
        INSERT INTO own VALUES (1)
        INSERT INTO c VALUES (NULL, 1, 1, 1)
        INSERT INTO mine VALUES (1)
        BEGIN
        ! INSERT INTO c VALUES (NULL, 2, 1, 1)
        ! INSERT INTO c VALUES (NULL, 1, NULL, 1)
        COMMIT""")


def test_tuples_and_programs_are_checked_too(pair):
    pair.run(FAMILY.format(DEFERRED))
    assert "FOREIGN KEY" in request(pair.db, "insertData", "child", [[5, 9]])["failed"]
    late = ["INSERT INTO child VALUES (5, 9)", "INSERT INTO parent VALUES (9, 'late')"]
    for program, error in (late[:1], p2node.IntegrityError), (late, type(None)):
        pending = pair.sim.submit("n1", program)
        pair.sim.run(until=lambda pending=pending: pending.done)
        assert isinstance(pending.error, error)
    assert pair.db.execute("SELECT parent FROM child WHERE id = 5").fetchall() == [(9,)]


@pytest.mark.parametrize("clause", ["", "ON DELETE CASCADE", DEFERRED])
def test_no_race_between_nodes_leaves_an_orphan(pair, clause):
    sim, db, winners = pair.sim, pair.db, set()
    pair.run(FAMILY.format(clause))
    db.executemany("INSERT INTO parent VALUES (?, '')", [(key,) for key in range(10, 22)])
    for key in range(10, 22):
        steps = [[f"INSERT INTO child VALUES ({key}, {key})"], [f"DELETE FROM parent WHERE id = {key}"]]
        delay = (key - 16) * 0.0015
        steps[delay > 0].insert(0, abs(delay))
        insert, delete = (Transaction(sim, f"n{at + 1}", [*each, 0.002, "COMMIT"]) for at, each in enumerate(steps))
        sim.run(until=lambda both=(insert, delete): all(each.done for each in both))
        winners.add(db.execute("SELECT count(*) FROM parent WHERE id = ?", (key,)).fetchone()[0])
    assert winners == ({0} if "CASCADE" in clause else {0, 1})
    assert db.execute("SELECT * FROM child WHERE parent NOT IN (SELECT id FROM parent)").fetchall() == []


@pytest.mark.parametrize("is_indexed", [False, True])
def test_round_trips_do_not_grow_with_the_rows(pair, is_indexed):
    pair.run(f"""
        CREATE TABLE a (id INTEGER PRIMARY KEY)
        CREATE TABLE b (id INTEGER PRIMARY KEY, a INTEGER REFERENCES a ON DELETE CASCADE ON UPDATE CASCADE)
        CREATE TABLE c (id INTEGER PRIMARY KEY, b INTEGER REFERENCES b ON DELETE CASCADE)
        {"CREATE INDEX by_a ON b (a)" if is_indexed else "SELECT 1"}
        {"CREATE INDEX by_b ON c (b)" if is_indexed else "SELECT 1"}
        INSERT INTO a VALUES (0), (1), (2)""")
    costs = [
        pair.round_trips("INSERT INTO b VALUES (?, ?)", [(n, n % 3) for n in range(900)]),
        pair.round_trips("INSERT INTO c SELECT id, id FROM b"),
        pair.round_trips("INSERT INTO c (b) VALUES (?)", [(n,) for n in range(900)]),
        pair.round_trips("UPDATE a SET id = 5 WHERE id = 0"),
        pair.round_trips("DELETE FROM a WHERE id > 1"),
    ]
    assert max(costs) <= 12
    pair.compare_tables()


@pytest.mark.parametrize("key", ["id INTEGER PRIMARY KEY", "id, PRIMARY KEY (p, id)"])
def test_an_untyped_child_of_a_text_key_is_found_without_a_scan(pair, key):
    pair.run(f"""
        CREATE TABLE p (id TEXT PRIMARY KEY)
        CREATE TABLE c (p REFERENCES p ON DELETE CASCADE ON UPDATE CASCADE, {key})
        CREATE INDEX by_parent ON c (p)
        INSERT INTO p VALUES ('0'), ('1'), ('1.0'), ('2.5'), ('01'), ('a'), ('b'), ('far')
        INSERT INTO c VALUES (0, 0), (1, 1), ('1', 2), (1.0, 3), (2.5, 4), ('01', 5), ('a', 6), ('b', 7)
    """)
    with pair.sim.connect("n1", autocommit=True, timeout=2) as other:
        pair.run("""
            BEGIN
            DELETE FROM p WHERE id IN ('01', 'a')
            UPDATE p SET id = '3' WHERE id = '2.5'
        """)
        pair.both("ROLLBACK")
        pair.both("BEGIN")
        pair.both("DELETE FROM p WHERE id = '1'")
        other.execute("INSERT INTO c VALUES ('far', 8)")  # A scan would have locked it out.
        pair.both("COMMIT")
    pair.oracle.execute("INSERT INTO c VALUES ('far', 8)")
    pair.compare_tables()
