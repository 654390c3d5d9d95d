import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile

import pytest

from p2node._loading import source
from p2node._loading.conversion import Type
from p2node._loading.names import table_name
from p2node._loading.reader import SampleMisled
from p2node._loading.records import InputError

CLEAN = 'zip,city,price\n00420,Zürich,1234.5\n10001,"New, ""York""",\n'
ROWS = [("00420", "Zürich", 1234.5), ("10001", 'New, "York"', None)]
GERMAN = 'zip;city;price\n00420;Zürich;1.234,5\n10001;"New, ""York""";NA\n'
TABBED = 'zip\tcity\tprice\r\n00420\tZürich\t1234.5\r\n10001\tNew, "York"\t\r\n'


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


SAVED_AS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a",
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "cp1252": CLEAN.encode("cp1252"),
    "utf-16": TABBED.encode("utf-16"),
    "utf-16 without a mark": TABBED.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "german": GERMAN,
    "declared": "sep=;\n" + GERMAN,
    "thousands": CLEAN.replace("1234.5", '"1,234.50"'),
    "bars": TABBED.replace("\t", "|"),
    "spaced": 'zip, city, price\n00420, Zürich, 1234.5\n10001, "New, ""York""", \n',
    "title": "Price list 2024\n\n" + CLEAN + ",,\n\n",
    "padded titles": "Prices,,\nMade by,Ann,\n,,\n" + CLEAN,
    "title with a comma": "Prices, in euros\n" + GERMAN,
    "comments": "# made by a tool, version 2, on Monday, by Ann\n" + CLEAN,
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n\n , ,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "separator after the header only": CLEAN.replace("price", "price,"),
    "separator after the rows only": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "repeated header": CLEAN.replace("\n10001", "\nzip,city,price\n10001"),
    "odd header": CLEAN.replace("zip,city", '" zip\u200b","city\n"'),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped({"a/": "", "a/b.csv": CLEAN, "__MACOSX/a/._b.csv": "x"}),
    "json": '{"zip": "00420", "city": "Zürich", "price": 1234.5}\n\n{"city": "New, \\"York\\"", "zip": "10001"}',
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, how):
    result = read(SAVED_AS[how])
    assert (result.names, result.rows, result.bad) == (["zip", "city", "price"], ROWS, {})


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1|-2| 3 |+4|NA|", [1, -2, 3, 4, None, None]),
        ("1|2.5|.5|1e3|1.5E-3|\u22121|n/a", [1.0, 2.5, 0.5, 1000.0, 0.0015, -1.0, None]),
        ("0.30000000000000004|1.000000000000000056e-01", [0.1 + 0.2, 0.1]),
        ("9007199254740993|1", [2**53 + 1, 1]),
        ("1,234,567|1'000|12", [1234567, 1000, 12]),
        ("NA|US|", ["NA", "US", None]),
        ("NA", ["NA"]),
        *(
            (f"1|{cell}", ["1", cell])
            for cell in [
                *("007", "-01", "00.5", "+4930123456", "2310009E13", "1e999", "1e-999", "1_000", "\u0663", "inf"),
                *("1234567890123456789", "9" * 5000, "0.12345678901234567890123", "192.168.100.200", "1.", "-"),
            ]
        ),
        ("0.5|9007199254740993", ["0.5", "9007199254740993"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_column_holds_numbers_only_if_nothing_is_lost(read, cells, values):
    result = read("k\tv\n" + "".join(f"k\t{cell}\n" for cell in cells.split("|")))
    assert repr([row[1] for row in result.rows]) == repr(values)


@pytest.mark.parametrize(
    ("content", "message", "options", "rows"),
    [
        ("a;b\nx;1.234\n", r"line 2: '1.234' in column b .* --decimal", {"decimal": ","}, [("x", 1234)]),
        ('a,b\nx,"1,234"\n', "--decimal . for 1234, --decimal , for 1.234", {"decimal": "."}, [("x", 1234)]),
        ("a;b\nx;1.234\n", "--type", {"types": {"B": "text"}}, [("x", "1.234")]),
        ("tea,3\njam,4\n", "line 1 looks like data.*--no-header", {"header": False}, [("tea", 3), ("jam", 4)]),
        ("land,2024\nx,4\n", "--header", {"header": True}, [("x", 4)]),
        ("name\nLee, Ann\nWu, Bo\n", "--separator none", {"separator": ""}, [("Lee, Ann",), ("Wu, Bo",)]),
        ("name\nfirst,last\nBo,Wu\n", "--skip 1", {"skip": 1}, [("Bo", "Wu")]),
        ("a\nМосква\n".encode("cp1251"), "not UTF-8.*--encoding", {"encoding": "cp1251"}, [("Москва",)]),  # noqa: RUF001
        ('a,b\n"x,1\ny,2\n', "line 2: a quote is never closed.*--quote none", {"quote": ""}, [('"x', 1), ("y", 2)]),
    ],
)
def test_an_ambiguity_is_named_with_the_flag_that_settles_it(read, content, message, options, rows):
    with pytest.raises(InputError, match=message):
        read(content)
    assert read(content, **options).rows == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "nothing to load"),
        (",,\n\n", "nothing to load"),
        (b"a\n\xc3\xa9\n\xe9\n", "line 3: the bytes e9 are not utf-8"),
        (b"a,b\n1,2\n3,\0\n", "line 3 has a NUL"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot unpack"),
        (zipped({"a.csv": CLEAN})[:-9], "cannot unpack"),
        (zipped({"a.csv": "", "b.csv": ""}), "holds 2 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_says_why(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_titles_are_told_from_sparse_rows(read):
    assert read("a,,c\nx,,\nx,y,z\nx,y,z\n").names == ["a", "c2", "c"]
    assert read("Report\n\namount\n1\n2\n3\n").rows == [(1,), (2,), (3,)]
    assert read("# Exported today\nname\n\nAnn\n").rows == [("Ann",)]


def test_names(read):
    assert read("a,A,,a_2,Unit  Price\nv,w,x,y,z\n").names == ["a", "A_3", "c3", "a_2", "Unit Price"]
    assert read(",x\n0,5\n1,6\n").names == ["c1", "x"]
    assert read("land,2022,2023,2024\nx,1,2,3\n").names == ["land", "2022", "2023", "2024"]
    assert read("1,2\n", header=False, columns=["x", "y"]).names == ["x", "y"]
    assert [table_name(path) for path in ("x/My list (2).CSV.gz", "a.b.tsv", "-")] == ["My_list_2", "a_b", ""]


def test_guesses_and_oddities_are_noted(read):
    notes = read("Café\n\na,b,c\nx,1,$5\ny,2,$6\nz,oops,$7\nTotal,3,$18\n".encode("cp1252")).notes
    expected = ["cp1252. If 'Café'", "1 title row", "'oops' in line 6", "'$5' in line 4", "--to-line 6"]
    assert len(notes) == len(expected) and all(part in note for part, note in zip(expected, notes, strict=True))
    assert read(CLEAN).notes == []


def test_bad_rows_have_their_lines(read):
    content = 'a,b\n"x\n\ny",1\nshort\nz,2,3\n"q"r,4\nw,5\n'
    result = read(content)
    assert (result.lines, result.rows) == ([2, 8], [("x\n\ny", 1), ("w", 5)])
    assert "--pad" in result.bad[5] and "3 cells" in result.bad[6] and "quote" in result.bad[7]
    assert read(content, pad=True, from_line=3, to_line=5).rows == [("short", None)]


def test_a_declared_type_takes_only_what_fits(read):
    content = "a,b\nx,1.5\nx,007\nx,abc\nx,-\n"
    result = read(content, adopted={"b": Type.REAL})
    assert result.rows == [("x", 1.5)] and "--type b=integer" in result.bad[3] and "--null" in result.bad[4]
    result = read(content, types={"b": "integer"}, nulls=frozenset("-"))
    assert result.rows == [("x", 7), ("x", None)] and list(result.bad) == [2, 4]
    result = read(content, adopted={"b": Type.NUMERIC})
    assert result.rows == [("x", 1.5), ("x", "abc"), ("x", "-")] and list(result.bad) == [3]


def test_json_values_keep_their_kind(read):
    good = '{"n": 1, "mixed": 1, "nested": {"é": [1]}, "flag": true, "long": 123456789012345678901, "s": ""}\n'
    bad = ['{"n": 1,', "[1]", '{"n": 1, "n": 2}', '{"s": "\\ud800"}', '{"n": 1e999}', '{"n":' * 9999]
    result = read(good + '{"n": NaN, "mixed": "1"}\n' + "\n".join(bad))
    assert result.types == ["integer", "any", "text", "integer", "text", "text"]
    assert result.rows == [(1, 1, '{"é":[1]}', 1, "123456789012345678901", ""), (None, "1", None, None, None, None)]
    assert list(result.bad) == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("start", "late", "row", "problem"),
    [
        ("a,b\n" + "x,10001\n" * 50, "x,00420", ("x", "00420"), "--type b=text"),
        ("a,b\n" + "x,10001\n" * 50, "x,abc", ("x", "abc"), "not a number"),
        ("a,b\n" + "x,0.5\n" * 50, "x,9007199254740993", ("x", "9007199254740993"), "more digits"),
        ("a;b\n" + "x;1\n" * 50, "x;1,5", ("x", 1.5), None),
        ("a,b\n" + "x,\n" * 50, "x,7", ("x", 7), None),
        ("a,b,\n" + "x,1,\n" * 50, "x,1,y", ("x", 1, "y"), "cell 3 has no column"),
        ('{"a": 1}\n' * 51, '{"b": 2}', (None, 2), "the key 'b' has no column"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_cell_that_the_sample_did_not_foresee_is_kept_or_reported(read, tiny_sample, start, late, row, problem):
    with pytest.raises(SampleMisled):
        read(start + late, can_start_again=True)
    assert read(start + late, surveys_all=True).rows[-1] == row
    streamed = read(start + late)
    assert problem in streamed.bad[52] if problem else streamed.rows[-1] == row


@pytest.mark.parametrize(("word", "encoding"), [("Иван", "cp1251"), ("東京都", "shift-jis"), ("Αθήνα", "cp1253")])
def test_one_word_in_another_script_asks_for_the_encoding(read, word, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read(("a,b\n" + "x,1\n" * 3000 + f"{word},2\n").encode(encoding))


def test_the_first_accent_may_come_late(read, tiny_sample):
    assert read(("a,b\n" + "x,1\n" * 99 + "é,2\n").encode("cp1252")).rows[-1] == ("é", 2)


@pytest.mark.parametrize("seed", range(60))
def test_what_the_csv_module_writes_comes_back_with_its_lines_wherever_blocks_end(read, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(source, "FIRST_BLOCK_BYTES", rng.randrange(40, 200))
    monkeypatch.setattr(source, "BLOCK_BYTES", rng.randrange(1, 100))
    separator, ending = rng.choice(",;\t|"), rng.choice(["\n", "\r\n"])
    pieces = ["é", "€", "a", " ", "\u2028", "\x0c"] + ['"', ",", ";", "\t", "\n\n", "\r\n"] * (seed % 2)
    rows = [
        (k, "x" + "".join(rng.choices(pieces, k=rng.randrange(6))), rng.choice([None, rng.random(), k / 4]))
        for k in range(100)
    ]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending)
    writer.writerow(["k", "s", "x"])
    lines = []
    for row in rows:
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(row)
    result = read(text.getvalue().encode(rng.choice(["utf-8", "utf-16"])), separator=separator, decimal=".")
    assert (result.rows, result.lines, result.bad) == (rows, lines, {})
