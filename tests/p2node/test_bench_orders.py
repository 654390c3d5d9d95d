import json
import os
import sqlite3
from contextlib import closing

import pytest

from p2node import Error
from p2node._bench.orders.shop import Shop
from tests.p2node.processes import cli


def measure(folder, *arguments):
    result = cli("bench", "orders", "--json", "--customers=100", *arguments, env={**os.environ, "TMPDIR": str(folder)})
    assert not list(folder.iterdir())
    return [each["values"] for each in json.loads(result.stdout)["measures"]]


@pytest.mark.soak
def test_the_mix_is_compared_with_sqlite(tmp_path):
    (mix,) = measure(tmp_path, "--only=mix", "--seconds=0.6", "--in-flight=4")
    assert mix["p2node_per_minute"] > 0 and mix["sqlite_per_minute"] > 0


@pytest.mark.soak
def test_latency_overload_and_scale(tmp_path):
    parts = "--only=latency", "--only=contention", "--only=overload", "--only=scale"
    latency, contention, overload, scale = measure(tmp_path, *parts, "--seconds=1.5", "--nodes=9")
    assert latency["ratio"] == latency["scanning_ms"] / latency["idle_ms"]
    assert contention["ratio"] == contention["busy_ms"] / contention["idle_ms"]
    assert overload["offered_per_s"] > overload["peak_per_s"]
    assert 0.5 < scale["ratio"] < 1.5


@pytest.mark.parametrize("kind", ["New-Order", "Order-Shipped", "Payment"])
def test_the_audit_notices_half_a_transaction(kind):
    shop = Shop(10, seed=1)
    with closing(sqlite3.connect(":memory:")) as db:
        shop.fill(db, None)
        shop.audit(db)
        db.execute(*shop.transaction(kind).program[0])
        with pytest.raises(Error, match="differs"):
            shop.audit(db)
