"""Many rows at once are stored, converted and refused as SQLite would, whether or not they pass through it."""

import random

import pytest

from dbops.executor.plain_rows import PlainInsert
from tests.dbops.twin import Twin

TABLES = {
    "keyless (k INTEGER, r REAL, s TEXT NOT NULL, b)": "",
    "given (k INTEGER, r REAL, s TEXT, b)": "(k, r, s, b, rowid)",
    "counted (k INTEGER PRIMARY KEY AUTOINCREMENT, r REAL, s TEXT, b)": "(k, r, s, b)",
    "named (k NUMERIC, r REAL NOT NULL, s TEXT PRIMARY KEY COLLATE NOCASE, b) WITHOUT ROWID": "",
    "typed (k INT, r REAL, s TEXT, b ANY) STRICT": "",
    "swapped (k INT, r REAL, s TEXT, b)": "(b, r, s, k)",
    "checked (k INT PRIMARY KEY NOT NULL, r REAL CHECK (r >= 0), s TEXT, b)": "",
}
ODD = [(0, "7"), (0, 2.0), (0, None), (0, -1), (1, 3), (1, -0.0), (1, None), (1, -1.5), (2, 5), (2, None), (2, b"")]


@pytest.mark.parametrize("begins", [False, True])
def test_loads_with_an_odd_value_or_none(begins, monkeypatch):
    rng, twin, taken, outcome = random.Random(begins), Twin(nodes=2), [], PlainInsert.outcome
    monkeypatch.setattr(PlainInsert, "outcome", lambda *given: taken.append(found := outcome(*given)) or found)
    ours = twin.cluster.sim.connect("n0", autocommit=True)

    def load(db, name, insert, rows):
        db.execute("BEGIN") if begins or db is not ours else None
        try:
            result = db.executemany(insert, rows).rowcount, db.execute("SELECT changes()").fetchall()
        except Exception as error:
            result = str(error)
        db.execute("ROLLBACK" if isinstance(result, str) else "COMMIT") if db.in_transaction else None
        rowid = ", rowid, last_insert_rowid()" * (
            name in ("keyless", "given", "counted") and not isinstance(result, str)
        )
        return result, sorted(map(repr, db.execute(f"SELECT *{rowid} FROM {name}")))

    for definition, columns in TABLES.items():
        twin.create(definition)
        name, width = definition.split()[0], 4 + ("rowid" in columns)
        for start in range(1000, 7000, 1000):
            keys = rng.sample(range(start, start + 500), 105)
            rows = [[k, k / 8, f"s{k}", rng.choice([None, 1, 1.0, "1", b"1"]), k][:width] for k in keys]
            if start == 2000:
                rows[-1] = [*rows[0][:2], rows[0][2].upper(), *rows[0][3:]]
            elif start > 2000 and start != 6000:
                at, rows[50][at] = rng.choice(ODD)
            insert = f"INSERT INTO {name} {columns} VALUES ({', '.join('?' * width)})"
            assert load(ours, name, insert, rows) == load(twin.oracle, name, insert, rows), (insert, rows[50])
    assert any(taken) and not all(taken)
