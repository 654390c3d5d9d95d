import gzip
import itertools
import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import duckdb
import openpyxl
import pandas
import pyarrow.parquet
import pytest

import p2node
from p2node._batch import inputs, results
from p2node._loading import read_ahead, reader, source
from p2node._loading.loader import Loader, LoadError
from p2node._loading.records import Options
from p2node._loading.target import Target
from tests.p2node.commands import run
from tests.p2node.processes import P2NODE, cli

_numbers = itertools.count()


@pytest.fixture(scope="module")
def db():
    sim = p2node.Simulation(seed=1)
    for name in "abc":
        sim.add(name, join=None if name == "a" else "a")
    sim.run(30)
    return sim.connect("a", autocommit=True)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 128)
    monkeypatch.setattr(source, "FIRST_BLOCK_BYTES", 128)
    monkeypatch.setattr(reader, "SAMPLE_CHARACTERS", 200)
    monkeypatch.setattr(read_ahead, "MAX_ROWS", 20)


class Table:
    def __init__(self, db, path):
        self.db, self.path, self.name, self.notes = db, path, f"t{next(_numbers)}", []

    def create(self, columns):
        self.db.execute(f"CREATE TABLE {self.name} ({columns})")

    def load(self, text, key=(), placement="", skips=False, db=None, **options):
        self.path.write_text(text)
        target = Target(self.name, key, placement)
        self.loader = Loader(
            db or self.db, [str(self.path)], target, Options(**options), skips, self.notes.append, lambda *_: None
        )
        self.loader.run()

    def fail(self, text, **options):
        with pytest.raises(LoadError) as caught:
            self.load(text, **options)
        return str(caught.value)

    def rows(self):
        return self.db.execute(f"SELECT * FROM {self.name} ORDER BY 1").fetchall()

    def exists(self):
        return bool(self.db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (self.name,)).fetchall())


@pytest.fixture
def table(db, tmp_path):
    return Table(db, tmp_path / "in.csv")


class Meddled:
    """A connection whose third executemany goes through `meddle`."""

    def __init__(self, db, meddle):
        self.execute, self._db, self._meddle, self._calls = db.execute, db, meddle, itertools.count(1)
        self.address = db.address

    def executemany(self, *arguments):
        def send():
            return self._db.executemany(*arguments)

        return self._meddle(send) if next(self._calls) == 3 else send()


def numbered(**changed):
    """Row K is on line K."""
    return "k,v\n" + "".join(changed.get(f"line{k}", f"{k},{10000 + k}") + "\n" for k in range(2, 150))


ALL_ROWS = [(k, 10000 + k) for k in range(2, 150)]


def test_a_new_table_takes_odd_names_a_key_and_a_placement(table):
    table.load('id,"a ""b""); --",select\n1,x,\n', key=["ID"], placement="REPLICATED")
    cursor = table.db.execute(f"SELECT * FROM {table.name}")
    assert [column[0] for column in cursor.description] == ["id", 'a "b"); --', "select"]
    assert cursor.fetchall() == [(1, "x", None)]
    assert "line 2: " in table.fail("id,select\n,y\n")  # No key is made up.


def test_a_header_alone_makes_an_empty_table_that_takes_any_type(table):
    table.load("a,b\n")
    table.load("a,b\n007,1.5\n")
    assert table.rows() == [("007", 1.5)]


def test_an_existing_table_is_matched_by_name_and_gives_the_types(table):
    table.create("unit_price REAL, code TEXT, day DATE, source TEXT DEFAULT 'file'")
    table.load("Day,CODE,Unit Price\n2024-01-31,1.50,2\n")
    table.load("3,NA,,typed\n", header=False)
    assert table.rows() == [(2.0, "1.50", "2024-01-31", "file"), (3.0, "NA", None, "typed")]
    assert re.search("no column colour.*--columns.*Nothing was stored", table.fail("code,colour\nx,red\n"), re.S)
    assert "'007' in column day" in table.fail("code,day\nx,007\n", types={"day": "text"})


