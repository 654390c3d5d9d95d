"""The commands that talk to running nodes, and those that start them."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys

import pytest
from click.testing import CliRunner

import p2node
from p2node import sample
from p2node._cli import main
from tests.p2node.processes import P2NODE, Nodes, await_log, cli

RULES = """
module shop.
export stock, echo, echoed, fail, failed, stall, rows, hide.
materialize(stock, infinity, infinity, keys(2)).
materialize(hidden, infinity, infinity, keys(2)).
watchmod(hidden, "i").
mirror echoed(@Client, X) :- echo(@N, Client, X).
failed(@Client, 1, "invalid: no") :- fail(@N, Client).
rows(@Client, 1, []) :- stall(@N, Client).
hidden(@N, X) :- hide(@N, X).
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("commands")) as nodes:
        started = nodes.start("--rules", nodes.file("shop.olg", RULES), "--watch", "echo")
        nodes.file("shop.olg", "The file changes on disk, which installing must not notice.")
        yield started


@pytest.fixture
def run(node):
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), env={"P2NODE": node.address})
        assert result.exit_code == status and isinstance(result.exception, SystemExit | None), result.output
        return result.output

    return run


def test_send_prints_replies_as_text_or_json(node, run):
    value = r'[null, 0x1fI, b"\xff", "\x1b[2J", ping(1)]'
    assert run("send", f"echo(@Node, Client, {value})", "--wait", "echoed").endswith(f", {value})\n")
    await_log(node, f"{value}) from {node.address}/")
    reply = json.loads(run("send", f"echo(@Node, Client, {value})", "--wait", "echoed", "--json"))
    assert reply["fields"][1] == [None, 31, {"bytes": "ff"}, "\x1b[2J", {"name": "ping", "fields": [1]}]


def test_send_exits_with_the_outcome(run):
    assert "invalid: no" in run("send", "fail(@Node, Client)", status=1)
    assert "echoed" in run("send", "echo(@Node, Client, 1)", "--timeout", 0.5)
    assert "no done came" in run("send", "stall(@Node, Client)", "--timeout", 0.5, status=1)
    assert "no reply came" in run("send", "echoed(@Node, Client)", "--timeout", 0.5, status=1)
    assert "Did you mean stock?" in run("send", "stokc(@Node, 1)", status=1)
    assert "2 fields" in run("send", "hide(@Node)", status=1)
    assert "Nod" in run("send", "hide(@Nod, 1)", status=1)
    assert "^" in run("send", "hide(@Node, ", status=1)
    assert "Client" in run("send", "hide(@Node, 1)", "--wait", "x", status=2)
    assert "after 'send'" in run("--listen", "127.0.0.1:0", "send", "hide(@Node, 1)", status=2)


def test_usage_errors_say_what_was_meant(run):
    assert "Did you mean 'status'?" in run("stauts", status=2)
    assert "Did you mean '--help'?" in run("help", status=2)
    assert "No such command" in run("zzz", status=2)
    assert "put --node after 'status'" in run("--node", "127.0.0.1:1", "status", status=2)
    assert "No such option" in run("--zzz", "status", status=2)
    assert run("sim", "--help").count("chord.olg") == 1


def test_dump_shows_tables_and_suggests_names(node, run):
    assert run("send", 'hide(@Node, "jam")') == ""
    assert run("dump", "shop::hidden") == f'shop::hidden("{node.address}", "jam")\n'
    await_log(node, "insert shop::hidden(")
    assert "did you mean shop::hidden?" in run("dump", "hidden", status=1)
    assert "did you mean stock?" in run("dump", "stok", status=1)
    assert "is an event" in run("dump", "echo", status=1)
    with p2node.connect(node.address) as db:
        for number in range(3000):
            db.send("stock", db.node, number)
    assert [json.loads(line)["fields"][1] for line in run("dump", "stock", "--json").splitlines()] == list(range(3000))


def test_rules_counts_runs(run):
    def mirror():
        return next(r for r in map(json.loads, run("rules", "--all", "--json").splitlines()) if r["rule"] == "mirror")

    before = mirror()
    run("send", "echo(@Node, Client, 1)", "--wait", "echoed")
    after = mirror()
    assert after["derived"] == before["derived"] + 1 and after["seconds"] > before["seconds"]
    assert "mirror (shop.olg:7)" in run("rules")


def test_install_replaces_and_a_bad_file_changes_nothing(run, nodes):
    def answer():
        return json.loads(run("send", "ask(@Node, Client)", "--wait", "told", "--json"))["fields"][1]

    nodes.file("part.olg", "#define ANSWER 1")
    extra = nodes.file("extra.olg", '#include "part.olg"\ntold(@Client, ANSWER) :- ask(@N, Client).')
    run("install", extra)
    assert answer() == 1
    run("install", extra, "-D", "ANSWER=2")
    assert answer() == 2
    extra.write_text("told(@Client, Unbound) :- ask(@N, Client).")
    assert "extra.olg:1:" in run("install", extra, status=1)
    assert "missing.olg" in run("install", nodes.folder / "missing.olg", status=1)
    assert answer() == 2
    assert "installed are: extra" in run("uninstall", "other", status=1)
    run("uninstall", "extra")
    assert "no relation" in run("send", "ask(@Node, Client)", status=1)


