import datetime
import gzip
import io
import json
import os
import random
import subprocess
import sys
import zipfile
from decimal import Decimal

import duckdb
import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from p2node._errors import NotSupportedError
from p2node._loading import workbook
from p2node._loading.conversion import Type
from p2node._loading.reader import Reader
from p2node._loading.records import InputError, Options

OBJECTS = [{"zip": "00420", "city": "Zürich", "price": 1.5}, {"zip": "10001", "city": 'a]},"\n', "price": None}]
ROWS = [tuple(each.values()) for each in OBJECTS]
LONG = "12345678901234567890.120"


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def parquet(table, **options):
    return written(lambda file: pq.write_table(table, file, **options))


def arrow(table, new=pa.ipc.new_file):
    def write(file):
        with new(file, table.schema) as writer:
            writer.write_table(table, 1000)

    return written(write)


def xlsx(hidden=(), **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    return written(book.save)


def zipped(members):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return written(write)


SAMPLES = {
    "array": json.dumps(OBJECTS).encode(),
    "pretty": json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "utf-16": json.dumps(OBJECTS, indent=1).encode("utf-16"),
    "objects": "\n".join(json.dumps(each, indent=2) for each in OBJECTS).encode(),
    "parquet": parquet(pa.Table.from_pylist(OBJECTS)),
    "arrow": arrow(pa.Table.from_pylist(OBJECTS)),
    "stream": arrow(pa.Table.from_pylist(OBJECTS), pa.ipc.new_stream),
    "xlsx": xlsx(one=[list(OBJECTS[0]), *ROWS]),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: zipped({"a": content})])
def test_a_format_is_told_by_its_content(read, name, pack):
    result = read(pack(SAMPLES[name]))
    assert (result.names, result.types, result.rows) == (list(OBJECTS[0]), ["text", "text", "real"], ROWS)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_format_comes_through_a_pipe(name):
    outlet, inlet = os.pipe()
    os.write(inlet, SAMPLES[name])
    os.close(inlet)
    with open(outlet, "rb"), Reader(f"/dev/fd/{outlet}", Options(), print) as reader:
        reader.settle()
        assert [row for batch in reader.batches() for row in batch.rows] == ROWS


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_that_is_cut_short_is_refused(read, name):
    for missing in 11, 30, len(SAMPLES[name]) // 3:
        with pytest.raises(InputError, match=r"cut short|not JSON|not utf-16"):
            read(SAMPLES[name][:-missing])


@pytest.mark.parametrize("seed", range(20))
def test_an_array_reads_alike_wherever_its_blocks_end(read, tiny_sample, seed):
    rng = random.Random(seed)
    texts = ["", "é😀", '"]},\\', "x" * 200]
    objects = [{"n": rng.getrandbits(60), "x": rng.random() * 1e-9, "s": rng.choice(texts)} for _ in range(30)]
    result = read(json.dumps(objects, indent=rng.choice([None, 0, 3]), ensure_ascii=seed % 2))
    assert result.rows == [tuple(each.values()) for each in objects] and result.lines == list(range(1, 31))


def test_a_stream_that_is_cut_between_batches_is_refused(read):
    whole = arrow(pa.table({"n": [1, 2]}), pa.ipc.new_stream)
    with pytest.raises(InputError, match=r"cut short.*after row 2"):
        read(whole[:-8])


def test_an_array_has_bad_rows_and_ranges_by_record(read):
    content = '[{"a": 1}, 7, {"a": 1, "a": 2}, {}, {"a": 5}]'
    assert (read(content).rows, list(read(content).bad)) == ([(1,), (None,), (5,)], [2, 3])
    assert read(content, from_line=4, to_line=4).rows == [(None,)]
    with pytest.raises(InputError, match="line 2, near record 1, is not JSON: a comma"):
        read('[{"a": 1}\n{"a": 2}]')


def test_an_array_inside_an_object_is_one_value(read):
    result = read(json.dumps({"data": [{"a": 1}, {"a": 2}]}, indent=2))
    assert result.rows == [('[{"a":1},{"a":2}]',)] and "whole array" in result.notes[0]


def test_brackets_in_a_header_are_not_json(read):
    assert read("[id],[name]\n1,a\n").rows == [(1, "a")]


