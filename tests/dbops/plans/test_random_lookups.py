"""Random joins, subqueries and writes that start from a few rows get the answer of one SQLite."""

from random import Random

import pytest

from tests.dbops.twin import Twin

VALUES = (None, 0, 1, 2, 3, 4, 2.0, 2.5, "1", "2", "a", "A")
KINDS = ("INT", "INT", "INT", "REAL", "TEXT", "TEXT COLLATE NOCASE", "")
STATEMENTS = 40


def create(twin, random, name):
    key = random.choice(["", ", PRIMARY KEY (k)", ", PRIMARY KEY (k)", ", PRIMARY KEY (k, n)"])
    rows = [(n // 2 if "n)" in key else n, n, random.choice(VALUES), random.choice(VALUES), 0) for n in range(12)]
    placement = random.choice(["", "", "PARTITION BY HASH (k)", "PARTITION BY RANGE (k)", "REPLICATED"])
    twin.create(
        f"{name} (k INTEGER, n INT, a {random.choice(KINDS)}, b {random.choice(KINDS)}, v{key})", placement, rows
    )
    twin.both(f"CREATE INDEX by_{name} ON {name} ({random.choice(['a', 'a, b', 'b, k', 'k, a'])})")


def statement(random):
    def column(alias):
        return f"{alias}.{random.choice('kkaab')}"

    def pin(alias):
        return random.choice([f"{column(alias)} = 2", f"{column(alias)} IN (1, 3)", f"{alias}.n = 4", "1"])

    def link(one, other):
        return " AND ".join(f"{column(one)} = {column(other)}" for _ in range(random.choice([1, 1, 2])))

    def test(alias):
        inner, no = f"FROM {random.choice('tuv')} s WHERE {pin('s')}", random.choice(["", "", "NOT"])
        item = random.choice(["1", "1", "count(*)"])
        exists = f"{no} EXISTS (SELECT {item} {inner} AND {link('s', alias)})"
        return random.choice([f"{column(alias)} {no} IN (SELECT {column('s')} {inner})", exists, pin(alias)])

    def scalar(alias):
        return f"(SELECT total(s.n + 1) FROM {random.choice('tuv')} s WHERE {link('s', alias)})"

    x, y, z = (random.choice("tuv") for _ in range(3))
    first, second = (random.choice(["JOIN", "JOIN", "LEFT JOIN"]) for _ in range(2))
    joins = (
        f"{x} x {first} (SELECT * FROM {y}) y ON {link('y', 'x')} {second} {z} z ON {link('z', random.choice('xy'))}"
    )
    return x, random.choice(
        [
            f"SELECT x.n, y.n, z.n FROM {joins} WHERE {pin(random.choice('xyz'))} AND {test(random.choice('xyz'))}",
            f"SELECT x.n, y.n, z.n FROM {joins} AND {pin('z')} WHERE {pin('x')}",
            f"SELECT n, {scalar('x')} FROM {x} x WHERE {pin('x')} AND {test('x')}",
            f"UPDATE {x} AS x SET v = {scalar('x')} WHERE {pin('x')} AND {test('x')}",
            f"UPDATE {x} AS x SET v = x.v + 1 FROM {y} y WHERE {link('x', 'y')} AND {pin('y')}",
        ]
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 100))])
def test_following_rows_loses_none(seed):
    random, twin = Random(seed), Twin(2, seed)
    for name in "tuv":
        create(twin, random, name)
    for _ in range(STATEMENTS):
        table, sql = statement(random)
        print(sql)
        if sql.startswith("UPDATE"):
            twin.both(sql)
            sql = f"SELECT * FROM {table}"
        twin.check(sql, strategy=random.choice(["auto", "central"]))
