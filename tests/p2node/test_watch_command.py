import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest

import p2node
from p2node._cli.watch import _changes
from p2node._cli.watch_table import Result, order_of
from tests.p2node.commands import run
from tests.p2node.processes import P2NODE, WAIT_S, Nodes, cli, read_until


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("watch")) as nodes, p2node.connect(nodes.start().address, autocommit=True) as db:
        yield db


@contextmanager
def watching(db, *arguments, stdout=subprocess.PIPE, **options):
    command = [*P2NODE, "watch", *arguments, "--node", db.node]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process):
    return process.wait(WAIT_S), process.stderr.read()


def test_a_pipe_gets_json_lines_until_it_closes(db):
    db.executescript("CREATE TABLE a (v); INSERT INTO a VALUES (1)")
    with watching(db, "SELECT v, x'00' AS v FROM a") as process:
        assert process.stdout.readline() == '{"diff": 1, "row": {"v": 1, "v:1": {"bytes": "00"}}}\n'
        db.execute("UPDATE a SET v = 'é\n'")
        lines = [json.loads(process.stdout.readline()) for _ in range(2)]
        assert [(line["diff"], line["row"]["v"]) for line in lines] == [(-1, 1), (1, "é\n")]
        process.stdout.close()
        assert ending(process) == (0, "")


def test_a_dropped_table_is_a_failure(db):
    db.execute("CREATE TABLE b (v)")
    with watching(db, "SELECT v FROM b", "--format", "table") as process:
        assert [process.stdout.readline() for _ in range(3)] == ["v\n", "-\n", "(0 rows)\n"]
        db.execute("DROP TABLE b")
        status, errors = ending(process)
        assert status == 1 and errors and "Traceback" not in errors


def test_a_terminal_gets_a_table_that_fits_until_ctrl_c(db):
    db.execute("CREATE TABLE c (k, v)")
    db.executemany("INSERT INTO c VALUES (?, ?)", [(k, "[red]:cat:\x1b[5m" + "w" * 99) for k in range(50)])
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "LINES": "10", "COLUMNS": "40"}
    with watching(db, "SELECT * FROM c", stdout=terminal, env=environment) as process:
        shown = read_until(screen, b"(the first 6 of 50 rows)")
        assert b"[red]:cat:\\x1b[5m" in shown and b"w" * 40 not in shown and shown.count(b"\n") < 10
        db.execute("DELETE FROM c WHERE k > 0")
        read_until(screen, b"(1 row)")
        process.send_signal(signal.SIGINT)
        read_until(screen, b"\x1b[?25h")  # The cursor is back.
        assert ending(process) == (0, "")
    os.close(screen)
    os.close(terminal)


def test_a_table_sorts_repeats_and_keeps_types_apart():
    whole, changes = Result(["v"], has_initial=True), Result(["v"], has_initial=False)
    whole.apply([(1, ("a",)), (2, (1,)), (1, (1.0,)), (1, (None,)), (1, (b"",)), (1, (7,))])
    whole.apply([(-1, (7,))])
    assert whole.text().split()[2:-2] == ["NULL", "1", "1", "1.0", "a", "x''"]
    changes.apply([(-2, (3,))])
    assert changes.text() == "diff  v\n----  -\n  -2  3\n(1 row)"


def test_a_table_follows_the_order_by():
    names = ["item", "sum(n)"]
    assert order_of("SELECT ... ORDER BY SUM( n ) DESC, t.item LIMIT 3", names) == [(1, True), (0, False)]
    assert order_of("SELECT ... ORDER BY 2, other, 1", names) == [(1, False)]
    assert order_of("SELECT * FROM (SELECT ... ORDER BY 2)", names) == []
    result = Result(names, True, [(1, True)])
    result.apply([(1, ("a", 1)), (1, ("c", 5)), (1, ("b", 5.0)), (1, ("d", None))])
    assert [line[0] for line in result.text(3).splitlines()[2:-1]] == ["b", "c", "a"]


def test_a_silent_member_is_reported_on_stderr(capfd):
    sim = p2node.Simulation()
    for name in "abc":
        sim.add(name, join="a" if name != "a" else None)
        sim.run(5)
    db = sim.connect("a")
    db.execute("CREATE TABLE logs (line) LOCAL")
    watch = db.watch("SELECT line FROM logs")
    changes = _changes(watch)
    for disturb, missed in (sim.crash, ["c"]), (sim.restart, []):
        disturb("c")
        deadline = sim.now + 90
        while watch.missed != missed:
            assert next(changes) == [] and sim.now < deadline
        next(changes)
    assert capfd.readouterr() == (
        "",
        "warning: c does not answer, so its rows are old or missing\nc is no longer missed\n",
    )


def test_mistakes(db):
    assert "positive number" in run("watch", "SELECT 1", "--every", "0", status=2).stderr
    assert "no such table" in cli("watch", "SELECT * FROM nowhere", "--node", db.node, status=1).stderr


def test_output_that_cannot_be_written_is_an_error(db):
    with open("/dev/full", "w") as full, watching(db, "SELECT 1", stdout=full) as process:
        assert ending(process) == (1, "[Errno 28] No space left on device\n")


def test_send_prints_a_subscription_until_its_timeout(db):
    result = cli("send", 'subscribe(@Node, Client, 1, "SELECT ?", [7])', "--timeout", 1, "--node", db.node)
    assert result.stdout.startswith("changes(") and result.stdout.endswith(", 1, [[1, [7]]], true)\n")
