"""What a transaction owes to its deferred foreign keys. As in SQLite, violations are counted, and not looked for again.

The locks on the parents' keys and on the children last until the commit, so the counts stay true.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import apsw

from dbops.model.needs import Attempt
from dbops.model.packing import pack
from dbops.model.schema import quote
from dbops.syntax.foreign_keys import ForeignKey, KeyId
from elements.state.sqlite import temporary


class Debt(NamedTuple):
    violations: tuple[tuple[KeyId, int], ...] = ()
    unchecked: frozenset[int] = frozenset()  # The ids of the tables into which a dump's rows went without a check.

    def after(self, scratch: apsw.Connection, keys: Sequence[ForeignKey], undo: str) -> "Debt":
        """After the write in this scratch, which it undoes. Mending an orphan that was stored pays for no later one.

        Rows whose parents were not fetched look like orphans too, but as often before the write as after it.
        """
        counts = Counter(dict(self.violations))
        with closing(temporary()) as tally:
            tally.execute("CREATE TABLE orphans (place, value, count)")
            _count_orphans(scratch, keys, tally, 1)
            scratch.execute(undo)
            _count_orphans(scratch, keys, tally, -1)
            net = "SELECT place, sum(count) AS count FROM orphans GROUP BY place, value"
            totals = f"SELECT place, sum(max(-count, 0)), sum(max(count, 0)) FROM ({net}) GROUP BY place"
            for place, mended, made in tally.execute(totals):
                counts[keys[place].id] = max(0, counts[keys[place].id] - mended) + made
        return self._replace(violations=tuple((+counts).items()))


def debt_of(attempt: Attempt) -> Debt:
    return (attempt.written and attempt.written.debt) or Debt()


def orphan_query(key: ForeignKey, results: str) -> str:
    """The child is `c`. Its values are compared with the parent's affinity and collation."""
    columns = [key.child.columns[at] for at in key.places]
    tests = [f"c.{quote(column.name)} NOT NULL" for column in columns]
    if key.parent and key.parent_places:
        links = []
        for column, theirs in zip(columns, [key.parent.columns[at] for at in key.parent_places], strict=True):
            would_convert = theirs.affinity in ("TEXT", "BLOB") and column.affinity != theirs.affinity
            links.append(f"p.{quote(theirs.name)} = {'+' * would_convert}c.{quote(column.name)}")
        tests.append(f"NOT EXISTS (SELECT 1 FROM {quote(key.parent.name)} AS p WHERE {' AND '.join(links)})")
    return f"SELECT {results} FROM {quote(key.child.name)} AS c WHERE {' AND '.join(tests)}"


def _count_orphans(scratch: apsw.Connection, keys: Sequence[ForeignKey], tally: apsw.Connection, count: int) -> None:
    for place, key in enumerate(keys):
        results = ", ".join(f"c.{quote(key.child.columns[at].name)}" for at in key.places)
        orphans = ((place, pack(row), count) for row in scratch.execute(orphan_query(key, results)))
        tally.executemany("INSERT INTO orphans VALUES (?, ?, ?)", orphans)