def test_a_late_zip_code_makes_the_whole_column_text(table):
    table.load(numbered(line50="50,NA", line140="140,00420"))
    assert table.rows() == [(k, {50: "NA", 140: "00420"}.get(k, str(v))) for k, v in ALL_ROWS]
    assert table.loader.stored == len(ALL_ROWS) and "Starting again" in table.notes[0]


def test_starting_again_never_drops_the_rows_of_others(table):
    def write_too(send):
        table.db.execute(f"INSERT INTO {table.name} VALUES (0, 0)")
        return send()

    assert "someone else" in table.fail(numbered(line140="140,00420"), db=Meddled(table.db, write_too))
    assert table.rows()[0] == (0, 0)


def test_an_early_bad_row_leaves_nothing_behind(table):
    assert re.search("in.csv: line 3: 3 cells.*\nNothing was stored\\.", table.fail(numbered(line3="3,4,5")))
    assert not table.exists()


@pytest.mark.parametrize(
    ("row", "problem"), [("100", "1 cell"), ("100,00420", "would become 420"), ("7,1", "UNIQUE"), ("100,-1", "CHECK")]
)
def test_a_load_stops_at_a_bad_row_and_can_go_on_from_there(table, row, problem):
    table.create("k INTEGER PRIMARY KEY, v INTEGER CHECK (v > 0)")
    message = table.fail(numbered(line100=row))
    assert re.search(f"line 100: .*{problem}.*: 98 rows, from before line 100.*--from-line 100", message, re.S)
    assert table.rows() == ALL_ROWS[:98]
    table.load(numbered(), from_line=100)
    assert table.rows() == ALL_ROWS


def test_bad_rows_can_be_skipped(table):
    table.load(numbered(line3="3", line60="7,1", line61="8,1"), key=["k"], skips=True)
    assert table.rows() == [row for row in ALL_ROWS if row[0] not in (3, 60, 61)]
    assert [note.split(":")[0] for note in table.notes] == [f"skipped line {line}" for line in (3, 60, 61)]


@pytest.mark.parametrize(
    ("error", "commits", "advice"),
    [
        (p2node.OutcomeUnknown, True, r"--from-line (\d+) if so"),
        (p2node.OutcomeUnknown, False, r"--from-line (\d+) if not"),
        (p2node.Unavailable, False, r"give --from-line (\d+)"),
        (None, True, r"(?s)^interrupted.*give --from-line (\d+)"),
    ],
)
def test_following_the_advice_after_a_fault_stores_each_row_once(table, error, commits, advice):
    def fault(send):
        if not error:
            table.loader.interrupt()
            return send()
        if commits:
            send()
        raise error("the node went away")

    message = table.fail(numbered(), db=Meddled(table.db, fault))
    assert ("may be stored" in message) == (error is p2node.OutcomeUnknown)
    table.load(numbered(), from_line=int(re.search(advice, message)[1]))
    assert table.rows() == ALL_ROWS


@pytest.mark.parametrize(
    "arguments",
    [["-"], *(["a.csv", *flag.split()] for flag in ("--type a", "--encoding hex", "--separator ab", "--skip -1"))],
)
def test_wrong_usage(arguments):
    assert "Error:" in run("load", *arguments, status=2).output


def test_the_command_on_a_real_node(nodes):
    node = ["--node", nodes.start().address]
    path = nodes.folder / "my prices.csv.gz"
    path.write_bytes(gzip.compress(b"zip;price\n00420;1,5\n"))
    assert cli("load", path, *node).stdout == "created my_prices (zip TEXT, price REAL)\nloaded 1 row into my_prices\n"
    lines = '{"zip": "1"}\n{"price": "\\u001b"}\n'
    piped = cli("load", "-", "--table", "my_prices", "--type", "price=real", *node, input=lines, status=1)
    assert "standard input: line 2" in piped.stderr and "1 row, from before line 2" in piped.stderr
    assert "\x1b" not in piped.stderr
    assert "No such file" in cli("load", nodes.folder / "absent.csv", *node, status=1).stderr

    screen, terminal = pty.openpty()
    command = [*P2NODE, "load", path, "--table", "[bold]", *node]
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as output:
            while more := output.read(4096):
                shown += more
    assert process.returncode == 0 and b"[bold]: 1 row" in shown
    with p2node.connect(node[1]) as db:
        assert db.execute("SELECT * FROM my_prices ORDER BY zip").fetchall() == [("00420", 1.5), ("1", None)]


