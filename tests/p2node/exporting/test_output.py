"""`p2node sql --output`, as other programs read it, and when things go wrong."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys

import openpyxl
import polars
import pytest

import p2node
from p2node._exporting import workbook
from tests.p2node.commands import run
from tests.p2node.processes import P2NODE, cli, eventually, read_until

COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {}) SELECT {} FROM n"
ENDLESS = COUNT.format(-1, "i")


@pytest.fixture
def sql(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, status=0: run("sql", "--node", db.node, *arguments, status=status)


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_the_suffix_or_the_option_chooses_the_format(sql, tmp_path):
    for options in ["a.CSV"], ["a.tsv"], ["a.json"], ["a.ndjson"], ["a.txt", "--format", "jsonl"]:
        assert sql("SELECT 1 AS a, 'é' AS b", "--output", *options).output == ""
    line = '{"a": 1, "b": "é"}'
    assert files(tmp_path) == {
        **{"a.CSV": "a,b\n1,é\n", "a.tsv": "a\tb\n1\té\n"},
        **{"a.json": f"[{line}]\n", "a.ndjson": f"{line}\n", "a.txt": f"{line}\n"},
    }
    assert sql("SELECT 1 AS a; SELECT 1 WHERE 0; SELECT 2 AS b", "--format", "jsonl").stdout == '{"a": 1}\n{"b": 2}\n'


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--output a.txt", 2, "or give --format"),
        ("--output a.csv.gz --format csv", 2, "no .gz files"),
        ("--output a.csv --format json", 2, "does not go with"),
        ("--format xlsx", 2, "needs --output"),
        ("--output - --format parquet", 2, "needs a file"),
        ("--output no/a.csv", 1, "cannot write no/a.csv: No such file"),
        ("--output . --format csv", 1, "Is a directory"),
        ("--output a.parquet", 1, "pip install pyarrow"),
    ],
)
def test_a_bad_destination_is_refused_before_anything_runs(sql, db, tmp_path, monkeypatch, options, status, cause):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert cause in sql("CREATE TABLE never (a); SELECT 1", *options.split(), status=status).stderr
    assert not files(tmp_path) and not db.execute("PRAGMA table_info(never)").fetchall()


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx"])
def test_a_failure_leaves_the_old_file(sql, tmp_path, name):
    (tmp_path / name).write_text("old")
    for script, cause in [
        (COUNT.format(9000, "iif(i < 9000, i, json('{'))"), "malformed JSON"),
        ("SELECT 1; SELECT 2", "takes one result"),
        ("SELECT 1; SELECT nope", "no such column"),
        ("BEGIN; SELECT 1", "without COMMIT"),
        ("DROP TABLE IF EXISTS nothing_", "none has a result"),
    ]:
        error = sql(script, "--output", name, status=1).stderr
        assert cause in error and error.endswith(f"{name} was not written\n")
        assert files(tmp_path) == {name: "old"}


def test_links_permissions_and_pipes_stay_what_they_are(sql, db, tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (tmp_path / "link.csv").symlink_to(target)
    sql("SELECT 1 AS a", "--output", "link.csv")
    assert (tmp_path / "link.csv").is_symlink() and target.stat().st_mode & 0o777 == 0o640
    with target.open("a") as log:
        command = ["sql", "SELECT 2 AS b", "--output", "/dev/stdout", "--format", "csv", "--node", db.node]
        subprocess.run([*P2NODE, *command], stdout=log, check=True)
    assert target.read_text() == "a\n1\nb\n2\n"
    os.mkfifo("pipe.csv")
    with open(os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        sql("SELECT 1 AS a", "--output", "pipe.csv")
        assert pipe.read() == "a\n1\n"


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.xlsx"])
def test_a_full_disk(db, tmp_path, name):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    query = COUNT.format(-1, "randomblob(50)")
    error = cli("sql", query, "--output", name, "--node", db.node, status=1, cwd=tmp_path, preexec_fn=limit).stderr
    assert error == f"cannot write {name}: File too large\n{name} was not written\n" and not files(tmp_path)


@pytest.mark.parametrize(("name", "number"), [("a.csv", signal.SIGINT), ("a.xlsx", signal.SIGTERM)])
def test_a_terminal_shows_progress_and_a_signal_leaves_nothing(db, tmp_path, name, number):
    screen, terminal = pty.openpty()
    command = [*P2NODE, "sql", ENDLESS, "--output", tmp_path / name, "--node", db.node]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            read_until(screen, b"reading: ")
            process.send_signal(number)
            assert b"Traceback" not in read_until(screen, b"was not written")
            assert process.wait(30) == 1 and not files(tmp_path)
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)


@pytest.mark.soak
def test_a_lost_node_or_a_missed_member_leaves_no_file(nodes, tmp_path):
    first = nodes.start()
    second = nodes.start("--join", first.address)
    (folder := tmp_path / "out").mkdir()
    with p2node.connect(first.address, autocommit=True) as db:
        db.executescript("CREATE TABLE here (a) LOCAL; INSERT INTO here VALUES (1)")
    command = [*P2NODE, "sql", ENDLESS, "--output", folder / "a.csv", "--node", second.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: any(path.stat().st_size for path in folder.iterdir()))
        finally:
            second.process.kill()
        assert process.stderr.read().endswith("was not written\n") and not files(folder)
    command = ["sql", "SELECT * FROM here", "--output", folder / "a.csv", "--node", first.address]
    assert second.address in run(*command, status=1).stderr and not files(folder)
    assert "rows are missing" in run(*command, "--missed", "warn").stderr and files(folder) == {"a.csv": "a\n1\n"}


def test_deleted_rows_are_in_the_table_or_in_the_file(sql, db, tmp_path):
    db.executescript("CREATE TABLE old (a); INSERT INTO old VALUES (zeroblob(20000))")
    assert "rolled back" in sql("DELETE FROM old RETURNING a", "--output", "a.xlsx", status=1).stderr
    assert "a second" in sql("SELECT 1; DELETE FROM old RETURNING a", "--output", "a.csv", status=1).stderr
    assert not files(tmp_path)
    error = sql("DELETE FROM old RETURNING length(a) AS n; SELECT nope", "--output", "a.csv", status=1).stderr
    assert "a.csv was written" in error and files(tmp_path) == {"a.csv": "n\n20000\n"}
    assert db.execute("SELECT count(*) FROM old").fetchone() == (0,)


def test_one_note_tells_of_the_apostrophes(sql, tmp_path):
    script = "SELECT '=1' AS a; SELECT '@b' AS b"
    guarded, raw = sql(script, "--format", "csv"), sql(script, "--format", "csv", "--raw")
    assert guarded.stdout.replace('"', "") == "a\n'=1\nb\n'@b\n" and guarded.stderr.count("--raw") == 1
    assert raw.stdout.replace('"', "") == "a\n=1\nb\n@b\n" and not raw.stderr
    assert "--raw" in sql("SELECT '=1' AS a", "--output", "a.tsv").stderr


def test_a_spreadsheet_sees_numbers_and_text(sql):
    sql("""SELECT '=1+1' AS "=a", 0.1 + 0.2, 7, 1234567890123456, x'00ff', NULL, ' <a> '""", "--output", "a.xlsx")
    book = openpyxl.load_workbook("a.xlsx")
    assert [sheet.sheet_state for sheet in book] == ["visible", "hidden"]
    header, row = book.active.rows
    assert header[0].value == "=a" and {cell.data_type for cell in (*header, row[0])} == {"s"}
    assert [cell.value for cell in row] == ["=1+1", 0.1 + 0.2, 7, "1234567890123456", "00ff", None, " <a> "]


def test_what_a_sheet_cannot_hold_is_refused(sql, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 3)
    sql(COUNT.format(3, "printf('%.32767c', 'a')"), "--output", "a.xlsx")
    assert "3 rows below its header" in sql(ENDLESS, "--output", "a.xlsx", status=1).stderr
    wide = "SELECT 1, replace(printf('%.16384c', 'a'), 'a', '😀')"
    assert "B2 would have 32,768" in sql(wide, "--output", "a.xlsx", status=1).stderr


def test_the_hidden_types_apply_only_to_the_cells_that_were_written(sql):
    sql("VALUES (x'12', 1), ('34', NULL), (NULL, NULL)", "--output", "a.xlsx")
    types = list(openpyxl.load_workbook("a.xlsx")[workbook.TYPES_SHEET].values)
    header, first, second = ["column1", "column2"], ["12", 1.0], ["34", ""]
    assert workbook.restored([header, first, second], types) == [header, [b"\x12", 1], ["34", None], [None, None]]
    for edited in [second, first], [first], [["12", 1.5], second], [first, ["34", 5.0]], [first, second] * 2:
        assert workbook.restored([header, *edited], types) is None


def test_parquet_has_plain_types_unless_they_would_change_a_value(sql):
    last = ["NULL, 'late'", "i, 0.5", "i, 'late'", "0.5, 9007199254740993", "i, 2.0"]
    columns = ", ".join(f"iif(i < 3000, {pair}) AS c{place}" for place, pair in enumerate(last))
    notes = sql(COUNT.format(3000, f"i, x'00' AS b, NULL AS n, {columns}"), "--output", "a.parquet").stderr
    frame = polars.read_parquet("a.parquet")
    assert frame.dtypes[:5] == [polars.Int64, polars.Binary, polars.Null, polars.String, polars.Float64]
    assert frame.row(-1)[3:] == (
        *("late", 0.5),
        *({"integer": None, "text": "late"}, {"integer": 2**53 + 1, "real": None}, {"integer": None, "real": 2.0}),
    )
    assert notes.count("CAST") == 3


@pytest.mark.parametrize(
    "locale",
    [{"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, {"PYTHONIOENCODING": "latin-1"}],
    ids=["C", "latin-1"],
)
def test_a_poor_locale_escapes_a_table_and_leaves_data_whole(db, locale):
    query, options = "SELECT 'é茶😀' AS a", {"env": os.environ | locale, "errors": "replace"}
    script = f"{query};\n.format json\n{query};\n.format csv\n{query};"
    lines = cli("sql", script, "--node", db.node, **options).stdout.splitlines()
    assert lines[2].endswith(r"\u8336\U0001f600") and lines[3:] == ['[{"a": "é茶😀"}]', "a", "é茶😀"]
    command = [*P2NODE, "watch", query, "--node", db.node]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        line = process.stdout.readline()
        process.terminate()
    assert json.loads(line)["row"] == {"a": "é茶😀"}


def test_a_name_that_the_locale_cannot_spell(db, tmp_path):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    error = cli("backup", tmp_path / "茶.db", "--node", db.node, env=os.environ | locale, status=1).stderr
    assert "LC_ALL=C.UTF-8" in error and not files(tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet", "xlsx"])
def test_ten_times_the_rows_need_the_same_memory(db, tmp_path, suffix):
    def peak_kb(rows):
        query = COUNT.format(rows, "i, i / 7.0, hex(randomblob(30))")
        script = "import sys, p2node._cli as c; c.main(standalone_mode=False); print(open('/proc/self/status').read())"
        command = [sys.executable, "-c", script, "sql", query, "--output", tmp_path / f"a.{suffix}", "--node", db.node]
        return int(subprocess.check_output(command, text=True).split("VmHWM:")[1].split()[0])

    small, large = peak_kb(100_000), peak_kb(1_000_000)
    print(suffix, small, large)
    assert large < 1.2 * small
