"""`p2node batch`, against a real node."""

import csv
import json
import signal
import subprocess

import pytest

import p2node
from tests.p2node.processes import P2NODE, WAIT_S, Nodes, cli, eventually

PLUGIN = """
import os, time
import p2node

job = p2node.Job("pay")

@job.step(table="account", key="id")
def debit(tx, records):
    for record in records:
        tx.execute("UPDATE account SET balance = balance - :amount WHERE id = :id", record)
        if not record["amount"]:
            raise KeyboardInterrupt
        yield record

@job.step(key="id", grouped=True)
def total(tx, records):
    while os.path.exists(__file__ + ".hold"):
        time.sleep(0.01)
    yield {"id": records[0]["id"], "paid": sum(record["amount"] for record in records)}

@p2node.Job("slow").step(table="wide", key="id")
def wait(tx, records):
    while os.path.exists(__file__ + ".hold"):
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    path = tmp_path_factory.mktemp("batch") / "pay.py"
    path.write_text(PLUGIN)
    return path


@pytest.fixture(scope="module")
def node(plugin):
    with Nodes(plugin.parent) as nodes:
        node = nodes.start("--plugin", plugin)
        with p2node.connect(node.address, autocommit=True) as db:
            db.execute("CREATE TABLE account (id INTEGER PRIMARY KEY, balance INTEGER CHECK (balance >= 0))")
        yield node


@pytest.fixture
def db(node, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with p2node.connect(node.address, autocommit=True) as db:
        db.execute("REPLACE INTO account VALUES (1, 100), (2, 100), (3, 100)")
        yield db


def batch(db, *arguments, status=0):
    return cli("batch", "pay", *arguments, "--node", db.node, status=status)


def balances(db):
    return [balance for (balance,) in db.execute("SELECT balance FROM account ORDER BY id")]


def state(db, run):
    return db.execute("SELECT state FROM p2_jobs WHERE run = ?", (run,)).fetchone()[0]


def json_lines(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: record["id"])


def test_a_run_takes_effect_once_and_its_name_keeps_to_its_input(db, tmp_path):
    (tmp_path / "in.csv").write_text("id,amount\n1,10\n2,20\n1,5\n")
    arguments = "in.csv", "--run", "once", "--output", "out.jsonl"
    assert batch(db, *arguments).stdout == "finished the run once of pay: 3 records, 2 output into out.jsonl\n"
    assert balances(db) == [85, 80, 100]

    assert "had already finished" in batch(db, *arguments).stdout
    (tmp_path / "in.csv").write_text("id,amount\n1,10\n2,20\n1,6\n")
    assert "different input" in batch(db, *arguments, status=1).stderr
    assert balances(db) == [85, 80, 100]
    assert json_lines(tmp_path / "out.jsonl") == [{"id": 1, "paid": 15}, {"id": 2, "paid": 20}]


def test_pipes_and_a_step_that_raises_what_is_no_exception(db, tmp_path):
    arguments = "batch", "pay", "-", "--run", "piped", "--output", "-", "--rejects", "/dev/stderr", "--node", db.node
    result = cli(*arguments, input="id,amount\n1,10\n2,0\n")
    assert result.stdout == '{"id": 1, "paid": 10}\n' and '"_error": "KeyboardInterrupt' in result.stderr
    assert "read the fields id INTEGER, amount INTEGER" in result.stderr


def test_a_bad_record_stops_the_run_which_resumes_with_rejects(db, tmp_path):
    (tmp_path / "in.csv").write_text("id,amount\n1,10\n2,500\n3,30\n")
    error = batch(db, "in.csv", "--run", "bad", status=1).stderr
    assert "{'id': 2, 'amount': 500}" in error and "pay.py:10: tx.execute(" in error and "--rejects" in error
    assert state(db, "bad") == "unfinished"

    assert "1 rejected into bad.csv" in batch(db, "in.csv", "--run", "bad", "--rejects", "bad.csv").stdout
    (reject,) = csv.DictReader((tmp_path / "bad.csv").read_text().splitlines())
    assert (reject["id"], reject["amount"], reject["_step"], reject["_place"]) == ("2", "500", "debit", "pay.py:10")
    assert "CHECK constraint failed" in reject["_error"]
    assert balances(db) == [90, 100, 70] and state(db, "bad") == "finished"


@pytest.mark.parametrize(("options", "cell"), [([], "'=1+1"), (["--raw"], "=1+1")])
def test_a_formula_stays_text_in_the_rejects(db, tmp_path, options, cell):
    query = "SELECT 1 AS id, 500 AS amount, '=1+1' AS memo"
    notes = batch(db, "--query", query, "--run", cell, "--rejects", "bad.csv", *options).stderr
    (reject,) = csv.DictReader((tmp_path / "bad.csv").read_text().splitlines())
    assert reject["memo"] == cell and ("--raw" in notes) == (not options)


def test_a_run_resumes_after_its_client_is_killed_between_steps(db, plugin, tmp_path):
    arguments = "--query", "SELECT id, balance / 10 * id AS amount FROM account", "--run", "cut", "--output", "out.csv"
    hold = plugin.with_suffix(".py.hold")
    hold.touch()
    with subprocess.Popen([*P2NODE, "batch", "pay", *arguments, "--node", db.node]) as client:
        try:
            eventually(lambda: balances(db) == [90, 80, 70])
        finally:
            client.kill()
            hold.unlink()
        assert client.wait(WAIT_S) == -signal.SIGKILL
    assert state(db, "cut") == "unfinished" and not (tmp_path / "out.csv").exists()

    batch(db, *arguments)
    header, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert (header, sorted(lines)) == ("id,paid", ["1,10", "2,20", "3,30"])
    assert balances(db) == [90, 80, 70]


@pytest.mark.soak
def test_a_run_outlives_the_node_that_it_was_given_to(plugin, tmp_path):
    hold, query = plugin.with_suffix(".py.hold"), "SELECT id, 10 AS amount FROM account"
    with Nodes(tmp_path) as nodes:
        first = nodes.start("--plugin", plugin)
        second, _ = (nodes.start("--plugin", plugin, "--join", first.address) for _ in range(2))
        with p2node.connect(second.address, autocommit=True) as db:
            eventually(lambda: db.execute("SELECT live, settled FROM p2_cluster").fetchone() == (3, 1))
            db.execute("CREATE TABLE account (id INTEGER PRIMARY KEY, balance INTEGER)")
            db.execute("INSERT INTO account VALUES (1, 100), (2, 100), (3, 100)")
            hold.touch()
            arguments = "--query", query, "--run", "on", "--node", first.address
            with subprocess.Popen([*P2NODE, "batch", "pay", *arguments]) as client:
                try:
                    eventually(lambda: balances(db) == [90, 90, 90])
                    assert "_p2_" not in cli("status", "--json", "--node", second.address).stdout
                    first.process.kill()
                finally:
                    hold.unlink()
                assert client.wait(WAIT_S) == 0
            assert balances(db) == [90, 90, 90] and state(db, "on") == "finished"


@pytest.mark.soak
def test_slow_chunks_in_many_fragments_leave_a_thread_for_queries(db, plugin):
    hold, query = (
        plugin.with_suffix(".py.hold"),
        "SELECT value AS id FROM json_each('[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]')",
    )
    db.execute("CREATE TABLE wide (id INTEGER PRIMARY KEY) WITH (fragments = 16)")
    hold.touch()
    with subprocess.Popen([*P2NODE, "batch", "slow", "--query", query, "--run", "1", "--node", db.node]) as client:
        try:
            held = "SELECT count(*) FROM p2_queries WHERE sql = 'a chunk of the job slow' AND seconds > 0.5"
            eventually(lambda: db.execute(held).fetchone()[0] >= 3)
            with p2node.connect(db.node, timeout=5) as other:
                assert other.execute("SELECT count(*) FROM wide").fetchone() == (0,)
        finally:
            hold.unlink()
        assert client.wait(WAIT_S) == 0
