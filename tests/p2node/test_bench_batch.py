import json
import os

import pytest

from p2node import Error, connect
from p2node._bench.batch_bank import open_bank
from tests.p2node.processes import cli


@pytest.mark.soak
def test_speed_memory_and_conflicts(tmp_path):
    options = "--records=300", "--accounts=100", "--seconds=0.3", "--rounds=1", f"--plot={tmp_path / 'batch.svg'}"
    result = cli("bench", "batch", "--json", *options, env={**os.environ, "TMPDIR": str(tmp_path)})
    speed, node, client, conflicts = [each["values"] for each in json.loads(result.stdout)["measures"]]
    assert speed["job_per_s"] > 0 and speed["single_per_s"] > 0
    assert node["once_mb"] > 0 and client["ratio"] <= 1.5
    assert conflicts == {"conflicts": 0, "records": 3300}
    assert [path.name for path in tmp_path.iterdir()] == ["batch.svg"]


def test_a_job_passes_the_audit_and_a_stray_write_does_not():
    with open_bank(accounts=20, seed=1) as bank:
        assert bank.run_job(200).conflicts == 0
        with connect(bank._local.addresses[0], autocommit=True) as db:
            db.execute("UPDATE payee SET balance = balance + 1 WHERE id = 7")
        with pytest.raises(Error, match="balances of payee are wrong"):
            bank.run_one_by_one(0.1)
