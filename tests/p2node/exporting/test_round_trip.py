"""Random tables go out through `sql --output`, and come back the same through `load`."""

import math
import random
import struct
from collections import Counter

import pytest
from click.testing import CliRunner

from p2node._cli import main
from tests.p2node.commands import run

SUFFIXES = "csv", "tsv", "json", "jsonl", "parquet", "xlsx"
NAMES = [*"abcdefgh", "2019", "1.5", "unit price", 'q"q', "a,b", "x;y", "=sum", "-", "茶", "%s", "bytes", "NULL", "#"]
NAMES += [" padded ", "two\nlines", "tab\tbed", "'", "_x0041_", "<b>", "{", "Total"]
TEXTS = ["", " ", "NA", "NULL", "null", "nan", "inf", "true", "007", "1", "-5", "+1", "1.0", "3.10", "1,5", "1e5"]
TEXTS += ["=1+1", "'=1+1", "''=", "'", "@a", "\t=1", "\r", "\n", "\r\n", '"', '""', ",", ";", "|", "\t", "\\", "\\N"]
TEXTS += ["\\x00", "x'00'", "00ff", '{"bytes": "00"}', "[1]", "# note", "sep=;", "Total", "2024-01-31", "#N/A", "é"]
TEXTS += ["\0", "\x01", "\x1a", "\x1b[m", "\x7f", "\x85", "\xa0", "\u2028", "\ufeff", "\uffff", "😀", "Ã©", "_x0041_"]
TEXTS += ["_x0041", "<a>&amp;", "tea", "a b"]
INTEGERS = [0, 1, -1, 2019, 10**15, 2**53, 2**53 + 1, 10**18, 2**63 - 1, -(2**63)]
REALS = [0.0, 2.0, 0.1 + 0.2, 1.5, 1.234, 1e16, 1e22, 2.0**63, 5e-324, 1.7976931348623157e308, math.inf, -math.inf]


def real(rng):
    (value,) = struct.unpack("d", rng.randbytes(8))
    return rng.choice([*REALS, rng.random()] if math.isnan(value) or rng.random() < 0.7 else [value])


def integer(rng):
    return rng.choice(INTEGERS) if rng.random() < 0.3 else rng.randrange(-99, 999)


def text(rng):
    return "".join(rng.choices(TEXTS, k=rng.choice([1, 1, 1, 2, 5])))


def blob(rng):
    return rng.choice([b"", b"\0", b"\x12\x34", b"\x1e\x10", b"text", rng.randbytes(9)])


def null(rng):
    return None


USUAL = {"INTEGER": [integer], "REAL": [real], "TEXT": [text], "BLOB": [blob], "NUMERIC": [integer, real]}
ALL = [integer, real, text, blob, null]


def random_column(rng, count):
    """A declared type, and values that may change their kinds near the end."""
    declared = rng.choice([*USUAL, "", "", "DATE"])
    early = USUAL.get(declared) if rng.random() < 0.7 else None
    early = (early or rng.sample(ALL, rng.randint(1, 3))) + [null] * rng.randint(0, 1)
    late = rng.choice([early, early, ALL])
    return declared, [rng.choice(early if place < count - 3 else late)(rng) for place in range(count)]


def contents(db, table):
    return Counter(map(repr, db.execute(f"SELECT * FROM {table}")))  # 2 is not 2.0.


def refusal_of(db, path):
    db.execute("DELETE FROM copy")
    result = CliRunner().invoke(main, ["load", str(path), "--node", db.node], catch_exceptions=False)
    return result.stderr if result.exit_code else None


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.soak) for n in range(12, 300))])
def test_a_table_comes_back_the_same(db, tmp_path, seed):
    rng = random.Random(seed)
    count = [0, 1, 2, 8, 30, 1100][seed % 6]
    names = rng.sample(NAMES, rng.choice([1, 2, 3, 6]))
    types, columns = zip(*(random_column(rng, count) for _ in names), strict=True)
    rows = list(zip(*columns, strict=True))
    for _ in range(rng.randint(0, 2) if rows else 0):
        rows.insert(rng.choice([0, 1, len(rows)]), (None,) * len(names))
    definition = ", ".join('"{}" {}'.format(n.replace('"', '""'), t) for n, t in zip(names, types, strict=True))
    for table in "original", "copy":
        db.executescript(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({definition})")
    db.executemany(f"INSERT INTO original VALUES ({', '.join('?' * len(names))})", rows)
    expected, faults = contents(db, "original"), {}
    for suffix in SUFFIXES:
        path = tmp_path / f"copy.{suffix}"
        run("sql", "SELECT * FROM original", "--output", path, "--node", db.node)
        if (refusal := refusal_of(db, path)) or (found := contents(db, "copy")) != expected:
            faults[suffix] = refusal or f"lost {list(expected - found)[:2]}, gained {list(found - expected)[:2]}"
    assert not faults, "\n".join([repr(definition), *(f"{suffix}: {fault}" for suffix, fault in faults.items())])