def test_json_numbers_keep_their_digits(read):
    result = read(f'[{{"long": {LONG}, "in": [{LONG}, 1e-999], "price": 3.10, "b": {{"bytes": "00"}}, "i": -9e999}}]')
    assert result.rows == [(LONG, f"[{LONG},1E-999]", 3.1, b"\0", float("-inf"))]
    assert read('{"v": 3.10}', adopted={"v": Type.TEXT}).rows == [("3.10",)]


def test_keys_in_two_cases(read, tiny_sample):
    result = read('{"CODE": 1}\n{"code": 2}\n' * 9 + '{"code": 3, "CODE": 3}\n{"code": 4, "CODE": 5}')
    assert result.names == ["CODE"] and result.rows == [(1,), (2,)] * 9 + [(3,)]
    assert "one column, but have different values" in result.bad[20]
    assert read('{"t": 1, "T": 2}').rows == [(1, 2)]


NANOSECONDS = pa.array([1_700_000_000_000_000_001], pa.timestamp("ns"))
VALUES = [
    (pa.array([Decimal("19.90")], pa.decimal128(38, 2)), 19.9),
    (pa.array([Decimal(LONG)]), LONG),
    (pa.array([Decimal(2**62)]), 2**62),
    (pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
    (pa.array([0.1], pa.float32()), 0.10000000149011612),
    (pa.array([float("nan")]), None),
    (pa.array([True]), 1),
    (pa.array([b""]), b""),
    (pa.array(["NA"]).dictionary_encode(), "NA"),
    (NANOSECONDS, "2023-11-14 22:13:20.000000001"),
    (pa.array([1_700_000_000_500_000], pa.timestamp("us", "Asia/Tokyo")), "2023-11-14 22:13:20.500+00:00"),
    (pa.array([0], pa.timestamp("ms")), "1970-01-01 00:00:00"),
    (pa.array([datetime.date(1, 1, 1)]), "0001-01-01"),
    (pa.array([1], pa.time64("ns")), "00:00:00.000000001"),
    (pa.array([-90_000_000_001], pa.duration("ns")), "-PT90.000000001S"),
    (pa.array([bytes(16)], pa.uuid()), "00000000-0000-0000-0000-000000000000"),
    (pa.StructArray.from_arrays([NANOSECONDS], ["at"]), '{"at":"2023-11-14 22:13:20.000000001"}'),
    (
        pa.array([{"d": [Decimal(LONG), None], "b": b"\xff", "x": float("inf")}]),
        f'{{"d":[{LONG},null],"b":{{"bytes":"ff"}},"x":9e999}}',
    ),
    (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.duration("s"))), '{"a":"PT1S"}'),
    (pa.array([[(1, 2), (1, 3)]], pa.map_(pa.int8(), pa.int8())), "[[1,2],[1,3]]"),
    (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), "[1,2]"),
]


@pytest.mark.parametrize("write", [parquet, arrow])
@pytest.mark.parametrize(("array", "value"), VALUES, ids=[str(array.type) for array, _ in VALUES])
def test_an_arrow_value_is_kept(read, write, array, value):
    rows = read(write(pa.table({"v": array.take([0, None, 0])}))).rows
    assert repr(rows) == repr([(value,), (None,), (value,)])


@pytest.mark.parametrize("nested", [False, True])
def test_the_timestamps_of_spark_keep_their_range_or_their_nanoseconds(read, nested):
    far = pa.array([datetime.datetime(9999, 12, 31)])
    for array, text in (far, "9999-12-31 00:00:00"), (NANOSECONDS, "2023-11-14 22:13:20.000000001"):
        table = pa.table({"v": pa.StructArray.from_arrays([array], ["at"]) if nested else array})
        assert text in read(parquet(table, use_deprecated_int96_timestamps=True)).rows[0][0]
    many = pa.array([datetime.datetime(1 + n, 2, 3, microsecond=n) for n in range(9999)])
    rows = read(parquet(pa.table({"v": many}), use_deprecated_int96_timestamps=True)).rows
    assert [datetime.datetime.fromisoformat(text) for (text,) in rows] == many.to_pylist()
    with pytest.raises(InputError, match="cannot read both"):
        read(parquet(pa.table({"far": far, "fine": NANOSECONDS}), use_deprecated_int96_timestamps=True))


