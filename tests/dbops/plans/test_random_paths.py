"""Seeded random conditions, orders and writes on tables with random indexes give SQLite's answers."""

import random

import pytest

import p2node
from tests.dbops.test_ranges import VALUES, catalog, shift
from tests.dbops.twin import Twin, canonical

TYPES = ["", "INTEGER", "INTEGER", "REAL", "NUMERIC", "TEXT", "TEXT COLLATE NOCASE", "COLLATE RTRIM"]
TERMS = ["a", "b", "c"] * 4 + ["a COLLATE NOCASE", "lower(b)", "c + 1", "CAST(a AS TEXT)", "substr(c, 1, 1)", "id"]
PARTS = ["c IS NOT NULL", "d = 1", "d = 1 OR d = 2", "d > 0 AND a NOT NULL"]
PATTERNS = ["a%", "A_", "a*", "ab", "1%", "1*", "-%", "é%", "a\\%", "%", "[aB]*", "a\0%", "in%", 7, None]
KEYS = [
    ("id INTEGER PRIMARY KEY", ""),
    ("id INTEGER PRIMARY KEY", "PARTITION BY RANGE (id)"),
    ("id INTEGER PRIMARY KEY", "REPLICATED"),
    ("id INTEGER", ""),
    ("id INTEGER", "PARTITION BY RANGE (a, b)"),
    ("id INTEGER", "PARTITION BY HASH (d)"),
]
ROWS = 90


def fold(value):
    return value.lower().rstrip() if isinstance(value, str) else value


