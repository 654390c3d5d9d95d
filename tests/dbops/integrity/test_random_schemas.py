"""Random foreign keys, triggers and statements, on a cluster and on one SQLite."""

import random

import pytest

ACTIONS = "NO ACTION", "RESTRICT", "CASCADE", "CASCADE", "SET NULL", "SET DEFAULT"
TYPES = "INTEGER", "INTEGER", "", "TEXT", "TEXT COLLATE NOCASE", "REAL"
KEYS = {  # Each has an order of rows that does not depend on where they are stored.
    "id INTEGER PRIMARY KEY": "",
    "id INT PRIMARY KEY": "WITHOUT ROWID",
    "id TEXT COLLATE NOCASE PRIMARY KEY": "WITHOUT ROWID",
}
PLACEMENTS = "", "", "/*PARTITION BY RANGE (id)*/", "/*REPLICATED*/"


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.tables = [f"t{number}" for number in range(self.rng.randint(2, 4))]
        self.triggers = 0

    def pick(self, *choices):
        return self.rng.choice(choices)

    def table(self):
        return self.rng.choice(self.tables)

    def value(self):
        number = self.rng.randint(1, 6)
        return self.pick(*[str(number)] * 12, "NULL", "NULL", "NULL", f"'{number}'", f"{number}.0", "'a'", "'A'")

    def actions(self):
        deferral = self.pick("", "", "DEFERRABLE INITIALLY DEFERRED")
        return f"ON DELETE {self.pick(*ACTIONS)} ON UPDATE {self.pick(*ACTIONS)} {deferral}"

    def schema(self):
        mending = []
        for name in self.tables:
            key = self.pick(*KEYS, "id INTEGER PRIMARY KEY")
            parts = [key, f"u {self.pick(*TYPES)} UNIQUE {self.pick('', '', '', 'ON CONFLICT REPLACE')}"]
            for column in "ab":
                parent, named = self.table(), self.pick("", "(id)", "(u)")
                target, orphans = f"{parent} {named}", f"+{column} NOT IN (SELECT {named or 'id'} FROM {parent})"
                mending.append(f"UPDATE {name} SET {column} = NULL WHERE {orphans}")
                reference = self.pick("", *[f"REFERENCES {target} {self.actions()}"] * (3 if column == "a" else 1))
                parts.append(f"{column} {self.pick(*TYPES)} DEFAULT {self.pick(1, 'NULL')} {reference}")
            parts += ["n INTEGER DEFAULT 0 CHECK (n < 40)", "UNIQUE (id, n)"]
            if self.rng.random() < 0.15:
                parts.append(f"FOREIGN KEY (b, n) REFERENCES {(parent := self.table())} (id, n) {self.actions()}")
                mending.append(f"UPDATE {name} SET b = NULL WHERE +b NOT IN (SELECT id FROM {parent})")
            yield f"CREATE TABLE {name} ({', '.join(parts)}) {KEYS[key]} {self.pick(*PLACEMENTS)}"
            if self.rng.random() < 0.5:
                yield f"CREATE INDEX {name}_a ON {name} (a)"
        yield "CREATE TABLE log (what, x, y)"
        yield f"CREATE VIEW v AS SELECT id, u, a, b, n FROM {self.table()}"
        yield "PRAGMA foreign_keys = OFF"
        for name in self.tables:
            for key in self.rng.sample(range(1, 7), 5):
                yield f"INSERT OR IGNORE INTO {name} VALUES ({key}, {key}, {self.value()}, {self.value()}, 0)"
        yield "PRAGMA foreign_key_check"
        yield from mending  # With stored orphans, SQLite lets a new violation pass if an old one is mended.
        yield "PRAGMA foreign_keys = ON"
        for _ in range(self.pick(0, 2, 4, 6)):
            yield self.trigger()

    def trigger(self):
        self.triggers += 1
        event = self.pick("INSERT", "DELETE", "UPDATE", f"UPDATE OF {self.pick('a', 'n', 'id, u')}")
        rows = {"INSERT": ["new"], "DELETE": ["old"]}.get(event, ["old", "new"])

        def operand():
            return f"{self.pick(*rows)}.{self.pick('id', 'id', 'u', 'a', 'b')}"

        def step():
            raised = self.pick("IGNORE", *(f"{each}, 'no {self.triggers}'" for each in ("ABORT", "FAIL", "ROLLBACK")))
            return self.pick(
                f"INSERT INTO log VALUES ('g{self.triggers}', {operand()}, (SELECT count(*) FROM log))",
                f"INSERT INTO log SELECT 's', id, n FROM {self.table()} WHERE {self.condition(operand)} ORDER BY id",
                f"SELECT RAISE({raised}) WHERE {operand()} = {self.value()}",
                *[self.write(self.table(), operand)] * 3,
            )

        exists = f"WHEN {self.pick('', 'NOT')} EXISTS (SELECT 1 FROM {self.table()} WHERE {self.condition(operand)})"
        when = self.pick("", "", f"WHEN {operand()} > 2", exists)
        place = self.pick(
            *(f"{time} {event} ON {self.table()}" for time in ("BEFORE", "AFTER", "AFTER")), f"INSTEAD OF {event} ON v"
        )
        body = "".join(f"{step()}; " for _ in range(self.rng.randint(1, 2)))
        return f"CREATE TRIGGER g{self.triggers} {place} {when} BEGIN {body}END"

    def condition(self, operand):
        column = self.pick("id", "id", "u", "a", "b")
        return self.pick(
            *[f"{column} = {operand()}"] * 3,
            f"{operand()} = {column}",
            f"{column} IN ({operand()}, {operand()})",
            f"id > {operand()}",
            f"id = {operand()} AND a IS NOT {operand()}",
            f"id IN (SELECT a FROM {self.table()} WHERE id = {operand()})",
        )

    def write(self, table, operand):
        conflict = self.pick("", "", "", "", "OR IGNORE", "OR REPLACE")

        def row():
            a, b = (self.pick(operand(), "NULL") for _ in "ab")
            return f"(coalesce({operand()}, 7), {operand()}, {a}, {b})"

        rows = ", ".join(row() for _ in range(self.pick(1, 1, 3)))
        change = self.pick(
            "n = n + 1",
            f"a = {operand()}",
            f"u = {operand()}",
            f"id = coalesce({operand()}, 8)",
            "id = id + 1",
            f"(a, b) = ({operand()}, a)",
        )
        insert = f"INSERT {conflict} INTO {table} (id, u, a, b)"
        return self.pick(
            f"{insert} VALUES {rows}",
            f"{insert} VALUES {rows}"
            + f" ON CONFLICT ({self.pick('id', 'u')}) DO UPDATE SET {change}" * (table != "v"),
            # The + makes SQLite sort, and so read all rows before a cascade can delete some.
            f"{insert} SELECT id + 1, NULL, a, b FROM {self.table()} WHERE {self.condition(operand)} ORDER BY +id",
            *[f"UPDATE {conflict} {table} SET {change} WHERE {self.condition(operand)}"] * 2,
            f"DELETE FROM {table} WHERE {self.condition(operand)}",
        )

    def statement(self):
        if self.rng.random() < 0.75:
            table = self.pick(*self.tables * 4, "v")
            return self.write(table, self.value) + self.pick("", "", "", " RETURNING id, a" * (table != "v"))
        return self.pick(
            *("BEGIN", "BEGIN", "COMMIT", "COMMIT", "ROLLBACK", "SAVEPOINT s", "ROLLBACK TO s", "RELEASE s"),
            f"PRAGMA recursive_triggers = {self.pick('ON', 'OFF')}",
            "PRAGMA foreign_key_check",
        )


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 300))])
def test_as_on_one_sqlite(pair, seed):
    generator = Generator(seed)
    for sql in generator.schema():
        pair.both(sql)
    for number in range(60):
        pair.both(generator.statement())
        if pair.db.in_transaction and generator.rng.random() < 0.05:
            pair.both("PRAGMA defer_foreign_keys = ON")
        if number % 10 == 9:
            pair.compare_tables()
    for sql in f"DROP TABLE {generator.table()}", "COMMIT":
        pair.both(sql)
    pair.compare_tables()


def test_a_replace_copies_even_the_rows_that_its_cascade_deletes(pair):
    """SQLite does only if its plan happens to sort them."""
    pair.db.executescript("""
        CREATE TABLE parent (id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (1);
        CREATE TABLE child (id INTEGER PRIMARY KEY, up REFERENCES parent ON DELETE CASCADE);
        INSERT INTO child VALUES (1, NULL), (2, 1);
        REPLACE INTO parent SELECT id FROM child ORDER BY id""")
    assert pair.db.execute("SELECT id FROM parent ORDER BY id").fetchall() == [(1,), (2,)]
    assert pair.db.execute("SELECT id FROM child").fetchall() == [(1,)]