def load_files(table, contents, **options):
    paths = [str(table.path.with_name(f"part{number}")) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        Path(path).write_text(content)
    loader = Loader(table.db, paths, Target(table.name), Options(**options), False, table.notes.append, lambda *_: None)
    loader.run()
    return loader


def test_several_files_get_columns_by_name_and_types_that_suit_all(table):
    late = "Zip,N\n" + "".join(f"10001,{n}\n" for n in range(3, 99)) + "00420,99\n"
    loader = load_files(table, ["Title\n\nn,zip\n1,20095\n", "[]", "x,n\nyes,2.5\n", late], types={"x": "text"})
    rows = table.rows()
    assert rows[:2] == [(1, "20095", None), (2.5, None, "yes")] and rows[-1] == (99, "00420", None)
    assert loader.stored == len(rows) == 99 and loader.left_out == {"title row": 1}


@pytest.mark.parametrize("between", [0, 60])
def test_cells_of_several_files_stay_different(table, tiny_sample, between):
    load_files(table, ["v\n3.1\n", "V\n" + "".join(f"{n}.5\n" for n in range(between)) + "3.10\n"])
    assert {("3.1",), ("3.10",)} <= set(table.rows())


def test_a_file_with_only_markers_takes_the_type_of_the_others(table):
    load_files(table, ["n,s,m\nNA,NA,NA\n", "n,s,m\n1,US,\n", "n,s,m\nnull,DE,NA\n"])
    assert set(table.rows()) == {(None, "NA", "NA"), (1, "US", None), (None, "DE", "NA")}


def test_a_stop_among_several_files_says_where_to_go_on(table):
    table.create("n INT PRIMARY KEY")
    with pytest.raises(LoadError, match=r"(?s)part1: .* has no column m.*Nothing was stored"):
        load_files(table, ["n\n1\n", "m\n2\n"])
    with pytest.raises(LoadError, match=r"(?s)part1: record 2: UNIQUE.*only \S*part1 \S*part2, give --from-line 2"):
        load_files(table, ["n\n1\n", '[{"n": 2}, {"n": 1}, {"n": 3}]', "n\n4\n"])
    load_files(table, ['[{"n": 2}, {"n": 1}, {"n": 3}]', "n\n4\n"], from_line=3)
    assert table.rows() == [(1,), (2,), (3,), (4,)]


def load_folder(table, folder, **options):
    paths = sorted(str(path) for path in folder.rglob("*") if path.is_file())
    Loader(table.db, paths, Target(table.name), Options(**options), False, table.notes.append, lambda *_: None).run()


@pytest.mark.parametrize("options", ["FORMAT parquet", "FORMAT csv", "FORMAT parquet, WRITE_PARTITION_COLUMNS"])
def test_the_folders_of_duckdb_give_columns(table, tmp_path, options):
    rows = [(1, 2019, "01", "a/b=c 100%+é", 1.5), (2, None, "10", None, 2.0), (3, -5, "10", "NA", None)]
    with duckdb.connect() as duck:
        duck.execute("CREATE TABLE t (n INT, year INT, month TEXT, city TEXT, x DOUBLE)")
        duck.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", rows)
        duck.execute(f"COPY t TO '{tmp_path}/out' ({options}, PARTITION_BY (year, month, city, x))")
    for _ in "new", "existing":
        load_folder(table, tmp_path)
        assert repr(table.rows()) == repr(rows)
        table.db.execute(f"DELETE FROM {table.name}")
    records = inputs.from_files([f"{tmp_path}/**/*"]).read(False)
    assert sorted(tuple(record.values()) for _, record in records) == rows


def test_a_folder_goes_by_name_into_an_existing_table(table, tmp_path):
    (folder := tmp_path / "month=01").mkdir()
    (folder / "part").write_text("7,8\n")
    table.create("a INT, b INT")
    with pytest.raises(LoadError, match=r"no column month.*--only-cells"):
        load_folder(table, folder, header=False)
    load_folder(table, folder, header=False, only_cells=True)
    assert table.rows() == [(7, 8)]
    table.name += "_narrow"
    table.create("month TEXT, a INT")
    with pytest.raises(LoadError, match=r"has 2 columns, and \w+ has 1 besides those that folders give"):
        load_folder(table, folder, header=False)
    table.name += "_by_month"
    table.create("Month INT, a INT, b INT")
    with pytest.raises(LoadError, match=r"'01' in column month would become 1.*--type month=integer"):
        load_folder(table, folder, header=False)
    load_folder(table, folder, header=False, types={"month": "integer"})
    assert table.rows() == [(1, 7, 8)]


def test_the_slices_of_a_frame_keep_their_index(table, tmp_path):
    frame = pandas.DataFrame({"n": [5, 6, 7]})
    frame[:2].to_parquet(tmp_path / "a")
    frame[2:].to_parquet(tmp_path / "b")
    load_folder(table, tmp_path)
    assert table.rows() == [(5, 0), (6, 1), (7, 2)]


def test_a_first_row_is_not_lost_as_a_header_or_a_title(table):
    table.create("item TEXT, shop TEXT, city TEXT")
    text, names = "jam,Coop,Bern\ntea,Aldi,Ulm\n", ["item", "shop", "city"]
    assert "--no-header" in table.fail(text)
    assert "--no-header or --header" in table.fail(text, columns=names)
    assert "--skip 0" in table.fail("ale,,\n" + text, header=False)
    table.load("ale,,\n" + text, header=False, skip=0)
    table.load("Item,Laden,Ort\nzest,Spar,Graz\n", columns=names)
    assert [row[0] for row in table.rows()] == ["ale", "jam", "tea", "zest"]


def test_a_column_declared_for_numbers_merges_spellings_as_sqlite_does(table):
    table.create("v REAL")
    table.load("v\n3.1\n3.10\n")
    assert table.rows() == [(3.1,), (3.1,)] and "stored alike" in table.notes[0]
    assert "'007' in column v would become 7" in table.fail("v\n7\n007\n")


def test_a_folder_that_is_not_utf_8_is_refused(table, tmp_path):
    table.path = tmp_path / "city=Z%FCrich" / "part"
    table.path.parent.mkdir()
    assert "not UTF-8" in table.fail("n\n1\n")


def test_a_folder_is_no_file(tmp_path):
    with pytest.raises(p2node.DataError, match=r"is a folder.*glob"):
        list(inputs.from_files([str(tmp_path)]).read(False))


def test_a_job_refuses_a_name_that_would_mislead(tmp_path):
    with pytest.raises(p2node.ProgrammingError, match=r"no \.parquet files"):
        results.check(tmp_path / "out.parquet")


def test_a_job_reads_a_glob(tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n")
    (tmp_path / "b.json").write_text('[{"N": 2.5, "s": "x"}]')
    records = [record for _, record in inputs.from_files([f"{tmp_path}/*"]).read(False)]
    assert records == [{"n": 1.0, "s": None}, {"n": 2.5, "s": "x"}]
    with pytest.raises(p2node.DataError, match="no file matches"):
        list(inputs.from_files([f"{tmp_path}/*.parquet"]).read(False))


def test_files_of_several_formats(table):
    rows = pyarrow.table({"n": [1], "b": [b"\0"]})
    paths = [str(table.path.with_name(name)) for name in ("parquet", "file", "stream", "xlsx")]
    pyarrow.parquet.write_table(rows, paths[0])
    for path, new in (paths[1], pyarrow.ipc.new_file), (paths[2], pyarrow.ipc.new_stream):
        with new(path, rows.schema) as writer:
            writer.write_table(rows)
    book = openpyxl.Workbook()
    for row in ["N"], ["007"]:
        book.active.append(row)
    book.save(paths[3])
    Loader(table.db, paths, Target(table.name), Options(), False, table.notes.append, lambda *_: None).run()
    assert table.rows() == [(1, b"\0")] * 3 + [("007", None)]
