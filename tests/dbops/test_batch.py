"""Batch jobs on simulated nodes, beside the same steps run record by record on one SQLite."""

import csv
import json
import random
import sqlite3
import sys
from collections import Counter

import pytest

import p2node
from dbops.jobs import chunks, inboxes
from dbops.jobs.inboxes import DONE
from dbops.model.requests import REQUESTS
from dbops.txn import edits
from p2node._batch import inputs
from p2node._batch.runner import Runner
from tests.dbops.clusters import cluster
from tests.dbops.twin import canonical
from tests.support import one_sqlite


def payments_job():
    job = p2node.Job("payments")

    @job.step(table="customer", key="customer")
    def find_account(tx, records):
        for record in records:
            (account,) = tx.execute("SELECT account FROM customer WHERE id = ?", (record["customer"],)).fetchone()
            yield {"account": account, "amount": record["amount"]}

    @job.step(table="account", key="account")
    def debit(tx, records):
        tx.executemany("UPDATE account SET balance = balance - :amount WHERE id = :account", records)
        tx.executemany("INSERT INTO history VALUES (:account, :amount)", records)

    return job


class Bank:
    def __init__(self, placement="HASH", seed=1, size=100, nodes=1):
        (self.sim, self.db), self.job, self.size = cluster(nodes, seed), payments_job(), size
        self.rng = random.Random(seed)
        self.db.executescript(f"""
            CREATE TABLE customer (id INTEGER PRIMARY KEY, account INT) PARTITION BY {placement} (id);
            CREATE TABLE account (id INTEGER PRIMARY KEY, balance INT) PARTITION BY {placement} (id);
            CREATE TABLE history (account INT, amount) PARTITION BY {placement} (account)
                WITH (colocate = 'account')""")
        self.db.executemany("INSERT INTO customer VALUES (?, ?)", [(n, n * 7 % size) for n in range(size)])
        self.db.executemany("INSERT INTO account VALUES (?, 0)", [(n,) for n in range(size)])

    def payments(self, count):
        return [{"customer": self.rng.randrange(self.size), "amount": n} for n in range(count)]

    def check(self, payments):
        paid, balances = [(each["customer"] * 7 % self.size, each["amount"]) for each in payments], Counter()
        for account, amount in paid:
            balances[account] -= amount
        assert sorted(self.db.execute("SELECT * FROM history")) == sorted(paid)
        assert sorted(self.db.execute("SELECT * FROM account")) == [(n, balances[n]) for n in range(self.size)]


def test_a_job_runs_once_and_leaves_nothing_behind():
    bank = Bank(nodes=3)
    payments, before = bank.payments(500), bank.db.execute("SELECT * FROM sqlite_master").fetchall()
    assert bank.job.run(bank.db, payments, run="june") == (500, 0, 0, False, 0)
    assert bank.job.run(bank.db, iter(payments), run="june").was_finished
    with pytest.raises(p2node.ProgrammingError, match="different input"):
        bank.job.run(bank.db, payments[1:], run="june")
    bank.check(payments)
    listed = bank.db.execute("SELECT job, run, state, records, waiting FROM p2_jobs").fetchall()
    assert listed == [("payments", "june", "finished", 500, 0)]
    assert bank.db.execute("SELECT * FROM sqlite_master").fetchall() == before
    names = {name for (name,) in bank.db.execute("SELECT table_name FROM p2_replicas")}
    assert not any("inbox" in name for name in names)
    for sql in "SELECT * FROM _p2_runs", "DELETE FROM _p2_runs", "DROP TABLE _p2_runs":
        with pytest.raises(p2node.DatabaseError, match=r"private|reserved"):
            bank.db.execute(sql)
    for sql in "ALTER TABLE _p2_runs SET (replicas = 1)", "CREATE TABLE t (a PRIMARY KEY) WITH (colocate = '_p2_runs')":
        with pytest.raises(p2node.DatabaseError, match="no such table"):
            bank.db.execute(sql)
    assert bank.job.run(bank.db, [], run="empty").records == 0


class ClientDied(BaseException):
    pass