@pytest.mark.parametrize(("kind", "bits"), [(pa.date32(), 31), (pa.timestamp("us"), 63), (pa.timestamp("ns"), 63)])
def test_infinite_dates(read, kind, bits):
    table = pa.table({"v": pa.array([2**bits - 1, None, 1 - 2**bits], kind)})
    assert read(parquet(table)).rows == [("infinity",), (None,), ("-infinity",)]


def test_a_date_that_cannot_be_read_stops_the_load(read):
    with pytest.raises(InputError, match="too far off"):
        read(parquet(pa.table({"v": pa.array([2**30], pa.date32())})))
    with pytest.raises(InputError, match="row 3 has a date before 1900"):
        read(xlsx(one=[[None, "at"], [None, datetime.time(0)], [None, datetime.datetime(1850, 5, 1, 12, 30)]]))
    assert read(xlsx(one=[["n", "at"], [-1, datetime.time(0)]])).rows == [(-1, "00:00:00")]


def test_the_categories_of_polars(read):
    array = pa.DictionaryArray.from_arrays(pa.array([1, None], pa.uint32()), pa.array(["a", "b"], pa.string_view()))
    assert read(arrow(pa.table({"v": array}))).rows == [("b",), (None,)]


@pytest.mark.parametrize("write", [parquet, arrow, lambda table: arrow(table, pa.ipc.new_stream)])
@pytest.mark.parametrize(
    ("index", "name"),
    [
        (pandas.RangeIndex(5000), None),
        (pandas.RangeIndex(5000, name="id"), "id"),
        (pandas.RangeIndex(5000, name="v"), "__index_level_0__"),
        (pandas.RangeIndex(10_000, 0, -2), "__index_level_0__"),
    ],
)
def test_a_range_index_is_a_column_unless_it_is_the_default(read, write, index, name):
    content = write(pa.Table.from_pandas(pandas.DataFrame({"v": 1}, index)))
    result = read(content)
    assert (result.names, result.rows) == ((["v", name], [(1, n) for n in index]) if name else (["v"], [(1,)] * 5000))
    assert read(content, only_cells=True).names == ["v"]


def test_the_index_of_another_frame_is_not_used(read):
    whole = pa.Table.from_pandas(pandas.DataFrame({"v": 1}, pandas.RangeIndex(3, name="id")))
    for table in whole.slice(1), pa.concat_tables([whole, whole]):
        assert read(parquet(table)).names == read(arrow(table)).names == ["v"]
        with pytest.raises(InputError, match=r"another number of rows.*--only-cells"):
            read(arrow(table, pa.ipc.new_stream))


def test_the_periods_of_pandas(read, monkeypatch):
    periods = {"M": "2024-01", "Q-MAR": "1969Q4", "W": "2024-01-01/2024-01-07", "h": "1970-01-01 00:00"}
    frame = pandas.DataFrame({freq: pandas.PeriodIndex([text, None], freq=freq) for freq, text in periods.items()})
    content = written(frame.to_parquet)
    assert read(content).rows == [tuple(periods.values()), (None,) * 4] and read(content).types == ["text"] * 4
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match=r"column M has periods.*--type M=integer"):
        read(content)
    assert read(content, types=dict.fromkeys(periods, "integer")).rows[0][0] == 648


def test_the_intervals_of_duckdb(read, tmp_path):
    def copied(cell):
        duckdb.sql(f"COPY (SELECT unnest([{cell}, NULL]) AS v) TO '{tmp_path}/v.parquet'")
        return (tmp_path / "v.parquet").read_bytes()

    result = read(copied("INTERVAL '14 months 3 days 1000 hours 0.5 seconds'"))
    assert result.rows == [("P14M3DT3600000.5S",), (None,)] and result.types == ["text"]
    with pytest.raises(InputError, match="nested intervals"):
        read(copied("[INTERVAL 1 DAY]"))


def test_a_large_integer_beside_a_fraction_keeps_its_digits(read):
    assert repr(read(json.dumps([{"n": 2**62}, {"n": 1.5}])).rows) == repr([(2**62,), (1.5,)])


def test_a_decimal_is_not_rounded_for_an_existing_column(read):
    content = parquet(pa.table({"v": [Decimal(LONG), Decimal("1.500")]}))
    result = read(content, adopted={"v": Type.REAL})
    assert result.rows == [(1.5,)] and "--type v=real" in result.bad[1]
    assert read(content, adopted={"v": Type.TEXT}).rows == [(LONG,), ("1.500",)]
    assert read(content, types={"v": "real"}).rows == [(float(LONG),), (1.5,)]


