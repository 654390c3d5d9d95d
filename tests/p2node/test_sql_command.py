"""`p2node sql`, its shell, and `p2node status`."""

import csv
import io
import json
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from prompt_toolkit.application import create_app_session
from prompt_toolkit.document import Document
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import p2node
from p2node._cli import main
from p2node._cli.results import Writer, as_table
from p2node._cli.sql_completion import SqlCompleter
from p2node._cli.sql_console import Console
from p2node._cli.sql_shell import run_shell
from tests.p2node.commands import run
from tests.p2node.processes import P2NODE, Nodes

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes, p2node.connect(nodes.start().address) as db:
        db.execute('CREATE TABLE sales (item TEXT PRIMARY KEY, "unit price" REAL)')
        db.executemany("INSERT INTO sales VALUES (?, ?)", [("茶", 12.5), ('a,"b"\r\x1b', None)])
        db.commit()
        yield db.node


@pytest.fixture
def sql(address):
    def invoke(*arguments, stdin=None, status=0):
        result = CliRunner().invoke(main, ["sql", "--node", address, *arguments], stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


def test_formats(sql):
    query = "SELECT * FROM sales ORDER BY item"
    assert sql(query).stdout.splitlines() == [
        "item         unit price",
        "-----------  ----------",
        r'a,"b"\r\x1b        NULL',
        "茶                 12.5",
    ]
    text = sql(query, "--format", "csv").stdout_bytes.decode()
    assert list(csv.reader(io.StringIO(text, newline=""))) == [
        ["item", "unit price"],
        ['a,"b"\r\x1b', ""],
        ["茶", "12.5"],
    ]
    assert json.loads(sql(query, "--format", "json").stdout) == [
        {"item": 'a,"b"\r\x1b', "unit price": None},
        {"item": "茶", "unit price": 12.5},
    ]


def test_json_loses_nothing(sql):
    def answer(query):
        return json.loads(sql(query, "--format", "json").stdout, parse_constant=pytest.fail)

    assert answer("SELECT 1 AS a, x'00' AS a, -1e999 AS b") == [{"a": 1, "a:1": {"bytes": "00"}, "b": float("-inf")}]
    assert answer("SELECT 1 WHERE 0") == []
    assert answer(f"{ENDLESS} LIMIT 2500") == [{"i": i} for i in range(1, 2501)]


def test_rows_too_wide_for_the_terminal_get_a_line_for_each_column():
    assert "".join(as_table(["a", "long"], [[("x" * 9, 1)]], 12)) == "-- row 1\na     xxxxxxxxx\nlong  1\n"


def test_a_script_stops_at_its_first_error_and_names_the_line(sql):
    script = "\ufeffCREATE TABLE s (k); REVOKE SELECT ON s FROM nobody;\r\n"
    script += "INSERT INTO s\nVALUES (';');\n.schema s\n\nSELECT nope;\nDROP TABLE s;"
    result = sql(stdin=script, status=1)
    assert result.stdout == "CREATE TABLE s (k);\n"
    assert result.stderr.startswith("warning: there was") and result.stderr.endswith("line 6: no such column: nope\n")
    assert sql("SELECT * FROM s; DROP TABLE s", "--format", "csv").stdout == 'k\n";"\n'
    assert "not UTF-8" in sql(stdin=b"SELECT '\xff';", status=1).stderr
    assert ".tables" in sql(".nope", status=1).stderr


def test_pipelined_writes_stop_at_the_line_at_fault(sql, monkeypatch):
    monkeypatch.setattr("p2node._cli.sql._BLOCK_BYTES", 999)  # Blocks end within lines, and within characters.
    lines = ["CREATE TABLE p (k PRIMARY KEY, v);", *(f"INSERT INTO p VALUES ({k % 150},\n'éé');" for k in range(200))]
    assert sql(stdin="\n".join(lines), status=1).stderr.endswith("line 302: UNIQUE constraint failed: p.k\n")
    broken = b"DELETE FROM p WHERE k = 1;\nDELETE FROM p WHERE k = 2;\n\xff"
    assert "line 3: the script is not UTF-8" in sql(stdin=broken, status=1).stderr
    assert sql("SELECT count(*) n, min(v) v FROM p; DROP TABLE p", "--format", "csv").stdout == "n,v\n148,éé\n"


def test_a_pipe_gets_its_results_before_it_ends(address):
    command, pipe = [*P2NODE, "sql", "--node", address, "--format", "json"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        process.stdin.write('SELECT 1 AS "%s", 9e999 AS b;\n')
        process.stdin.flush()
        assert process.stdout.readline() == '[{"%s": 1, "b": 9e999}]\n'


@pytest.mark.parametrize(
    "end", [lambda process: process.send_signal(signal.SIGINT), lambda process: process.stdout.close()]
)
def test_output_streams_until_ctrl_c_or_a_closed_pipe(address, end):
    command = [*P2NODE, "sql", ENDLESS, "--format", "csv", "--node", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == ["i\n", "1\n"]
            end(process)
            process.stdout.closed or process.stdout.read(10**7)
            assert process.wait(30) == 1 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_a_script_commits_a_transaction_only_by_saying_so(sql):
    sql("CREATE TABLE kept (k); BEGIN; INSERT INTO kept VALUES (1); COMMIT; INSERT INTO kept VALUES (2)")
    for ending, cause in ("", "without COMMIT"), ("\n.quit", "without COMMIT"), ("SELECT nope", "nope"):
        message = sql(f"BEGIN; DELETE FROM kept; {ending}", status=1).stderr
        assert message.endswith(f"{cause}; the transaction was rolled back\n")
    assert sql("SELECT sum(k) AS n FROM kept; DROP TABLE kept", "--format", "csv").stdout == "n\n3\n"


def test_ctrl_c_in_a_transaction_says_that_it_was_rolled_back(address):
    script = f"BEGIN; DELETE FROM sales; SELECT 1 AS n; SELECT count(*) FROM ({ENDLESS})"
    command = [*P2NODE, "sql", script, "--format", "csv", "--node", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "n\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 1 and process.stderr.read().count("rolled back") == 1
        finally:
            process.kill()


def test_leaving_the_shell_rolls_back(address, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("P2NODE_HISTORY", str(tmp_path / "history"))
    with p2node.connect(address) as db, create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text("BEGIN;\rDELETE FROM sales;\rSELECT nope;\r\x04")
        run_shell(Console(db, Writer("table")), 30, None)
        assert db.execute("SELECT count(*) FROM sales").fetchone() == (2,)
    assert capsys.readouterr().err.endswith("left without COMMIT; the transaction was rolled back\n")


def test_sql_imports_nothing_heavy(address):
    script = "import sys, p2node._cli as c; c.main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, "sql", "SELECT 1", "--node", address], text=True)
    assert not {"trio", "lark", "rich", "apsw", "dbops.database", "prompt_toolkit", "pyarrow"} & set(modules.split())


def test_the_shell_goes_on_after_errors_and_keeps_a_private_history(address, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("P2NODE_HISTORY", str(history := tmp_path / "history"))
    with p2node.connect(address) as db, create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text("SELECT nope;\rhalf a thought\x03.format csv\rSELECT\r6 * 7 AS n;\r.tables\r\x04")
        run_shell(Console(db, Writer("table")), 30, None)
    output = capsys.readouterr()
    assert output.out == "n\n42\nsales\n" and "error: no such column: nope" in output.err
    assert "6 * 7" in history.read_text() and history.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "text, expected",
    [
        ("sel|", ["select"]),
        ("SELECT * FROM s|", ["sales", "sqlite_master"]),
        ("SELECT it| FROM sales", ["item"]),
        ("SELECT s.| FROM sales s", ["item", '"unit price"']),
        ("SELECT sett| FROM p2_cluster", ["settled"]),
        (".sc|", [".schema"]),
    ],
)
def test_completion(address, text, expected):
    completions = SqlCompleter(address, 30).get_completions(Document(text.replace("|", ""), text.index("|")), None)
    assert [each.text for each in completions] == expected


def test_status_reports_copies_and_fails_if_waiting_does(nodes):
    def status(*options, **expected):
        return run("status", "--node", first.address, *options, **expected)

    first = nodes.start()
    others = [nodes.launch("--join", first.address) for _ in range(2)]
    for other in others:
        other.wait_until_ready()
    run("sql", "CREATE TABLE t (k INTEGER PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3)", "--node", first.address)
    report = json.loads(status("--wait", "--json").stdout)
    assert (report["nodes"], report["live"], report["settled"]) == (3, 3, True)
    assert [(table["name"], table["rows"], table["copies"]) for table in report["tables"]] == [("t", 3, 3)]
    others[0].process.kill()
    others[0].process.wait()
    assert "did not settle" in status("--wait", "--timeout", 1, status=1).stderr
    lines = status().stdout.splitlines()
    assert lines[0] == "not settled: 2 of 3 nodes live" and ["t", "2"] in [line.split()[::3] for line in lines]


def test_sql_to_a_node_without_the_database_says_so(tmp_path):
    with Nodes(tmp_path) as nodes:
        node = nodes.start("--rules", "ring.olg")
        assert "do not include database.olg" in run("sql", "SELECT 1", "--node", node.address, status=1).stderr
    sim = p2node.Simulation()
    sim.add("a", "ring.olg")
    with pytest.raises(p2node.NotSupportedError, match="answers no SQL"):
        sim.connect("a").execute("SELECT 1")
    with pytest.raises(p2node.NotSupportedError, match="answers no SQL"):
        sim.connect("a").execute("DELETE FROM t")
    assert sim.now < 1
