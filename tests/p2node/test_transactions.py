"""Transactions as a client sees them, on a simulated cluster."""

import sqlite3

import pytest

import p2node
from tests.dbops.clusters import cluster

ADD = "UPDATE account SET balance = balance + ? WHERE id = ?"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i, zeroblob(1000) FROM n"
SETUP = "CREATE TABLE account (id INTEGER PRIMARY KEY, balance CHECK (balance >= 0));"
SETUP += "INSERT INTO account VALUES (1, 10), (2, 10)"


@pytest.fixture
def sim():
    sim, db = cluster(3)
    db.executescript(SETUP)
    return sim


@pytest.fixture
def db(sim):
    return sim.connect("n0")


def balances(db):
    return [balance for (balance,) in db.execute("SELECT balance FROM account ORDER BY id")]


@pytest.mark.parametrize("autocommit", [False, True])
def test_the_habits_are_sqlite3s(db, autocommit):
    def story(connection):
        for step in [
            *("SELECT 1", "CREATE TABLE other (k)", "COMMIT", "END", "ROLLBACK", "commit()", "rollback()"),
            *("UPDATE account SET balance = 1", "rollback()", "INSERT INTO account VALUES (1, 1)", "commit()"),
            *("BEGIN", "BEGIN", "DELETE FROM account WHERE id = 1", "UPDATE account SET balance = -1", "END"),
            *("BEGIN NONSENSE", "BEGIN IMMEDIATE TRANSACTION", "REPLACE INTO account VALUES (2, 5)", "ROLLBACK;"),
            *("INSERT INTO account VALUES (3, 3)", "UPDATE account SET balance = 4; SELECT 1;", "rollback()"),
            *("BEGIN; DELETE FROM account;", "rollback()"),
        ]:
            try:
                if step.endswith("()"):
                    getattr(connection, step[:-2])()
                else:
                    (connection.executescript if "; " in step else connection.execute)(step)
            except (sqlite3.Error, p2node.Error) as error:
                yield type(error).__name__, "NONSENSE" in step or str(error)
            yield step, connection.in_transaction, balances(connection)

    oracle = sqlite3.connect(":memory:", isolation_level=None if autocommit else "")
    oracle.executescript(SETUP)
    db.autocommit = autocommit
    assert list(story(db)) == list(story(oracle))


def test_with_commits_and_an_exception_or_close_rolls_back(sim, db):
    with sim.connect("n1") as other:
        other.execute(ADD, (1, 1))
    with pytest.raises(KeyError), sim.connect("n1") as other:
        other.execute(ADD, (2, 1))
        raise KeyError
    other = sim.connect("n1")
    other.execute(ADD, (4, 1))
    other.close()
    started = sim.now
    assert balances(db) == [11, 10] and sim.now - started < 1


def test_what_cannot_be_done_inside_is_refused_and_changes_nothing(db):
    db.execute(ADD, (1, 1))
    for use in (
        lambda: db.transact(balances),
        lambda: db.execute_program(["SELECT 1"]),
        lambda: setattr(db, "autocommit", True),
    ):
        with pytest.raises(p2node.ProgrammingError, match="within a transaction"):
            use()
    db.commit()
    assert balances(db) == [11, 10]


def test_a_long_result_arrives_whole_and_closing_its_cursor_ends_nothing(db):
    db.execute(ADD, (1, 1))
    assert len(db.execute(f"{ENDLESS} LIMIT 5000").fetchall()) == 5000
    db.execute(f"{ENDLESS} LIMIT 5000").close()
    db.commit()
    assert balances(db) == [11, 10]


def test_the_older_transaction_wins_and_the_younger_hears_once(sim, db):
    younger = sim.connect("n1")
    db.execute(ADD, (1, 1))
    younger.execute(ADD, (5, 2))
    db.execute(ADD, (1, 2))
    db.commit()
    with pytest.raises(p2node.Conflict, match="rolled back"):
        younger.commit()
    assert not younger.in_transaction and balances(younger) == [11, 11]


def test_transact_runs_again_after_a_conflict_and_rolls_back_on_anything_else(sim, db):
    def function(db):
        calls.append(db.execute(ADD + " RETURNING balance", (5, 2)).fetchone())
        if older.in_transaction:
            older.execute(ADD, (1, 2))
            older.commit()
        return calls[-1]

    older, calls = sim.connect("n1"), []
    older.execute(ADD, (1, 1))
    assert db.transact(function) == (16,) and calls == [(15,), (16,)]
    with pytest.raises(ZeroDivisionError):
        db.transact(lambda db: db.execute(ADD, (1, 1)).rowcount / 0)
    assert not db.in_transaction and balances(db) == [11, 16]


def test_a_crash_of_the_node_rolls_back(sim):
    db = sim.connect(["n0", "n1"], timeout=60)
    db.execute(ADD, (1, 1))
    sim.crash("n0")
    with pytest.raises(p2node.Unavailable, match="rolled back"):
        db.commit()
    assert (balances(db), db.node) == ([10, 10], "n1")


def test_a_program_takes_effect_whole_or_not_at_all(sim, db):
    moved, added, read = db.execute_program(
        [(ADD, [(-3, 1), (3, 2)]), ("INSERT INTO account VALUES (?, ?)", [7, 0]), "SELECT * FROM account ORDER BY id"]
    )
    assert (moved.rowcount, moved.description, added.lastrowid, read.description[1][0]) == (2, None, 7, "balance")
    assert read.fetchall() == [(1, 7), (2, 13), (7, 0)] and not db.in_transaction
    with pytest.raises(p2node.IntegrityError):
        db.execute_program([(ADD, (8, 2)), (ADD, (-8, 1))])
    pending = sim.submit("n1", [(ADD, (1, 7)), "SELECT sum(balance) FROM account"])
    sim.run(until=lambda: pending.done)
    assert (pending.rows, pending.error, balances(db)) == ([[], [(21,)]], None, [7, 13, 1])


def test_stale_reads_catch_up(sim):
    sim.run(5)
    assert balances(sim.connect("n2", reads="stale")) == [10, 10]


def test_no_isolation_level_means_autocommit(sim, db):
    assert db.isolation_level == ""
    db.isolation_level = None
    db.execute(ADD, (1, 1))
    assert db.autocommit and db.isolation_level is None and balances(sim.connect("n1")) == [11, 10]
    db.isolation_level = "immediate"
    assert not db.autocommit
    with pytest.raises(p2node.ProgrammingError, match="isolation_level"):
        db.isolation_level = "SERIALIZABLE"


def test_an_empty_list_in_a_program_is_no_sets_unless_there_are_no_parameters(db):
    parts = [ADD, "INSERT INTO account VALUES (:id, 1)", "UPDATE account SET balance = length('?')"]
    assert [cursor.rowcount for cursor in db.execute_program([(sql, []) for sql in parts])] == [0, 0, 2]


def test_a_transaction_that_thinks_between_its_read_and_its_write_wins_on_a_hot_key(sim, db):
    rivals, tries = [], []

    def double(db):
        tries.append(db.execute("SELECT balance FROM account WHERE id = 1").fetchone()[0])
        rivals.append(sim.submit("n1", ADD, (1, 1)))
        sim.run(0.5)
        db.execute("UPDATE account SET balance = ? WHERE id = 1", (2 * tries[-1],))

    db.transact(double)
    sim.run(until=lambda: all(rival.done for rival in rivals))
    assert tries == [10, 11] and balances(db) == [23, 10]