def test_a_schema_gives_types_without_rows(read):
    table = pa.schema({"n": pa.int8(), "b": pa.binary(), "l": pa.list_(pa.binary())}).empty_table()
    assert read(parquet(table)).types == ["integer", "blob", "text"]


def test_a_missing_pyarrow_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(NotSupportedError, match=r"p2node\[arrow\]"):
        read(SAMPLES["parquet"])


def test_the_cells_of_a_sheet(read):
    at, header = datetime.datetime(2024, 1, 31, 12, 30), [None, "n", "at", "time", "span", "x"]
    first = [None, 1, at, at.time(), datetime.timedelta(hours=36), "#DIV/0!"]
    content = xlsx(one=[["Prices"], [], header, first, [], header, [None, "#N/A", at.date(), None, None, "=1+1"]])
    with pytest.raises(InputError, match=r"no saved result.*--null ''"):
        read(content)
    result = read(content, nulls=frozenset({""}))
    assert result.names == header[1:] and result.lines == [4, 7] and result.types[0] == "integer"
    assert result.rows == [
        (1, "2024-01-31 12:30:00", "12:30:00", "PT129600S", "#DIV/0!"),
        (None, "2024-01-31", None, None, None),
    ]
    assert all(any(text in note for note in result.notes) for text in ("title row", "#DIV/0!"))


def test_figures_that_a_sheet_has_as_text(read):
    content = xlsx(one=[["item", "price"], ["tea", "1.234,5"]])
    assert read(content).rows == [("tea", "1.234,5")] and "as text" in read(content).notes[0]
    assert read(content, types={"price": "real"}, decimal=",").rows == [("tea", 1234.5)]


def test_no_sheet_is_left_out_in_silence(read):
    sheets = {"empty": [], "one": [["a"], [1]], "two": [["a"], [2]]}
    with pytest.raises(InputError, match=r"'one', 'two'.*--sheet"):
        read(xlsx(**sheets))
    assert read(xlsx(**sheets), sheet="TWO").rows == read(xlsx(**sheets), sheet="3").rows == [(2,)]
    result = read(xlsx(hidden=["one"], **sheets))
    assert result.rows == [(2,)] and "hidden: 'one'" in result.notes[0]


def test_an_opendocument_sheet(read):
    cells = [
        '<table:table-cell office:value-type="string"><text:p>day</text:p></table:table-cell>',
        '<table:table-cell office:value-type="date" office:date-value="2024-01-31"/>',
    ]
    rows = "".join(f"<table:table-row>{cell}</table:table-row>" for cell in cells)
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<office:spreadsheet><table:table table:name="s">{rows}</table:table></office:spreadsheet>',
    }
    assert read(zipped(members)).rows == [("2024-01-31",)]


def test_the_limits_of_a_workbook(read, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    with pytest.raises(InputError, match=r"limit.*stray cells"):
        read(written(book.save))
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(SAMPLES["xlsx"])


PEAK = """
import sys, tracemalloc, pyarrow
from p2node._loading import columnar, reader, records
reader.SAMPLE_CHARACTERS = 2**16
tracemalloc.start()
for path in sys.argv[1:]:
    tracemalloc.reset_peak()
    with reader.Reader(path, records.Options(), print) as opened:
        opened.settle()
        held = max(pyarrow.total_allocated_bytes() for _ in opened.batches())
    print(tracemalloc.get_traced_memory()[1] + held)
"""


def test_ten_times_the_rows_need_the_same_memory(tmp_path):
    writers = [
        lambda table: json.dumps(table.to_pylist()).encode(),
        lambda table: parquet(table, use_dictionary=False, data_page_size=2**16, write_batch_size=64),
        arrow,
        lambda table: arrow(table, pa.ipc.new_stream),
    ]
    tables = [pa.table({"s": [random.randbytes(500).hex() for _ in range(rows)]}) for rows in (2000, 20_000)]
    paths = [tmp_path / str(number) for number in range(2 * len(writers))]
    for number, path in enumerate(paths):
        path.write_bytes(writers[number // 2](tables[number % 2]))
    peaks = list(map(int, subprocess.check_output([sys.executable, "-c", PEAK, *paths]).split()))
    assert all(large < small + 2**21 for small, large in zip(peaks[::2], peaks[1::2], strict=True)), peaks
