"""A batch job's steps, beside the same steps run record by record on one SQLite."""

import csv
import random
import sqlite3
import sys

import pytest

import p2node
from dbops.jobs import chunks
from dbops.txn import edits
from tests.dbops.clusters import cluster
from tests.dbops.jobs.bank import Bank
from tests.dbops.twin import canonical
from tests.support import one_sqlite

SHOP = """
CREATE TABLE shop (w TEXT COLLATE NOCASE PRIMARY KEY, total REAL, twice AS (total * 2) STORED){}
CREATE TABLE stock (w TEXT COLLATE NOCASE, item INT, n CHECK (n < 40), PRIMARY KEY (w, item)){}
CREATE TABLE tag (id INT, w TEXT COLLATE NOCASE, name, PRIMARY KEY (id, w), UNIQUE (w, name)){}
CREATE TABLE note (w TEXT COLLATE NOCASE, body){}
CREATE TABLE item (id INTEGER PRIMARY KEY, price){}
CREATE INDEX stock_n ON stock (n){}
CREATE VIEW worth AS SELECT w, n * price AS worth FROM stock JOIN item ON item = id{}
""".strip().splitlines()
NEAR = " PARTITION BY HASH (w) WITH (colocate = 'shop')"
STATEMENTS = """
INSERT INTO stock VALUES (:w, :a, :b)
INSERT INTO stock VALUES (:w, :a, :b) ON CONFLICT DO UPDATE SET n = n + excluded.n RETURNING n
REPLACE INTO stock VALUES (:w, :a, 1.0), (:w, :b, 1)
INSERT OR IGNORE INTO stock SELECT w, item + :a, n FROM stock WHERE w = :w AND item < 9
UPDATE stock SET item = :b WHERE w = :w AND item = :a
UPDATE stock SET n = n + 1 WHERE w = :w AND item IN (:a, :b)
DELETE FROM stock WHERE w = :w AND item = :a
SELECT count(*), total(n) FROM stock s JOIN shop ON shop.w = s.w WHERE shop.w = :w
SELECT n FROM stock WHERE w = :w AND item = :b
SELECT count(s.item), total(n) FROM shop LEFT JOIN stock s ON s.w = shop.w AND item < :a WHERE shop.w = :w
SELECT (SELECT count(*) FROM tag WHERE w = s.w AND id = s.item) FROM stock s WHERE w = :w AND item = :a
DELETE FROM tag WHERE w = :w AND id = :a AND NOT EXISTS (SELECT 1 FROM note WHERE w = tag.w AND body = :b)
UPDATE shop SET total = (SELECT total(worth) FROM worth WHERE w = :w) WHERE w = :w RETURNING twice
INSERT INTO tag VALUES (:a, :w, :b)
REPLACE INTO tag VALUES (:a, :w, :b)
INSERT INTO note VALUES (:w, :a)
UPDATE note SET body = :b WHERE w = :w AND body = :a
DELETE FROM note WHERE w = :w AND body < :a / 2
SELECT count(*) FROM note WHERE w = :w
""".strip().splitlines()


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.soak) for n in range(2, 30))])
def test_sql_in_a_step_is_sqlites(seed, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 25)
    (_, db), oracle, job, rng = cluster(3), one_sqlite(), p2node.Job("any"), random.Random(seed)
    for sql, placement in zip(SHOP, ["", NEAR, NEAR, NEAR, " REPLICATED", "", ""], strict=True):
        db.execute(sql.format(placement))
        oracle.execute(sql.format(""))
    for each in db, oracle:
        each.executemany("INSERT INTO shop VALUES (?, 0)", "abcdef")
        each.executemany("INSERT INTO item VALUES (?1, ?1 / 2.0)", [(n,) for n in range(20)])

    @job.step(table="shop", key="w")
    def run(tx, records):
        for record in records:
            tx.executemany(STATEMENTS[record["many"]].partition(" RETURNING")[0], [record, record | {"a": 19}])
            yield {"id": record["id"], "rows": tx.execute(STATEMENTS[record["one"]], record).fetchall()}

    writes = [number for number, sql in enumerate(STATEMENTS) if not sql.startswith("SELECT")]
    records = [
        {"id": n, "w": rng.choice("aAbcdef"), "a": rng.randrange(19), "b": rng.randrange(20)}
        | {"many": rng.choice(writes), "one": rng.randrange(len(STATEMENTS))}
        for n in range(600)
    ]
    expected, output, rejects = {}, [], []
    for record in records:
        oracle.commit()
        oracle.execute("BEGIN")
        try:
            expected[record["id"]] = [list(row) for row in next(run(oracle, [record]))["rows"]]
        except sqlite3.Error as error:
            expected[record["id"]] = f"{type(error).__name__}: {error}"
            oracle.rollback()
    job.run(db, records, run="1", output=output, rejects=rejects)
    assert rejects and {each["id"]: each.get("_error", each.get("rows")) for each in output + rejects} == expected
    for sql in (
        *(f"SELECT * FROM {name}" for name in ("shop", "stock", "tag", "note")),
        "SELECT * FROM stock WHERE n = 2",
    ):
        assert canonical(db.execute(sql)) == canonical(oracle.execute(sql)), sql


