"""No guess changes a value or drops a row of a delimited file."""

import random

import pytest

from p2node._loading import spellings
from p2node._loading.conversion import Type
from p2node._loading.reader import Reader, SampleMisled
from p2node._loading.records import InputError, Options


@pytest.mark.parametrize(
    "cells",
    ["3.1 3.10 3.9", "1 1.0", "1.0 1.00", "1e3 1000", "0 -0", "4 +4", ".5 0.5", "1'000 1000", "1.5e3 15e+2"],
)
def test_cells_that_differ_stay_different(read, cells):
    content = "k,v\n" + "".join(f"k,{cell}\n" for cell in cells.split())
    result = read(content)
    assert [row[1] for row in result.rows] == cells.split() and "--type v=real" in result.notes[0]
    assert len({row[1] for row in read(content, types={"v": "real"}).rows}) < len(cells.split())


def test_prices_and_rounded_measures_are_numbers(read):
    assert read("v\n3.10\n4.5\n12\n 12\n-0.0\n0.0\n").rows == [(3.1,), (4.5,), (12,), (12,), (0,), (0,)]


@pytest.mark.parametrize(
    ("early", "late", "flag"),
    [
        ("3.1", "3.10", "--type v=real"),
        ("3.10", "3.1", "--type v=real"),
        ("1000", "1e3", "--type v=real"),
        ("1", '"2,4"', "--decimal"),
        ("1.5", '"101,102"', "--decimal"),
    ],
)
def test_a_doubt_after_the_sample_starts_again_or_is_a_bad_row(read, tiny_sample, early, late, flag):
    content = f"k,v\nk,{early}\n" + "".join(f"k,{n}\n" for n in range(60)) + f"k,{late}\n"
    with pytest.raises(SampleMisled):
        read(content, can_start_again=True)
    assert read(content, surveys_all=True).rows[-1] == ("k", late.strip('"'))
    assert flag in read(content).bad[63]


@pytest.mark.parametrize("seed", range(60))
def test_a_second_spelling_is_found_however_few_numbers_fit_in_memory(read, tiny_sample, monkeypatch, seed):
    monkeypatch.setattr(spellings, "MEMORY_CELLS", 16)
    rng = random.Random(seed)
    forms = ["{:.0f}", "{:.2f}", "{:g}", "{!r}", "{:.17g}", "{:.3e}"]
    numbers = [n / [1, 100, 20, 7, 7, 10][seed % 6] for n in rng.sample(range(-99, 999), 200)]
    cells = [forms[seed % 6].format(number) for number in numbers]
    for _ in range(seed // 6 % 3):
        cells.insert(rng.randrange(150, 200), rng.choice(forms).format(rng.choice(numbers[20:100])))
    content = "k,v\n" + "".join(f"k,{cell}\n" for cell in cells)
    has_clash = len(set(cells)) > len(set(map(float, cells)))
    assert (read(content, surveys_all=True).types[1] == "text") == has_clash
    streamed = read(content)
    assert bool(streamed.bad) == has_clash
    assert len({row[1] for row in streamed.rows}) == len({cells[line - 2] for line in streamed.lines})


def test_a_declared_type_is_no_guess(read):
    result = read("v\n4.5\n4.50\n", adopted={"v": Type.REAL})
    assert result.rows == [(4.5,), (4.5,)] and "stored alike" in result.notes[0]
    assert read("v\n3.1\n3.10\n", adopted={"v": Type.ANY}).rows == [(3.1,), ("3.10",)]
    assert list(read('k,v\nk,1\nk,"2,4"\nk,"$1,200"\n', adopted={"v": Type.INTEGER}).bad) == [3, 4]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('a,b\n1,1\n2,"2,4"\n', [(1, "1"), (2, "2,4")]),
        ('a,b\n"8,10",1.500\n"9,11",2.250\n', [("8,10", 1.5), ("9,11", 2.25)]),
        ("a\tb\n8,10\t1.500\n", [("8,10", 1.5)]),
        ('a,b\n1,"101,102,103"\n2,"104,105"\n', [(1, "101,102,103"), (2, "104,105")]),
        ('a,b\n"3,05",1.500\n"2,5",1\n', [(3.05, 1.5), (2.5, 1)]),
        ('a,b\n"1,234",0.5\n', [(1234, 0.5)]),
        ("a;b\n1,234;0,5\n", [(1.234, 0.5)]),
        ("a;b\n1.234;1.000,5\n", [(1234, 1000.5)]),
        ("a;b\n1.234;0.5\n", [(1.234, 0.5)]),
        ("a;b;c\n1,5;0.5;192.168.100.200\n", [(1.5, 0.5, "192.168.100.200")]),
    ],
)
def test_each_column_has_its_own_evidence_of_commas_and_points(read, content, rows):
    assert read(content).rows == rows


@pytest.mark.parametrize(
    "content", ["a;b\n1.500;8,10\n", "a;b\n3;0,5\n1,200;2\n", 'a,b\n"104,105",0.5\n', "a\tb\n1.500\t3,05\n"]
)
def test_another_column_does_not_settle_an_ambiguous_one(read, content):
    with pytest.raises(InputError, match=r"column a is ambiguous.*--decimal"):
        read(content)


@pytest.mark.parametrize("plain", [1, 2, 30])
@pytest.mark.parametrize("separator", ";,|\t")
def test_rows_of_one_column_are_not_titles(read, plain, separator):
    rows = ["on time"] * plain + [f"late{separator} refunded"] * 40
    assert read("\n".join(["remark", *rows])).rows == [(row,) for row in rows]


@pytest.mark.parametrize(
    ("cells", "flag"),
    [('"1,234.50" "999.00"', "--type v=real"), ("1.500 900 1.234.567", "--decimal"), (str(2**62), "--type v=integer")],
)
def test_figures_that_stay_text_get_a_note(read, cells, flag):
    assert flag in read("k,v\n" + "".join(f"k,{cell}\n" for cell in cells.split())).notes[0]


def test_the_infinities_of_other_tools(read):
    assert read("v\n1.5\nInf\n-Infinity\nNA\n").rows == [(1.5,), (float("inf"),), (float("-inf"),), (None,)]


def test_a_table_above_a_wider_one_is_no_title(read):
    with pytest.raises(InputError, match="--skip 4 or --skip 0"):
        read("name,age\nann,3\nbob,4\n\nname,age,city\n" + "x,1,a\n" * 4)


@pytest.mark.parametrize(
    "content", ["my remark\nlate; refunded\nlost; resent\n", "name,,\n" + "Ann,,\n" * 30 + "Bo,x,y\n" * 9]
)
def test_what_may_be_a_title_or_a_row_stops_the_load(read, content):
    with pytest.raises(InputError, match="--skip"):
        read(content)


def test_years_are_a_header_unless_they_may_be_a_row(read):
    assert read("land,2019,2020\nA,1.5,2.5\n").names == ["land", "2019", "2020"]
    assert read("land,2020,2010,2000\nA,15,25,7\n").names == ["land", "2020", "2010", "2000"]
    assert read("1.5,2\n3,4\n", table_columns=dict.fromkeys(["2", "1.5", "x"], False)).rows == [(3, 4)]
    with pytest.raises(InputError, match="--header"):
        read("Ann,2019,2020\nBo,1990,1994\n")


def test_rows_that_are_left_out_are_counted(tmp_path):
    (tmp_path / "file").write_text("Title\n\na,b\nx,1\n\n,\na,b\ny,2\n")
    with Reader(str(tmp_path / "file"), Options(), print) as reader:
        assert reader._parser.left_out == {"title row": 1, "blank row": 2, "repeated header": 1}
