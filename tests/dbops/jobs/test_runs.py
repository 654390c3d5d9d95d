"""A batch job's run from start to end: its input, its output, and the database around it."""

import csv
import json
from collections import Counter

import pytest

import p2node
from dbops.jobs import chunks
from dbops.model.keys import TABLE_BYTES
from dbops.model.needs import WRITING
from dbops.model.requests import REQUESTS
from p2node._batch import inputs
from p2node._batch.runner import Runner
from tests.dbops.clusters import cluster
from tests.dbops.jobs.bank import Bank, before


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


@pytest.mark.parametrize("note", ["", "x" * 2000], ids=["small records", "large records"])
def test_feeding_locks_no_whole_inbox_against_the_chunks(note):
    bank = Bank(nodes=3, size=500)
    payments, asked = [each | {"note": note} for each in bank.payments(600)], bank.sim.watch("db::consider")
    assert bank.job.run(bank.db, payments, run="june").conflicts == 0
    whole = {key for each in asked for key, mode in each.fields[3] if mode == WRITING and len(key) == TABLE_BYTES}
    assert len(whole) == 2  # Those of account and history, which the chunks write.
    bank.check(payments)