@pytest.mark.parametrize(
    ("placement", "seed"),
    [
        ("RANGE", 2),
        *(pytest.param(("HASH", "RANGE")[n % 2], n, marks=pytest.mark.soak) for n in range(3, 40)),
    ],
)
def test_each_record_takes_effect_once_through_faults(placement, seed, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 40)
    monkeypatch.setattr(inputs, "_BATCH_RECORDS", 300)
    bank = Bank(placement, seed, size=1500, nodes=4)  # Large enough to be split and spread meanwhile.
    sim, rng, payments, down, faults = bank.sim, bank.rng, bank.payments(6000 if seed > 2 else 2500), [], Counter()
    sim.add("n4", join="n0")

    def disturb(*_):
        fault = rng.choice(["crash", "client", "loss", None]) if faults.total() < 12 else None
        faults[fault] += bool(fault)
        sim.loss = 0.01 * (fault == "loss")
        if fault == "crash":
            sim.restart(down.pop()) if down else (down.append(f"n{rng.randrange(4)}"), sim.crash(down[0]))
        if fault == "client":
            raise ClientDied

    for _ in range(40):
        db = sim.connect(rng.choice([name for name in ("n0", "n1", "n2") if name not in down]))
        try:
            Runner(db, "payments", "june", progress=disturb).run(inputs.from_records(payments))
            break
        except (ClientDied, p2node.Unavailable):
            db.close()
    sim.loss, bank.db = 0, sim.connect("n4")
    assert faults.total() >= 3
    bank.check(payments)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(20))
def test_groups_rejects_and_unique_values_through_faults_and_rival_clients(seed, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 30)
    monkeypatch.setattr(inputs, "_BATCH_RECORDS", 200)
    (sim, db), job, rng, placement = (
        cluster(4, seed),
        p2node.Job("sums"),
        random.Random(seed),
        ("HASH", "RANGE")[seed % 2],
    )
    db.executescript(f"""
        CREATE TABLE seen (id INTEGER PRIMARY KEY, code UNIQUE) PARTITION BY {placement} (id);
        CREATE TABLE total (k INTEGER PRIMARY KEY, n) PARTITION BY {placement} (k)""")

    @job.step(table="seen", key="id")
    def note(tx, records):
        tx.executemany("INSERT INTO seen VALUES (:id, :id % 1190)", records)
        return records

    job.step(lambda tx, records: [{"k": each["id"] % 1190 % k} for each in records for k in (7, 300)])

    @job.step(table="total", key="k", grouped=True)
    def add(tx, records):
        tx.execute("INSERT INTO total VALUES (?, ?)", (records[0]["k"], len(records)))
        yield {"k": records[0]["k"], "n": len(records)}

    records, down, faults, summaries = [{"id": n} for n in range(1200)], [], iter(range(14)), []

    def disturb(*_):
        fault = rng.choice(["crash", "cut", "client", "rival", "loss", "alter"]) if rng.random() < 0.2 else None
        if fault and (number := next(faults, None)) is not None:
            sim.loss = 0.01 * (fault == "loss")
            sim.heal()
            if down:
                sim.restart(down.pop())
            elif fault == "crash":
                down.append(f"n{rng.randrange(4)}")
                sim.crash(down[0])
            elif fault == "cut":
                names = rng.sample(["n0", "n1", "n2", "n3"], 4)
                sim.partition(names[:1], names[1:])
            elif fault == "alter":
                sim.submit("n0", f"CREATE INDEX i{number} ON seen (code, id)")
            elif fault == "client":
                raise ClientDied
            elif fault == "rival":
                start()

    def start():
        output, rejects = [], []
        try:
            with sim.connect([name for name in rng.sample(["n0", "n1", "n2"], 3) if name not in down]) as db:
                if not Runner(db, "sums", "1", output, rejects, disturb).run(inputs.from_records(records)).was_finished:
                    summaries.append((output, rejects))
        except (ClientDied, p2node.OperationalError):
            sim.heal()
            summaries.extend([(output, rejects)] * bool(output))

    for _ in range(30):
        if not summaries:
            start()
    sim.loss, expected = 0, sorted(Counter(n % k for n in range(1190) for k in (7, 300)).items())
    sim.heal()
    db = sim.connect([name for name in ("n0", "n1") if name not in down])
    assert summaries and db.execute("SELECT * FROM total ORDER BY k").fetchall() == expected
    for output, rejects in summaries:
        assert sorted((each["k"], each["n"]) for each in output) == expected
        assert sorted(each["id"] % 1190 for each in rejects) == list(range(10))


