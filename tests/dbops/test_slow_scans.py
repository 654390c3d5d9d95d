"""On a large table, a scan is silent for far longer than any failure detector waits. That must not restart it."""

import sqlite3

import pytest

import p2node
from p2node._simulation import host
from tests.dbops.clusters import cluster, settle
from tests.dbops.twin import canonical

SLOW_S = 45
TABLES = {
    "t (k INTEGER PRIMARY KEY, g, pad)": "",
    "u (k INTEGER PRIMARY KEY, g, pad)": "PARTITION BY RANGE (k)",
    "r (k INTEGER PRIMARY KEY, g, pad)": "REPLICATED",
    "here (k INTEGER PRIMARY KEY, g, pad)": "LOCAL",
}
STATEMENTS = [
    "SELECT g, sum(k) FROM t GROUP BY g",
    "SELECT * FROM t",
    "SELECT count(*) FROM t JOIN u ON t.g = u.k",
    "SELECT count(*) FROM t JOIN r ON t.g = r.k",
    "SELECT g, sum(k) FROM here GROUP BY g",
    "SELECT * FROM here",
    "SELECT count(*) FROM here JOIN t ON here.g = t.k",
    "UPDATE t SET g = g + 1",
    "INSERT INTO u SELECT k + 1000, g, pad FROM t",
    "DELETE FROM u WHERE g = 3",
    "CREATE INDEX by_g ON t (g)",
    "CREATE TABLE copy AS SELECT k, g FROM t",
    "SELECT k, g FROM u UNION ALL SELECT k, g FROM copy",
]


def slow_down(monkeypatch, prompt_outputs):
    """The first output of a scan says only that it has a snapshot."""

    def run_slowly(self, job):
        with self._snapshots.lend(job.snapshot) as connection:
            for number, output in enumerate(job.run(connection)):
                self.later(0.001 if number < prompt_outputs else SLOW_S, self._job_output, job, *output)

    monkeypatch.setattr(host.Host, "_run_job", run_slowly)


@pytest.mark.parametrize("prompt_outputs", [0, 1], ids=["waiting for a thread", "running"])
def test_statements_outlast_slow_jobs(monkeypatch, prompt_outputs):
    sim, db = cluster(3)
    oracle = sqlite3.connect(":memory:")
    rows = [(k, k % 7, "x" * 3000) for k in range(400)]
    for definition, placement in TABLES.items():
        db.execute(f"CREATE TABLE {definition} {placement}")
        oracle.execute(f"CREATE TABLE {definition}")
        for each in db, oracle:
            each.executemany(f"INSERT INTO {definition.split()[0]} VALUES (?, ?, ?)", rows)
    settle(sim, "n0")
    slow_down(monkeypatch, prompt_outputs)
    retries = sim.watch("db::retry")
    patient = sim.connect("n0", autocommit=True, timeout=20 * SLOW_S)
    for sql in STATEMENTS:
        cursor = patient.execute(sql)
        assert canonical(cursor.fetchall()) == canonical(oracle.execute(sql)), sql
        assert not cursor.messages and "doubt" not in [each.fields[2] for each in retries], sql


@pytest.mark.parametrize("placement", ["", "LOCAL"])
@pytest.mark.parametrize("columns", ["count(*)", "k"])
def test_a_timeout_reaches_every_scan(monkeypatch, placement, columns):
    sim, db = cluster(3)
    db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY) {placement}")
    db.executemany("INSERT INTO t VALUES (?)", [(k,) for k in range(400)])
    settle(sim, "n0")
    slow_down(monkeypatch, prompt_outputs=0 if placement else 1)
    cancelled = sim.watch("db::endExecution")
    with pytest.raises(p2node.Unavailable):
        sim.connect("n0", timeout=5).execute(f"SELECT {columns} FROM t")
    sim.run(1)
    assert {each.node for each in cancelled} == {"n0", "n1", "n2"}
    sim.run(2 * SLOW_S)
    assert not any(
        sim.table(node, f"db::{name}") for node in ("n0", "n1", "n2") for name in ("execution", "surveyOpen")
    )
