"""A connection to a cluster and one SQLite, which get the same statements."""

import re

import p2node
from tests.dbops.twin import LATENCY_S, canonical
from tests.support import one_sqlite


def outcome(db, sql):
    try:
        cursor = db.execute(sql)
        return canonical(cursor.fetchall()), cursor.rowcount, db.in_transaction
    except Exception as error:
        if not isinstance(error, p2node.Error) and "Error" not in type(error).__name__:
            raise
        # Of two rows that are both refused, either may be named.
        message = re.sub(r"^(UNIQUE constraint failed: \w+).*", r"\1", str(error))
        message = message.removesuffix("; the transaction was rolled back")
        return type(error).__name__.replace("Constraint", "Integrity"), message, db.in_transaction


class Pair:
    def __init__(self, sim):
        self.sim, self.db, self.oracle, self._script = sim, sim.connect("n0", autocommit=True), one_sqlite(), []
        self.oracle.execute("PRAGMA foreign_keys = ON")

    def both(self, sql):
        """Only the cluster sees what is within /* */. Returns the error's message, if there is one."""
        self._script.append(sql)
        expected = outcome(self.oracle, re.sub(r"/\*.*?\*/", "", sql))
        found = outcome(self.db, sql.replace("/*", "").replace("*/", ""))
        if "), (" in sql and found[1] == "datatype mismatch" and str(expected[1]).startswith("UNIQUE"):
            found = found[0], expected[1], found[2]  # A later row's own fault shows before a clash with a stored row.
        assert found == expected, ";\n".join([*self._script, f"gave {found}, not {expected}"])
        return expected[1] if isinstance(expected[0], str) else None

    def run(self, script):
        """A statement on each line, and on those indented below it. Those that must fail start with "!"."""
        margin = re.match(r"\n?( *)", script)[1]
        for line in re.split(rf"\n{margin}(?! )", script.strip()):
            error = self.both(line.removeprefix("! "))
            assert bool(error) == line.startswith("!"), (line, error)
        self.compare_tables()

    def compare_tables(self):
        for (name,) in self.oracle.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            if not name.startswith("sqlite_"):
                self.both(f'SELECT * FROM "{name}"')

    def round_trips(self, sql, parameter_sets=None):
        """Between nodes, one after another."""
        began = self.sim.now
        for db in self.db, self.oracle:
            db.executemany(sql, parameter_sets) if parameter_sets else db.execute(sql)
        return round((self.sim.now - began) / LATENCY_S / 2)

    def close(self):
        self.db.rollback()
        query = "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite%'"
        drops = [f'DROP {kind} "{name}"' for kind, name in self.db.execute(query).fetchall()]
        self.db.executescript(";".join(["PRAGMA foreign_keys = OFF", "BEGIN", *drops, "COMMIT"]))
        self.db.close()
