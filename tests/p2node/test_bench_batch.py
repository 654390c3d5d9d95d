import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2node import Error, Job, connect
from p2node._bench.batch.bank import open_bank
from tests.p2node.processes import WAIT_S, cli, eventually

SLOW_JOB = """
import os, time
import p2node

@p2node.Job("slow").step(table="t", key="id")
def add(tx, records):
    tx.executemany("UPDATE t SET n = n + 1 WHERE id = :id", records)
    open(__file__ + ".began", "w").close()
    while os.path.exists(__file__ + ".hold"):
        time.sleep(0.01)
"""


@pytest.mark.soak
def test_speed_memory_and_conflicts(tmp_path):
    options = "--records=300", "--accounts=100", "--seconds=0.3", "--rounds=1", f"--plot={tmp_path / 'batch.svg'}"
    result = cli("bench", "batch", "--json", *options, env={**os.environ, "TMPDIR": str(tmp_path)})
    speed, node, client, conflicts = [each["values"] for each in json.loads(result.stdout)["measures"]]
    assert speed["job_per_s"] > 0 and speed["single_per_s"] > 0
    assert node["once_mb"] > 0 and client["ratio"] <= 1.5
    assert conflicts == {"conflicts": 0, "records": 3300}
    assert [path.name for path in tmp_path.iterdir()] == ["batch.svg"]


@pytest.mark.soak
def test_a_job_passes_the_audit_and_a_stray_write_does_not():
    with open_bank(accounts=20, seed=1) as bank:
        assert bank.run_job(200).conflicts == 0
        with connect(bank._cluster.addresses[0], autocommit=True) as db:
            db.execute("UPDATE payee SET balance = balance + 1 WHERE id = 7")
        with pytest.raises(Error, match="balances of payee are wrong"):
            bank.run_one_by_one(0.1)


def test_a_chunk_that_loses_its_locks_is_counted(nodes):
    """Or the benchmark's zero would mean nothing."""
    address, hold = nodes.start("--plugin", nodes.file("slow.py", SLOW_JOB)).address, nodes.file("slow.py.hold", "")
    with connect(address, autocommit=True) as db, connect(address) as older, ThreadPoolExecutor() as pool:
        db.executescript("CREATE TABLE t (id INTEGER PRIMARY KEY, n); CREATE TABLE u (n); INSERT INTO t VALUES (1, 0)")
        older.execute("INSERT INTO u VALUES (0)")
        summary = pool.submit(Job("slow").run, db, [{"id": 1}], run="first")
        try:
            eventually((nodes.folder / "slow.py.began").exists)
            older.execute("UPDATE t SET n = 10 WHERE id = 1")
            older.commit()
        finally:
            hold.unlink()
        assert summary.result(WAIT_S).conflicts == 1
        assert db.execute("SELECT n FROM t").fetchall() == [(11,)]
