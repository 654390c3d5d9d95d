import json
import sys

import pytest
from click.testing import CliRunner

from p2node._bench.engine import views
from p2node._bench.harness.command import benchmark, number
from p2node._bench.harness.report import Curves
from tests.p2node.commands import run

SMALL = "--vertices=30", "--forest=300", "--nodes=20", "--lookups=100", "--rounds=1"


def test_engine_reports_its_three_measures(tmp_path):
    result = run("bench", "engine", *SMALL, "--json", "--plot", tmp_path / "engine.png")
    closure, update, messages = (measure["values"] for measure in json.loads(result.stdout)["measures"])
    assert closure["ratio"] == closure["rules_s"] / closure["sqlite_s"] and 90 <= closure["rows"] <= 900
    assert update["ratio"] > 0 and messages["messages_per_s"] > 0 and "building" in result.stderr
    assert (tmp_path / "engine.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_fails_the_benchmark(monkeypatch):
    monkeypatch.setattr(views, "_RULES", views._RULES.replace("reach(@N, A, C)", "reach(@N, C, A)"))
    assert "differs from SQLite's" in run("bench", "engine", *SMALL, status=1).stderr


def test_a_benchmark_has_options_tables_and_curves_of_its_own(tmp_path):
    def measure(report, size):
        report.compare("[bold]", "ms", "Before", {"after_ms": 7, "before_ms": 2})
        report.tables["Cost"] = [{"nodes": size, "hops": 0.5}]
        report.charts.append(Curves("Cost", "nodes", "hops", {"lookup": [(2, 1), (size, 5)]}, log_x=True, log_y=True))

    example = benchmark("example", None, {"all": measure}, number("--size", 1, 1, None, ""))
    result = CliRunner().invoke(example, ["--size=1024", f"--plot={tmp_path / 'a.svg'}"], catch_exceptions=False)
    assert result.stdout.startswith("Cost\nnodes  hops\n1,024  0.50\n")
    assert result.stdout.endswith("[bold]\n  figure    3.50x (7 ms)\n  baseline  Before: 2 ms\n")
    assert "lookup" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "mention"),
    [
        (["nope"], "engine"),
        (["store", "--seconds=nan"], "a number"),
        (["engine", "--plot=a.txt"], ".png"),
        (["engine", "--plot=missing/a.png"], "no folder"),
    ],
)
def test_wrong_usage(arguments, mention):
    assert mention in run("bench", *arguments, status=2).stderr


def test_plotting_without_the_extra_says_so_before_running(monkeypatch):
    monkeypatch.delitem(sys.modules, "p2node._bench.harness.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert run("bench", "engine", "--plot=a.png", status=1).stderr.startswith("--plot needs matplotlib")
