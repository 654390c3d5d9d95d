"""Changes of the schema as parts of transactions, beside other clients."""

import pytest

import p2node
from dbops.cluster.functions import f_drafts
from dbops.ddl import copies
from dbops.model.catalog import read_catalog
from tests.dbops.clusters import cluster
from tests.dbops.faults.transactions import Transaction
from tests.dbops.test_savepoints import go_on, outcome
from tests.support import one_sqlite


@pytest.fixture
def trio():
    sim, db = cluster(3)
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 1), (2, 2)")
    return sim, db, sim.connect("n1", autocommit=True)


def catalog_of(sim):
    return read_catalog(sim.table("n1", "db::catalog")[0][2])


def names(db):
    return sorted(name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE sql NOT NULL"))


def test_many_new_tables_are_one_change_of_the_catalog_and_each_costs_the_same(trio, monkeypatch):
    sim, db, other = trio
    declared, declare = [], copies.declare
    monkeypatch.setattr(copies, "declare", lambda connection, sql: declared.append(sql) or declare(connection, sql))
    before, requests = catalog_of(sim), sim.watch("db::request")
    db.execute("BEGIN")
    for n in range(20):
        go_on(db, f"CREATE TABLE n{n} (k, v) REPLICATED; CREATE INDEX i{n} ON n{n} (v); INSERT INTO n{n} VALUES (1, 1)")
        go_on(db, f"ALTER TABLE n{n} RENAME v TO w; DELETE FROM n{n} WHERE w = 1")
    assert len(declared) == 20 * 3 and len([each for each in requests if "locking" in str(each.fields)]) == 0
    assert names(other) == ["t"]
    db.execute("COMMIT")
    assert len(names(other)) == 41 and catalog_of(sim).schema.version == before.schema.version + 1


@pytest.mark.parametrize("ending", ["ROLLBACK", "crash"])
def test_draft_fragments_go_with_their_transaction(trio, ending):
    sim, _, other = trio
    db, before = sim.connect("n2", autocommit=True), catalog_of(sim).fragments.keys()
    db.executescript("BEGIN; CREATE TABLE u AS SELECT * FROM t; DROP TABLE t")
    sim.run(12)
    assert catalog_of(sim).fragments.keys() > before and db.execute("SELECT count(*) FROM u").fetchall() == [(2,)]
    sim.crash("n2") if ending == "crash" else db.execute(ending)
    sim.run(12)
    assert catalog_of(sim).fragments.keys() == before and names(other) == ["t"]


def test_a_draft_keeps_its_leader_until_the_commit(trio):
    sim, db, _ = trio
    first, handovers = catalog_of(sim).next_fragment, sim.watch("db::timeoutNow")
    sim.pause("n2")  # So that others win the drafts that it should lead.
    db.executescript(
        "BEGIN; CREATE TABLE u (k PRIMARY KEY) WITH (fragments = 6); SELECT * FROM u, t WHERE u.k = 1 AND t.k = 1"
    )
    sim.resume("n2")
    sim.run(10)
    assert not [each for each in handovers if each.fields[1] >= first]
    db.execute("COMMIT")
    assert sim.run(10, until=lambda: any(each.fields[1] >= first for each in handovers))


def test_migrations_of_unrelated_tables_all_commit(trio):
    sim, db, _ = trio
    scripts = [
        ["BEGIN", f"CREATE TABLE m{n} (k, v DEFAULT {n})", f"INSERT INTO m{n} (k) SELECT k FROM t", 0.5, "COMMIT"]
        for n in range(3)
    ]
    migrations = [Transaction(sim, f"n{n}", script) for n, script in enumerate(scripts)]
    assert sim.run(20, until=lambda: all(each.done for each in migrations))
    assert [each.error for each in migrations] == [None] * 3
    for n in range(3):
        assert db.execute(f"SELECT * FROM m{n} ORDER BY k").fetchall() == [(1, n), (2, n)]


def test_of_two_that_read_the_same_version_one_migrates(trio):
    _, db, other = trio
    for each in db, other:
        each.executescript("BEGIN; PRAGMA user_version; PRAGMA user_version = 1")
    db.execute("COMMIT")
    with pytest.raises(p2node.Conflict):
        other.execute("COMMIT")


@pytest.mark.parametrize(
    ("change", "write"),
    [
        ("CREATE UNIQUE INDEX i ON t (v)", "INSERT INTO t VALUES (3, 1)"),
        ("CREATE UNIQUE INDEX i ON t (abs(v))", "UPDATE t SET v = -1 WHERE k = 2"),
        ("ALTER TABLE t ADD w CHECK (v < 5)", "UPDATE t SET v = 5 WHERE k = 2"),
        ("DELETE FROM t; ALTER TABLE t ADD w NOT NULL", "INSERT INTO t (k) VALUES (3)"),
    ],
)
def test_what_was_checked_still_holds_at_the_commit(trio, change, write):
    sim, db, _ = trio
    db.executescript(f"BEGIN; {change}")
    rival = sim.submit("n2", write)
    sim.run(1)
    db.execute("COMMIT")
    assert sim.run(5, until=lambda: rival.done)
    assert isinstance(rival.error, p2node.IntegrityError)


@pytest.mark.parametrize("gateway", ["n0", "n1", "n2"])
def test_a_write_that_read_the_old_schema_does_not_slip_in_behind_a_migration(trio, gateway):
    """It gets its lock just when the migration, which only reads that table, lets go."""
    sim, db, _ = trio
    db.executescript("BEGIN; CREATE TABLE u AS SELECT * FROM t; PRAGMA user_version = 1")
    alone = sim.submit(gateway, "INSERT INTO t SELECT 3, user_version FROM pragma_user_version")
    stepwise = Transaction(sim, gateway, ["BEGIN", "PRAGMA user_version", "INSERT INTO t VALUES (4, 0)", "COMMIT"])
    sim.run(0.5)
    db.execute("COMMIT")
    assert sim.run(5, until=lambda: alone.done and stepwise.done)
    assert isinstance(stepwise.error, p2node.Conflict)
    assert db.execute("SELECT * FROM t WHERE k > 2").fetchall() == [(3, 1)]


@pytest.mark.parametrize("gateway", ["n0", "n1", "n2"])
def test_a_child_cannot_rest_on_a_parent_table_that_is_being_dropped(trio, gateway):
    sim, db, _ = trio
    db.executescript("CREATE TABLE child (k INTEGER PRIMARY KEY, up REFERENCES t); BEGIN; DROP TABLE t")
    rival = sim.submit(gateway, "INSERT INTO child VALUES (1, 1)")
    sim.run(0.5)
    db.execute("COMMIT")
    assert sim.run(5, until=lambda: rival.done)
    assert "no such table" in str(rival.error) and not db.execute("SELECT * FROM child").fetchall()


def test_a_reader_that_makes_way_does_not_see_two_schemas(trio):
    _, db, other = trio
    db.executescript("BEGIN; PRAGMA user_version; SELECT * FROM t")
    other.executescript("PRAGMA user_version = 1; UPDATE t SET v = 0")
    with pytest.raises(p2node.Conflict):
        db.execute("PRAGMA user_version")


def test_a_change_does_not_wait_for_an_open_writer_which_then_obeys_it(trio):
    sim, db, other = trio
    db.executescript("BEGIN; INSERT INTO t (k, v) VALUES (3, 3)")
    began = sim.now
    other.execute("ALTER TABLE t ADD w DEFAULT 7")
    assert sim.now - began < 1
    db.execute("COMMIT")
    assert other.execute("SELECT sum(w) FROM t").fetchall() == [(21,)]


def test_a_column_that_was_rolled_back_leaves_no_default_behind(trio):
    _, db, _ = trio
    db.executescript("BEGIN; ALTER TABLE t ADD w DEFAULT 5; UPDATE t SET v = 0 WHERE k = 1; SELECT * FROM t; ROLLBACK")
    db.execute("ALTER TABLE t ADD w TEXT DEFAULT 6")
    assert db.execute("SELECT * FROM t ORDER BY k").fetchall() == [(1, 1, "6"), (2, 2, "6")]


def test_a_table_is_rebuilt_twice_in_one_transaction(trio):
    _, db, other = trio
    rebuild = "CREATE TABLE n (k, v); INSERT INTO n SELECT k, v + 1 FROM t; DROP TABLE t; ALTER TABLE n RENAME TO t"
    db.executescript(f"BEGIN; {rebuild}; {rebuild}; PRAGMA foreign_key_check; COMMIT")
    assert other.execute("SELECT * FROM t ORDER BY k").fetchall() == [(1, 3), (2, 4)]


def test_a_program_changes_the_schema_and_grants_whole_or_not_at_all(trio):
    _, db, other = trio
    program = ["CREATE TABLE u (k UNIQUE)", "GRANT SELECT ON u TO ann", "INSERT INTO u SELECT k FROM t", "DROP TABLE t"]
    with pytest.raises(p2node.IntegrityError):
        db.execute_program([*program, "INSERT INTO u VALUES (1)"])
    assert names(other) == ["t"] and not other.execute("SELECT * FROM p2_grants").fetchall()
    assert db.execute_program([*program, "SELECT count(*) FROM u"])[-1].fetchall() == [(2,)]
    assert names(other) == ["u"] and other.execute("SELECT * FROM p2_grants").fetchall() == [("u", "ann", "SELECT")]


def test_new_local_and_colocated_tables_take_rows_at_once(trio):
    _, db, other = trio
    db.executescript("""BEGIN; CREATE TABLE own (k) LOCAL; CREATE TABLE near (k INT PRIMARY KEY) WITH (colocate = t);
        INSERT INTO own VALUES (1); CREATE UNIQUE INDEX i ON own (k); INSERT INTO near SELECT k FROM t; COMMIT""")
    assert other.execute("SELECT _node, count(*) FROM own, near JOIN t USING (k)").fetchall() == [("n0", 2)]
    with pytest.raises(p2node.NotSupportedError, match="LOCAL table own cannot be locked"):
        db.executescript("BEGIN; CREATE UNIQUE INDEX j ON own (-k)")


@pytest.mark.parametrize(
    "column",
    [
        *("DEFAULT CURRENT_TIME", "REFERENCES t DEFAULT 1", "REFERENCES t", "INT DEFAULT 'x'", "PRIMARY KEY"),
        *("INT CHECK (w > 0) DEFAULT 0", "TEXT AS (k) STORED", "TEXT AS (k || 'x')", "INT NOT NULL DEFAULT NULL"),
    ],
)
def test_add_column_takes_what_sqlite_takes(column, lone):
    for rows in "SELECT 1 WHERE 0", "SELECT 1":
        outcomes = []
        for db in lone:
            db.execute("BEGIN")
            db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY) STRICT")
            db.execute(f"INSERT INTO t {rows}")
            add = f"ALTER TABLE t ADD w {'' if column.startswith(('INT', 'TEXT')) else 'ANY'} {column}"
            outcomes.append([outcome(db, add), outcome(db, "SELECT * FROM t")])
            db.execute("ROLLBACK")
        assert outcomes[0] == outcomes[1]


@pytest.fixture(scope="module")
def lone():
    oracle = one_sqlite()
    oracle.isolation_level = None
    oracle.execute("PRAGMA foreign_keys = ON")
    return cluster(1)[1], oracle


def test_a_draft_index_goes_with_its_maker_whatever_the_clocks_say(trio):
    sim, _, other = trio
    sim.set_clock("n2", 3600)
    sim.submit("n2", "CREATE INDEX i ON t (v)")
    assert sim.run(2, until=lambda: f_drafts(sim.table("n1", "db::catalog")[0][2]))
    sim.crash("n2")
    sim.run(30)
    other.execute("CREATE INDEX i ON t (v)")
    assert names(other) == ["i", "t"]
