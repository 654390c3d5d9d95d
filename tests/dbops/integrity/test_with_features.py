"""Triggers and foreign keys together with watches, grants, batch steps and expiry. Backups have tests of their own."""

import pytest

import p2node

SHOP = """
    CREATE TABLE account (id INTEGER PRIMARY KEY, total INTEGER DEFAULT 0);
    CREATE TABLE item (id INTEGER PRIMARY KEY);
    CREATE TABLE sale (
        account INTEGER REFERENCES account ON DELETE CASCADE, n INTEGER, item INTEGER REFERENCES item, amount,
        PRIMARY KEY (account, n)
    ) PARTITION BY HASH (account) WITH (colocate = 'account');
    CREATE TRIGGER sold AFTER INSERT ON sale BEGIN
        SELECT RAISE(ABORT, 'too much') WHERE new.amount > 100;
        UPDATE account SET total = total + new.amount WHERE id = new.account;
    END;
    INSERT INTO account (id) VALUES (1), (2), (3); INSERT INTO item VALUES (1), (2)
"""


@pytest.fixture
def db(pair):
    pair.db.executescript(SHOP)
    return pair.db


def test_a_watch_sees_a_statement_and_its_consequences_at_once(db):
    query = "SELECT (SELECT sum(total) FROM account), count(*) FROM sale"
    with db.watch(query) as both, db.watch("SELECT account, amount FROM sale") as sales:
        assert both.poll(5) == [(1, (0, 0))]
        db.execute("INSERT INTO sale VALUES (1, 1, 1, 5), (2, 1, 1, 7)")
        assert sorted(both.poll(5)) == [(-1, (0, 0)), (1, (12, 2))]
        assert sorted(sales.poll(5) or sales.poll(5)) == [(1, (1, 5)), (1, (2, 7))]
        db.execute("DELETE FROM account WHERE id = 1")
        assert sorted(both.poll(5)) == [(-1, (12, 2)), (1, (7, 1))]
        assert sales.poll(5) == [(-1, (1, 5))]


def test_consequences_need_no_grant_and_give_none(pair, db):
    db.executescript("""
        CREATE VIEW till AS SELECT account, amount FROM sale;
        CREATE TRIGGER rung INSTEAD OF INSERT ON till
            BEGIN INSERT INTO sale VALUES (new.account, 9, 1, new.amount); END;
        GRANT INSERT ON sale, till TO clerk; GRANT SELECT, DELETE ON account TO closer""")
    clerk, closer = (pair.sim.connect("n1", autocommit=True, client=name) for name in ("clerk", "closer"))
    clerk.executescript("INSERT INTO sale VALUES (1, 1, 1, 5); INSERT INTO till VALUES (2, 7)")
    with pytest.raises(p2node.IntegrityError):
        clerk.executescript("PRAGMA foreign_keys = OFF; INSERT INTO sale VALUES (404, 1, 1, 5)")
    for sql in (
        "UPDATE account SET total = 0",
        "INSERT OR REPLACE INTO till VALUES (2, 1)",
        "PRAGMA foreign_key_check(sale)",
        "DROP TRIGGER sold",
        "CREATE TRIGGER mine AFTER INSERT ON sale BEGIN DELETE FROM account; END",
    ):
        with pytest.raises(p2node.DatabaseError, match="permission denied"):
            clerk.execute(sql)
    with pytest.raises(p2node.DatabaseError, match="permission denied"):
        closer.execute("INSERT INTO till VALUES (3, 1)")
    closer.execute("DELETE FROM account WHERE id = 1")
    assert db.execute("SELECT account, total FROM sale LEFT JOIN account ON id = account").fetchall() == [(2, 7)]


def job_of(name, sql):
    job = p2node.Job(name)

    @job.step(table="account", key="account")
    def write(tx, records):
        tx.executemany(sql, records)

    return job


def test_a_batch_step_fires_triggers_and_checks_keys_in_other_fragments(db):
    sales = [{"account": 1 + n % 3, "n": n, "item": 1 + n % 2, "amount": 1} for n in range(60)]
    bad = [{**sales[0], "n": 100 + n, **each} for n, each in enumerate([{"item": 9}, {"account": 9}, {"amount": 101}])]
    job, rejects = job_of("sell", "INSERT INTO sale VALUES (:account, :n, :item, :amount)"), []
    job.run(db, [*sales[:30], *bad, *sales[30:]], run="sell", rejects=rejects)
    violation = "IntegrityError: FOREIGN KEY constraint failed"
    errors = {each["n"]: each["_error"] for each in rejects}
    assert errors == {100: violation, 101: violation, 102: "IntegrityError: too much"}
    assert db.execute("SELECT total FROM account").fetchall() == [(20,)] * 3
    job_of("close", "DELETE FROM account WHERE id = :account").run(db, [{"account": 2}], run="close")
    assert db.execute("SELECT account, count(*) FROM sale GROUP BY 1 ORDER BY 1").fetchall() == [(1, 20), (3, 20)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("DELETE FROM item", "changes item, which is not colocated"),
        ("UPDATE account SET total = 1 WHERE id = old.id + 1", "outside the step's key"),
    ],
)
def test_a_batch_step_is_refused_if_its_trigger_writes_elsewhere(db, body, message):
    db.execute(f"CREATE TRIGGER far AFTER DELETE ON account BEGIN {body}; END")
    job, rejects = job_of(f"far{len(body)}", "DELETE FROM account WHERE id = :account"), []
    job.run(db, [{"account": 1}], run=job.name, rejects=rejects)
    assert message in rejects[0]["_error"]
    assert db.execute("SELECT count(*), sum(total) FROM account").fetchall() == [(3, 0)]


def test_expiry_cascades_fires_triggers_and_passes_over_rows_that_must_stay(pair):
    pair.db.executescript("""
        CREATE TABLE login (id INTEGER PRIMARY KEY, at) WITH (fragments = 1);
        CREATE TABLE page (login REFERENCES login ON DELETE CASCADE);
        CREATE TABLE hold (login REFERENCES login);
        CREATE TABLE soft_hold (login REFERENCES login DEFERRABLE INITIALLY DEFERRED);
        CREATE TABLE ended (login);
        CREATE TRIGGER ending BEFORE DELETE ON login BEGIN
            INSERT INTO ended VALUES (old.id); SELECT RAISE(ROLLBACK, 'stays') WHERE old.id = 4;
            SELECT json('{' || old.id) WHERE old.id = 6;
        END;
        INSERT INTO login VALUES (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0);
        INSERT INTO page SELECT id FROM login; INSERT INTO hold VALUES (2); INSERT INTO soft_hold VALUES (3);
        ALTER TABLE login SET (ttl = 0, ttl_column = 'at')""")

    def after_a_while():
        pair.sim.run(3)
        tables = "login", "page", "ended"
        return [sorted(row[0] for row in pair.db.execute(f"SELECT * FROM {table}")) for table in tables]

    assert after_a_while() == [[2, 3, 4, 6], [2, 3, 4, 6], [1, 5]]
    pair.db.execute("DELETE FROM hold")
    assert after_a_while() == [[3, 4, 6], [3, 4, 6], [1, 2, 5]]
