"""What the CSV writer writes is read back exactly, and other tools' files are read as before."""

import csv
import io
import math
import random

import pytest

from p2node._exporting.csv_text import as_csv
from p2node._loading.conversion import SQLITE_NUMBER, Type

TEXTS = [
    *("", " ", "\t", "NA", "NULL", " nan ", "\\N", "\\x", "\\x00", "inf", "a", "b", "# c", "sep=;", "{", "é", "\x1a"),
    *(
        "1",
        "007",
        "-5",
        "1.50",
        "1e3",
        "1,234",
        "'1,5",
        "1,234,567",
        "2,05",
        "1.234,5",
        "a,b",
        "a;b",
        "a|b",
        '"',
        'x,""',
    ),
    *("=1+1", "'=1", "''@x", "'", "-", "+49 30", " =A1", "=SUM(1,2)", "-1,5", "\n", "\r", "x\r\ny", "\0", "a\0b"),
]
INTEGERS = [0, 1, -7, 1000, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 1.0, 0.1 + 0.2, 1.234, 1e300, 5e-324, 1e16, 1.2345678901234568e17, math.inf, -math.inf]
BLOBS = [b"", b"\0\xff"]
NO_NUMBERS = [text for text in TEXTS if not SQLITE_NUMBER.fullmatch(text)]
HOLDS = {
    Type.INTEGER: [*INTEGERS * 3, 0.5, math.inf, *BLOBS, *NO_NUMBERS],
    Type.REAL: [*FLOATS * 3, *BLOBS, *NO_NUMBERS],
    Type.TEXT: TEXTS + BLOBS,
    Type.ANY: TEXTS + INTEGERS * 3 + FLOATS * 3 + BLOBS,
}


@pytest.mark.parametrize("seed", range(8))
def test_a_table_comes_back_exactly(read, seed):
    rng = random.Random(seed)
    for _ in range(60):
        names = rng.sample(["a", "b", "=c", "# d", "e;f", "{g"], rng.randint(1, 3))
        types = {name: rng.choice(list(HOLDS)) for name in names}
        pools = [[None, *rng.sample(HOLDS[kind], 3)] for kind in types.values()]
        rows = [tuple(map(rng.choice, pools)) for _ in range(rng.randrange(8))]
        raw = rng.random() < 0.2
        declared = [kind.declaration for kind in types.values()]
        text = "".join(as_csv(names, [rows[:3], rows[3:]], declared=declared, separator=rng.choice(",\t"), raw=raw))
        result = read(text, adopted=types, raw=raw)
        assert (result.names, repr(result.rows), result.bad) == (names, repr(rows), {}), text


def test_text_among_numbers_comes_back(read):
    for rows in [("abc",)], [("1,234",)], [*[("abc",)] * 600, (1,), ("",), ("NA",), ("1,5",), ("inf",), (None,)]:
        assert read("".join(as_csv(["n"], [rows], declared=["INT"])), adopted={"n": Type.INTEGER}).rows == rows
    assert list(read('n\n"1"\n"abc"\n', adopted={"n": Type.INTEGER}).bad) == [3]
    long = [("x" * 100_000,), ("",), ("y" * 200_000,), (1,)]
    assert read("".join(as_csv(["n"], [long])), adopted={"n": Type.ANY}).rows == long
    assert read('n\nabc\n"1,5"\n2.5\n', adopted={"n": Type.REAL}, types={"n": "text"}).rows == [
        ("abc",),
        ("1,5",),
        (2.5,),
    ]


def test_a_new_table_gets_the_types_back(read):
    rows = [(1, 0.5, "12", b"\0"), (None, None, None, None), (2, math.inf, "", b"")]
    result = read("".join(as_csv("nxsb", [rows])))
    assert (result.types, result.rows) == (["integer", "real", "text", "blob"], rows)


@pytest.mark.parametrize("raw", [False, True])
def test_formulas_get_an_apostrophe_and_one_note(raw):
    calls, mark = [], "" if raw else "'"
    text = "".join(as_csv(["=a", "b"], [[("@x", -5), ("\t=1", "-5")]], raw=raw, on_formula=lambda: calls.append(1)))
    assert list(csv.reader(io.StringIO(text))) == [[mark + "=a", "b"], [mark + "@x", "-5"], [mark + "\t=1", "-5"]]
    assert len(calls) == (not raw)


@pytest.mark.parametrize(
    "content",
    [
        '"n","s"\n"1",""\n"","\'=x"\n"2","y"\n"",""\n',
        'n,s\n"1",""\n"","\'=x"\n"2","y"\n',
        '"n","s"\n1,""\nNA,"\'=x"\n2,"y"\n',
        "n,s\n1,\n,'=x\n2,y\n,\n,\n",
    ],
)
def test_files_of_other_tools_read_as_people_expect(read, content):
    rows = [(1, None), (None, "'=x"), (2, "y")]
    assert read(content).rows == read(content, adopted={"n": Type.INTEGER, "s": Type.TEXT}).rows == rows


def test_an_apostrophe_goes_only_with_a_note(read):
    content = 's\n"\'=SUM(1,2)"\n'
    assert "--raw" in read(content).notes[0] and read(content, raw=True).rows == [("'=SUM(1,2)",)]
