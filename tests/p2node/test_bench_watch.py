import json
import os

import pytest

from p2node import Error
from p2node._bench.watch.sales import Copy
from tests.p2node.processes import cli


def measure(folder, *arguments):
    result = cli("bench", "watch", "--json", "--changes=3", *arguments, env={**os.environ, "TMPDIR": str(folder)})
    assert not list(folder.iterdir())
    return [each["values"] for each in json.loads(result.stdout)["measures"]]


@pytest.mark.soak
def test_subscribers_share_the_scans(tmp_path):
    (sharing,) = measure(tmp_path, "--only=sharing", "--subscribers=10")
    assert sharing["scans_ratio"] <= 1.2


@pytest.mark.soak
def test_latency_cost_and_throughput(tmp_path):
    parts = "--only=latency", "--only=cost", "--only=throughput"
    latency, cost, throughput = measure(tmp_path, *parts, "--rows=1000", "--seconds=0.5")
    assert latency["change_ms"] > 0 and cost["many_rows_ms"] > 0 and throughput["watched_per_s"] > 0


def test_a_copy_that_lost_a_row_it_never_had_is_noticed():
    with pytest.raises(Error, match="differs"):
        Copy([(1, ("a",)), (-1, ("b",))]).check([("a",)])