def test_rules_that_do_not_fit_the_rows_change_nothing(run, nodes):
    table = "materialize(pair, infinity, infinity, keys(2)).\n"
    run("install", nodes.file("one.olg", table + "pair(@Me, 1)."), "--name", "pairs")
    assert "layout" in run("install", nodes.file("two.olg", table + "pair(@Me, 1, 2)."), "--name", "pairs", status=1)
    assert run("dump", "pair").endswith(", 1)\n")
    run("uninstall", "pairs")


def test_client_commands_import_nothing_heavy(node):
    script = "import sys, p2node._cli as c; c.main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, "rules", "--node", node.address], text=True)
    assert not {"trio", "lark", "networkx", "rich"} & set(modules.split())


def test_an_unreachable_node_is_named(run, nodes):
    dead = nodes.reserve()[1]
    assert f"{dead}: Connection refused" in run("dump", "stock", "--node", dead, status=1)


def test_cluster_runs_nodes_until_told_to_stop(nodes):
    rules = nodes.file("mark.olg", "materialize(mark, infinity, 1, keys(1)). mark(@Me, LANDMARK, WORD).")
    command = [*P2NODE, "cluster", "-n", "2", "--port", "0", "--rules", rules, "-D", "WORD=hi", "--data", nodes.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            first, second = (process.stdout.readline().split()[1] for _ in range(2))
            assert cli("dump", "mark", "--node", second).stdout == f'mark("{second}", "{first}", "hi")\n'
        finally:
            process.terminate()
        log = process.communicate()[1]
    assert process.returncode == 0 and (nodes.folder / "node2").is_dir()
    for pid in re.findall(r"is process (\d+)", log):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_demo_agrees_with_sqlite_and_cleans_up(tmp_path):
    output = cli("demo", env={**os.environ, "TMPDIR": str(tmp_path), "COLUMNS": "100"}).stdout
    oracle = sqlite3.connect(":memory:")
    oracle.execute("CREATE TABLE f (carrier, origin, delay)")
    oracle.executemany("INSERT INTO f VALUES (?, ?, ?)", [(f.carrier, f.origin, f.dep_delay) for f in sample.flights()])
    expected = oracle.execute("SELECT carrier, count(*), avg(delay) FROM f GROUP BY 1").fetchall()
    assert len(expected) == 15
    for carrier, count, mean in expected:
        assert re.search(rf"{re.escape(dict(sample.airlines())[carrier])} +{count:,} +{mean:.1f} min", output), output
    assert re.findall(r"([+-]1) +JFK +999 min", output) == ["+1", "-1"], output
    before, after = output.partition("Asking in SQL")[2].split("Killing")
    for origin, count, mean in oracle.execute("SELECT origin, count(*), avg(delay) FROM f GROUP BY 1"):
        assert all(re.search(rf"{origin} +{count} +{mean:.1f}", part) for part in (before, after)), output
    assert not list(tmp_path.iterdir())


def test_demo_cleans_up_after_ctrl_c(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([*P2NODE, "demo"], stdout=subprocess.PIPE, env=environment, process_group=0) as process:
        assert b"Starting" in process.stdout.readline() and b"Giving" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert not list(tmp_path.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_send_of_a_broadcast_waits_out_the_timeout_where_there_are_no_lookups(nodes):
    rules = "here(@C, X) :- broadcast(@N, _, hello(C)), for X in [1, 2]."
    node = nodes.start("--rules", nodes.file("own.olg", rules))
    result = cli("send", "--node", node.address, "--wait=here", "--timeout=0.5", "broadcast(@Node, 1, hello(Client))")
    assert result.stdout.count("here(") == 2 and "could not count" in result.stderr


def test_send_of_a_broadcast_waits_for_every_node(nodes):
    rules = """
        #include "ring.olg"
        sys::after(@N, C, N == LANDMARK ? 0 : 0.2, late(@N, C)) :- hello(@N, C).
        here(@C, N) :- late(@N, C).
        here(@C, N) :- founder(@N, C), N == LANDMARK.
    """
    first = nodes.start("--rules", path := nodes.file("roll.olg", rules))
    others = [nodes.start("--rules", path, "--join", first.address) for _ in range(2)]
    send = "send", "--node", first.address, "--wait", "here", "--json"
    replies = cli(*send, "broadcast(@Node, 1, hello(@Node, Client))").stdout.splitlines()
    assert sorted(json.loads(line)["fields"][1] for line in replies) == sorted(n.address for n in (first, *others))
    assert "only 1 of 3" in cli(*send, "--timeout=0.5", "walk(@Node, 2, founder(@Node, Client))", status=1).stderr