def test_a_record_that_raises_stops_the_job_or_is_set_aside(tmp_path):
    bank = Bank()
    good = bank.payments(500)
    bad = [{"customer": 777, "amount": 1}, {"customer": None, "amount": 2}]
    payments = [*good[:200], *bad, *good[200:]]
    with pytest.raises(
        p2node.DataError, match=r"(?s)find_account.*'customer': (777|None).*test_batch.py:\d+: \(account,\)"
    ):
        bank.job.run(bank.db, payments, run="june")
    assert bank.db.execute("SELECT state, waiting > 0 FROM p2_jobs").fetchall() == [("unfinished", 1)]
    bank.db.execute("ALTER TABLE customer ADD COLUMN note")
    assert bank.job.run(bank.db, payments, run="june", rejects=tmp_path / "bad.csv").rejected == 2
    rejects = list(csv.DictReader((tmp_path / "bad.csv").read_text().splitlines()))
    assert sorted((each["amount"], each["_step"], each["_error"][:9]) for each in rejects) == [
        (amount, "find_account", "TypeError") for amount in "12"
    ]
    bank.check(good)


def test_a_map_a_reduce_and_a_query(tmp_path):
    bank, job = Bank(nodes=3), p2node.Job("words")

    @job.step
    def split(tx, records):
        return [{"digit": digit, "id": each["id"]} for each in records for digit in str(each["id"])]

    @job.step(key="digit", grouped=True)
    def count(tx, records):
        yield {"digit": records[0]["digit"], "count": len(records)}

    job.run(bank.db, query="SELECT id FROM customer", run="1", output=tmp_path / "out.jsonl")
    counts = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert sorted((each["digit"], each["count"]) for each in counts) == sorted(
        Counter("".join(map(str, range(100)))).items()
    )
    bank.db.execute("DELETE FROM customer")
    assert job.run(bank.db, query="SELECT id FROM customer", run="1").was_finished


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


def test_a_chunk_is_given_up_after_its_client_has_died():
    bank = Bank()
    holder = bank.sim.connect("n0", timeout=1000)
    runner = before(Runner(bank.db, "payments", "1"), "supervise", dying, 4)
    before(runner, "supervise", lambda: holder.execute("UPDATE customer SET account = 1"))
    with pytest.raises(ClientDied):
        runner.run(inputs.from_records(bank.payments(10)))
    running = []
    for _ in range(14):
        holder.execute("SELECT 1")
        bank.sim.run(5)
        running += bank.db.execute("SELECT count(*) FROM p2_queries WHERE sql LIKE 'a chunk%'").fetchone()
    assert (running[5], running[-1]) == (1, 0)


def test_two_plugins_cannot_make_one_job(tmp_path):
    one, other = tmp_path / "one.py", tmp_path / "other.py"
    one.write_text("import p2node; p2node.Job('same').step(print)")
    other.write_text("import p2node; p2node.Job('same').step(len)")
    p2node.Simulation(plugins=[one, one])
    with pytest.raises(p2node.Error, match=r"one\.py and .*other\.py both make a job same"):
        p2node.Simulation(plugins=[one, other])