class Generator:
    def __init__(self, seed):
        self.random, self.twin, self.values = random.Random(seed), Twin(2, seed), []
        pick, (key, placement) = self.random.choice, KEYS[seed % len(KEYS)]
        self.pool = [*self.random.sample(VALUES[:-1], 12), VALUES[-1], None, 1, 2, 3]  # The last is no UTF-8.
        rows = [(n - 30, pick(self.pool), pick(self.pool), pick(self.pool), n % 4) for n in range(ROWS)]
        self.twin.create(f"t ({key}, a {pick(TYPES)}, b {pick(TYPES)}, c {pick(TYPES)}, d INT)", placement, rows)
        self.twin.create("u (id INTEGER PRIMARY KEY, e)", rows=[(n, n % 5) for n in range(0, ROWS, 3)])
        self.twin.both("CREATE VIEW v AS SELECT * FROM t WHERE d < 3")
        self.indexes = []
        for number in range(4):
            terms, part = self.random.sample(TERMS, pick([1, 1, 2, 3])), pick(PARTS) * (number == 3)
            listed = ", ".join(term + pick(["", " DESC"]) for term in terms)
            self.twin.both(f"CREATE INDEX i{number} ON t ({listed}){f' WHERE {part}' * bool(part)}")
            self.indexes.append((terms, part))
        for table in catalog(self.twin.cluster).schema.tables:
            for _ in range(2 * (table.placement == "range")):
                shift(self.twin.cluster, pick(catalog(self.twin.cluster).fragments_of(table)), rows=pick([9, 30]))

    def value(self, among=None):
        self.values.append(self.random.choice(among or self.pool))
        forms = ["?{}"] * 9 + ["?{} + 1", "?{} COLLATE NOCASE", "CAST(?{} AS INT)"]
        return self.random.choice(forms).format(len(self.values))

    def test(self, terms):
        pick, value, term = self.random.choice, self.value, terms[0]
        sign = pick(["<", "<=", ">", ">=", "=", "IS"])
        return pick(
            [
                lambda: f"{term} {sign} {value()}",
                lambda: f"{value()} {sign} {term}",
                lambda: f"{term} {pick(['IS NULL', 'NOTNULL', 'IS NOT NULL', 'IS TRUE', '= TRUE', 'ISNULL'])}",
                lambda: f"{term} {pick(['', '', 'NOT'])} IN ({value()}, {value()})",
                lambda: f"{term} BETWEEN {value()} AND {value()}",
                lambda: f"{term} {pick(['LIKE', 'GLOB'])} {value(PATTERNS)}",
                lambda: f"{term} LIKE {value(PATTERNS)} ESCAPE '\\'",
                lambda: f"({', '.join(terms)}, id) {sign} ({', '.join(value() for _ in terms)}, 30)",
                lambda: f"({', '.join(terms)}) {sign} ({', '.join(value() for _ in terms)})",
                lambda: f"({self.test(terms)} OR {self.test(pick(self.indexes)[0])})",
                lambda: f"({self.test(terms)} OR id = 5)",
            ]
        )()

    def clauses(self):
        """A condition, and the terms of an order, that some index is likely to serve."""
        pick, self.values = self.random.choice, []
        terms, part = pick([*self.indexes, (["id"], "")])
        pinned = self.random.randrange(len(terms)) * pick([0, 1])
        tests = [f"{term} {pick(['=', 'IS'])} {self.value()}" for term in terms[:pinned]]
        tests += [self.test(terms[pinned:]) for _ in range(pick([0, 1, 1, 2]))]
        tests += [pick([f"({part})", f"({part})", f"d = {self.value([1, 2, '1'])}"])] if part else []
        tests += [pick(["id % 3 = 0", "d = 2", "id % 20 = 1"])] * pick([0, 0, 1])
        direction = pick(["", " DESC"])
        endings = [direction] * 8 + ["", " DESC", " NULLS LAST", " DESC NULLS FIRST"]
        order = [term + pick(endings) for term in terms[pick([0, pinned]) :][: pick([1, 3])]]
        self.values.append(0)
        return " AND ".join([*tests, f"?{len(self.values)} = 0"]), terms[pinned], ", ".join(order)

    def check_query(self, db):
        pick, oracle = self.random.choice, self.twin.oracle
        (where, term, order), values = self.clauses(), self.values
        source = pick(["t"] * 5 + ["v", "t JOIN u USING (id)", "t LEFT JOIN u USING (id)"])
        rest, kind = f"FROM {source} WHERE {where}", self.random.randrange(9)
        columns = pick(["id", "id, a", f"id, {term}", "id, a, b, c, d"])
        limit = f"LIMIT {pick([1, 2, 5, 20])} OFFSET {pick([0, 0, 3, -1])}"
        if kind < 6:
            sql = [
                f"SELECT {columns} {rest}",
                f"SELECT count(*) {rest}",
                f"SELECT {columns} {rest} ORDER BY {pick([f'{order}, '] * 3 + [''])}id {pick(['', 'DESC'])} {limit}",
                f"SELECT count(*), sum(id) {rest} GROUP BY {term} HAVING sum(id) % 5 ORDER BY {term} {limit}",
                f"SELECT id FROM t WHERE {term} = (SELECT {pick(['min', 'max'])}({term}) {rest})",
                f"SELECT id FROM (SELECT id {rest} ORDER BY {order}, id DESC {limit})",
            ][kind]
            got, expected = (canonical(each.execute(sql, values), kind == 2) for each in (db, oracle))
            assert got == expected, (sql, values)
        elif kind == 6:  # Any of the values that compare as equal will do.
            sql = f"SELECT {pick(['min', 'max'])}({term}) {rest}"
            ((got,),), ((expected,),) = (each.execute(sql, values).fetchall() for each in (db, oracle))
            assert fold(got) == fold(expected), (sql, values)
        else:  # Likewise any of the rows that tie.
            order = pick([f"ORDER BY {order}"] * 4 + [""])
            ranks = dict(oracle.execute(f"SELECT id, dense_rank() OVER ({order}) {rest}", values))
            sql = f"SELECT {columns} {rest} {order} {limit}"
            got = db.execute(sql, values).fetchall()
            expected = oracle.execute(f"SELECT id {rest} {order} {limit}", values).fetchall()
            assert [ranks.get(row[0]) for row in got] == [ranks[row[0]] for row in expected], (sql, values)
            ids = ", ".join(str(row[0]) for row in got)  # Other rows may have text that cannot be returned.
            assert canonical(got) == canonical(oracle.execute(f"SELECT {columns} {rest} AND id IN ({ids})", values))

    def check_write(self, db):
        (where, _, order), column = self.clauses(), self.random.choice("abc")
        change = self.random.choice([f"UPDATE t SET {column} = {self.value()}"] * 3 + ["DELETE FROM t"])
        self.has_query = self.random.random() < 0.4
        if self.has_query:
            where = (
                f"id {self.random.choice(['=', 'IN'])} (SELECT id FROM t WHERE {where} ORDER BY {order}, id LIMIT 3)"
            )
        sql, values = f"{change} WHERE {where} AND id % 2 AND (1 OR ?{len(self.values)})", self.values
        assert db.execute(sql, values).rowcount == self.twin.oracle.execute(sql, values).rowcount, (sql, values)


@pytest.mark.parametrize("seed", [0, 4, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(5, 120))])
def test_every_path_gives_sqlites_answer(seed):
    generator = Generator(seed)
    with generator.twin.cluster.sim.connect("n0", autocommit=True) as db:
        for number in range(120):
            if number == 70:
                db.execute("BEGIN")
            generator.has_query = True
            try:
                generator.check_write(db) if number % 10 == 1 else generator.check_query(db)
            except p2node.DataError as error:  # Such text can be indexed, but a query cannot return or move it.
                assert generator.has_query and "not valid Unicode" in str(error)
        db.execute("COMMIT")
    generator.twin.check("SELECT * FROM t")