def test_what_a_step_may_not_do():
    bank, job, rejects = Bank(), p2node.Job("strays"), []
    refusals = {
        "SELECT * FROM account WHERE id = 99": "outside the step's key",
        "SELECT sum(balance) FROM account": "outside the step's key",
        "SELECT * FROM history LEFT JOIN account ON id = account AND id = :k": "outside the step's key",
        "SELECT * FROM account RIGHT JOIN history ON id = account WHERE id = :k OR 1": "outside the step's key",
        "SELECT * FROM history WHERE NOT EXISTS (SELECT 1 FROM account WHERE id = account AND id = :k)": "outside",
        "INSERT INTO history SELECT id, 1 FROM account WHERE id = :k RETURNING (SELECT 1 FROM account)": "outside",
        "INSERT INTO account(balance) VALUES (1)": "outside the step's key",
        "SELECT abs(-9223372036854775807 - value) FROM json_each('[0, 0, 1]')": "OperationalError: integer overflow",
        "SELECT * FROM customer WHERE id = :k": "not colocated",
        "INSERT INTO history VALUES (:k + 1000, 1)": "outside the step's key",
        "UPDATE account SET id = 1000 WHERE id = :k": "outside the step's key",
        "INSERT OR ROLLBACK INTO account VALUES (:k, 0)": "ROLLBACK",
        "COMMIT": "not supported in a step",
        "DROP TABLE account": "not supported in a step",
        "SELECT * FROM p2_nodes": "system tables",
        "exit": "SystemExit",
        "SELECT x'00'": "can hold only",
    }

    @job.step(table="account", key="k")
    def stray(tx, records):
        for record in records:
            tx.execute("UPDATE account SET balance = 5 WHERE id = :k", record)
            sys.exit() if record["sql"] == "exit" else tx.execute(record["sql"], record)
            yield {"a set": {1}}

    records = [{"k": -1 if "(balance)" in sql else k, "sql": sql} for k, sql in enumerate(refusals)]
    job.run(bank.db, records, run="1", rejects=rejects)
    assert len(rejects) == len(refusals)
    for each in rejects:
        assert refusals[each["sql"]] in each["_error"], each
    bank.check([])


def test_a_unique_value_that_another_key_holds():
    (_, db), job, rejects = cluster(3), p2node.Job("users"), []
    db.execute("CREATE TABLE user (id INTEGER PRIMARY KEY, email TEXT UNIQUE)")

    @job.step(table="user", key="id")
    def add(tx, records):
        tx.executemany("INSERT INTO user VALUES (:id, :email)", records)

    job.run(db, [{"id": n, "email": f"m{n % 150}"} for n in range(200)], run="1", rejects=rejects)
    assert db.execute("SELECT count(*), count(DISTINCT email) FROM user").fetchone() == (150, 150)
    assert [each["_error"] for each in rejects] == ["IntegrityError: UNIQUE constraint failed: user.email"] * 50


def test_a_record_that_raises_stops_the_job_or_is_set_aside(tmp_path):
    bank = Bank()
    good = bank.payments(500)
    bad = [{"customer": 777, "amount": 1}, {"customer": None, "amount": 2}]
    payments = [*good[:200], *bad, *good[200:]]
    with pytest.raises(p2node.DataError, match=r"(?s)find_account.*'customer': (777|None).*bank.py:\d+: \(account,\)"):
        bank.job.run(bank.db, payments, run="june")
    assert bank.db.execute("SELECT state, waiting > 0 FROM p2_jobs").fetchall() == [("unfinished", 1)]
    bank.db.execute("ALTER TABLE customer ADD COLUMN note")
    assert bank.job.run(bank.db, payments, run="june", rejects=tmp_path / "bad.csv").rejected == 2
    rejects = list(csv.DictReader((tmp_path / "bad.csv").read_text().splitlines()))
    assert sorted((each["amount"], each["_step"], each["_error"][:9]) for each in rejects) == [
        (amount, "find_account", "TypeError") for amount in "12"
    ]
    bank.check(good)


def test_a_chunk_that_is_too_large_is_made_smaller(monkeypatch):
    monkeypatch.setattr(edits, "MAX_CHANGE_BYTES", 50_000)
    (_, db), job, output = cluster(1), p2node.Job("wide"), []
    job.step(key="k")(lambda tx, records: [{"text": "x" * 10_000} for _ in records])
    job.run(db, [{"k": 1}] * 40, run="1", output=output)
    assert len(output) == 40
    job = p2node.Job("wide")
    job.step(key="k", grouped=True)(lambda tx, records: [{"text": "x" * 10_000} for _ in records])
    with pytest.raises(p2node.OperationalError, match=r"the step <lambda> .* for one key is over the limit"):
        job.run(db, [{"k": 1}] * 40, run="2")


@pytest.mark.parametrize(("fixed_s", "each_s", "longest_s"), [(0.001, 0.0001, 0.26), (0.5, 0.001, 2.1), (0, 1, 4)])
def test_chunks_stay_short_but_do_not_dwindle_on_a_busy_machine(fixed_s, each_s, longest_s):
    habit, sizes = chunks._Habit(), []
    for _ in range(300):
        sizes.append(habit.limit)
        habit.learn(habit.limit, habit.limit, fixed_s + habit.limit * each_s)
    assert fixed_s + max(sizes[1:]) * each_s <= longest_s and sum(sizes) * each_s > len(sizes) * fixed_s / 2