def test_mistakes_are_named_before_anything_runs():
    bank, job = Bank(nodes=2), p2node.Job("wrong")
    job.step(table="account", key=("a", "b"))(print)
    outdated = p2node.Job("twice")
    for each, function in (outdated, print), (p2node.Job("twice"), len):
        each.step(function)
    for call, message in [
        (lambda: job.run(bank.db, [], run="1"), r"partitioned by \(id\)"),
        (lambda: p2node.Job("empty").run(bank.db, [], run="1"), "the job empty has no steps"),
        (lambda: bank.job.run(bank.db, "nothing.csv", run="1"), "nothing.csv: No such file"),
        (lambda: outdated.run(bank.db, [], run="1"), "this process and the nodes have different code"),
        (lambda: Runner(bank.db, "nothing", "1").run(inputs.from_records([])), "no job nothing on n0, n1"),
        (lambda: bank.job.run(bank.db, [{"customer": 1}, {"client": 2}], run="1"), "record 2: .* key 'customer'"),
        (lambda: bank.job.run(bank.db, [], run="1", output="/no/such/folder"), "cannot write"),
        (lambda: bank.job.run(bank.db, query="DELETE FROM account", run="1"), "must be a SELECT"),
    ]:
        with pytest.raises(p2node.DatabaseError, match=message):
            call()
    assert bank.db.execute("SELECT * FROM p2_jobs").fetchall() == []


def before(runner, verb, action, count=1):
    """Calls `action` before the runner's request with that verb and count."""
    ask, seen = runner._ask, Counter()

    def asking(name, *fields):
        seen[name] += 1
        if (name, seen[name]) == (verb, count):
            action()
        return ask(name, *fields)

    runner._ask = asking
    return runner


def dying(*_):
    raise ClientDied


@pytest.mark.parametrize("verb", ["open", "furnish", "feed", "supervise"])
def test_a_second_client_finishes_the_run_meanwhile(verb):
    bank = Bank()
    payments = bank.payments(300)
    first = Runner(bank.sim.connect("n0"), "payments", "june")
    before(first, verb, lambda: bank.job.run(bank.db, payments, run="june"))
    assert first.run(inputs.from_records(payments)).was_finished
    bank.check(payments)


@pytest.mark.parametrize("overtakes", [True, False])
def test_two_clients_never_mix_their_results_of_a_query(overtakes, monkeypatch):
    monkeypatch.setattr(inputs, "_BATCH_RECORDS", 100)
    bank = Bank()
    payments = bank.payments(300)

    def start(records, dies_at=(None,)):
        runner = before(Runner(bank.sim.connect("n0"), "payments", "june"), dies_at[0], dying, *dies_at[1:])
        return runner, inputs.from_records(records)._replace(query="SELECT in any order")

    def other_feeds_some():
        runner, source = start(payments[::-1], ("feed", 2))
        with pytest.raises(ClientDied):
            runner.run(source)

    runner, source = start(payments)
    if overtakes:
        with pytest.raises(p2node.Unavailable, match="another client"):
            before(runner, "feed", other_feeds_some, 2).run(source)
        runner, source = start(payments)
    else:
        before(runner, "open", other_feeds_some)
    runner.run(source)
    bank.check(payments)


def test_a_run_stops_if_a_steps_table_is_dropped_or_replaced():
    bank, rejects = Bank(), []
    payments = bank.payments(300)

    def run(action=None):
        runner = Runner(bank.db, "payments", "june", rejects=rejects)
        return before(runner, "supervise" if action else None, action).run(inputs.from_records(payments))

    with pytest.raises(p2node.OperationalError, match="no such table: account, for the step debit"):
        run(lambda: bank.db.execute("ALTER TABLE account RENAME TO old"))
    bank.db.execute("CREATE TABLE account (id INTEGER PRIMARY KEY, balance INT)")
    with pytest.raises(p2node.ProgrammingError, match="account is not the one that the step debit began with"):
        run()
    bank.db.executescript("DROP TABLE account; ALTER TABLE old RENAME TO account")
    assert run().rejected == 0
    bank.check(payments)


@pytest.mark.soak
def test_a_watch_and_an_index_that_begin_during_a_run_see_all_its_writes(monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 40)
    bank = Bank(nodes=3)
    payments, watcher, pending = bank.payments(1000), bank.sim.connect("n2"), []
    watch = watcher.watch("SELECT count(*), sum(amount) FROM history")
    runner = Runner(bank.db, "payments", "june")
    before(runner, "supervise", lambda: pending.append(bank.sim.submit("n1", "CREATE INDEX i ON history (amount)")), 3)
    runner.run(inputs.from_records(payments))
    bank.sim.run(until=lambda: pending[0].done)
    assert pending[0].error is None
    bank.check(payments)
    every = f"SELECT count(*) FROM history INDEXED BY i WHERE amount IN ({', '.join(map(str, range(1000)))})"
    assert bank.db.execute(every).fetchall() == [(1000,)]
    assert (1, (1000, sum(range(1000)))) in watch


