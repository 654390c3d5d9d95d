import itertools

import pytest

from dbops.model import keys
from dbops.syntax.definitions import describe
from tests.support import one_sqlite

VALUES = [
    *(0, 1, -1, 5, True, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)),
    *(0.0, -0.0, 1.0, 5.0, 5.5, 0.1, 1e15, 1e20, 1 / 3, 2.0**53, 2.0**63, -(2.0**63), float("inf"), float("nan")),
    *("", " ", "5", "05", " 5", "5 ", "+5", "5.0", "5.", "5e0", "5e", "0x5", "5x", "5.5", ".1", "-0", "1e999", "-"),
    *("9007199254740993", "9007199254740993.0", "9223372036854775807", "9223372036854775808", "1.0e+20", "Inf"),
    *("a", "A", "a ", "A  ", "a\t", "é", "É", "a\0b", "A\0c", "a\0bc", "5\0", "\N{FULLWIDTH DIGIT FIVE}"),
    *(b"", b"5", b"a", b"A", None),
]


def table_of(columns):
    table = describe(7, "t", f"CREATE TABLE t ({columns})")
    return table._replace(partition=table.key)


@pytest.mark.parametrize("collation", ["BINARY", "NOCASE", "RTRIM"])
@pytest.mark.parametrize("kind", ["INT", "REAL", "NUMERIC", "TEXT", ""])
def test_keys_are_equal_exactly_when_sqlite_says_so(kind, collation):
    table, oracle = table_of(f"k {kind} COLLATE {collation} PRIMARY KEY"), one_sqlite()
    oracle.execute(f"CREATE TABLE t (k {kind} COLLATE {collation})")
    oracle.executemany("INSERT INTO t VALUES (?)", [(value,) for value in VALUES])
    rows = oracle.execute("SELECT k FROM t WHERE k NOT NULL").fetchall()
    stored = [keys.lock_prefix(table) + key for key in keys.encode_rows(table, table.key, rows)]
    for value in VALUES:
        expected = [bool(equal) for (equal,) in oracle.execute("SELECT k = ? FROM t WHERE k NOT NULL", (value,))]
        assert [keys.lock_key(table, [value]) == key for key in stored] == expected, value


def test_the_columns_of_a_key_do_not_run_together():
    table = table_of("a, b, PRIMARY KEY (a, b)")
    pairs = list(itertools.product(["", "a", "at", "t", b"", b"a", 0, None], repeat=2))
    assert len({keys.lock_key(table, pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize(
    ("columns", "values", "expected"),
    [
        ("k INTEGER PRIMARY KEY", [1], 0x4CF61AAE696D25A5),
        ("k REAL PRIMARY KEY", ["1.0"], 0x4CF61AAE696D25A5),
        ("k", [1], 0x4CF61AAE696D25A5),
        ("k PRIMARY KEY", [-2.5], 0x4B64A4671860B5BD),
        ("k TEXT PRIMARY KEY COLLATE NOCASE", ["Zürich"], 0x2F1D8899F728322F),
        ("a, b, PRIMARY KEY (b, a)", [b"\xff", None], 0xF37D435F36C5098F),
    ],
)
def test_hashes_never_change(columns, values, expected):
    assert keys.partition_hash(table_of(columns), values) == expected