def test_waiting_records_move_no_borders():
    bank = Bank("RANGE", nodes=2)
    with pytest.raises(p2node.DataError):
        bank.job.run(bank.db, [{"customer": 1000 + n} for n in range(2000)], run="1")
    bank.sim.run(20)
    assert bank.db.execute("SELECT fragments FROM p2_tables WHERE name = 'customer'").fetchall() == [(1,)]


def test_p2_jobs_is_read_again_if_a_run_ends_meanwhile(monkeypatch):
    bank, find, is_stale = Bank(), REQUESTS["db::findRuns"], [True]
    bank.job.run(bank.db, bank.payments(5), run="june")

    def unfinished_at_first(attempt):
        rows = yield from find.run(attempt)
        return [(*rows[0][:-1], None)] if is_stale and is_stale.pop() else rows

    monkeypatch.setitem(REQUESTS, "db::findRuns", find._replace(run=unfinished_at_first))
    assert bank.db.execute("SELECT state FROM p2_jobs").fetchall() == [("finished",)] and not is_stale


def test_a_run_goes_on_through_another_node():
    bank = Bank(nodes=3)
    payments, db = bank.payments(500), bank.sim.connect(["n0", "n1"], timeout=10)
    before(Runner(db, "payments", "june"), "supervise", lambda: bank.sim.crash("n0"), 3).run(
        inputs.from_records(payments)
    )
    bank.db = db
    bank.check(payments)


def test_a_grouped_step_waits_for_all_its_input_though_the_supervisor_dies(monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 10)
    (sim, _), job, output = cluster(3), p2node.Job("twice"), []
    job.step(key="k", grouped=True)(lambda tx, records: [{"k": records[0]["k"] % 3, "n": len(records)}])
    job.step(key="k", grouped=True)(lambda tx, records: [{"n": sum(each["n"] for each in records)}])

    def crash_midway(steps, counts, unfed):
        if counts[0][DONE] and not crashed:
            crashed.append(sim.crash("n0"))

    crashed, db = [], sim.connect(["n0", "n1"], timeout=20)
    Runner(db, "twice", "1", output, progress=crash_midway).run(inputs.from_records({"k": n % 90} for n in range(270)))
    assert crashed and output == [{"n": 90}] * 3
    assert not sim.table("n1", "db::supervised")


def test_a_run_in_which_nothing_moves_ends_at_the_timeout(monkeypatch):
    bank = Bank()
    monkeypatch.setattr(inboxes, "stored_rows", lambda snapshot, *_: snapshot.execute("SELECT 1 WHERE 0"))
    with pytest.raises(p2node.Unavailable, match="no record has moved for 5 s"):
        bank.job.run(bank.sim.connect("n0", timeout=5), bank.payments(10), run="1")


def test_a_query_that_misses_a_member_is_refused():
    (sim, db), job = cluster(4), p2node.Job("copy")
    job.step(lambda tx, records: records)
    db.execute("CREATE TABLE log (line) LOCAL")
    db.executemany("INSERT INTO log VALUES (?)", [("x" * 200,)] * 10_000)
    sim.crash("n3")
    with pytest.raises(p2node.Unavailable, match="not whole: n3"):
        job.run(db, query="SELECT * FROM log", run="1")


def test_odd_records_reach_their_files(tmp_path):
    (_, db), job = cluster(1), p2node.Job("odd")
    job.step(lambda tx, records: records)
    record = {"by": {(1, "a"): b"\x01", b"\xff": float("inf"), 2: None}}
    for name in "out.jsonl", "out.csv":
        job.run(db, [record], run=name, output=tmp_path / name)
    job.run(db, [record], run="list", output=(output := []))
    written = '{"[1, \\"a\\"]": "01", "ff": 9e999, "2": null}'
    assert (tmp_path / "out.jsonl").read_text() == f'{{"by": {written}}}\n'
    assert list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines())) == [{"by": written}]
    assert output == [record]
