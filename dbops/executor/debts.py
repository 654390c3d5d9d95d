"""What a transaction owes to its deferred foreign keys. As in SQLite, violations are counted, and not looked for again.

The locks on the parents' keys and on the children last until the commit, so the counts stay true.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import apsw

from dbops.model.needs import Attempt
from dbops.model.packing import pack
from dbops.model.schema import quote
from dbops.syntax.foreign_keys import ForeignKey, KeyId

Orphans: TypeAlias = Counter[tuple[KeyId, bytes]]  # How many rows have each value that names no parent.


class Debt(NamedTuple):
    violations: tuple[tuple[KeyId, int], ...] = ()
    unchecked: frozenset[int] = frozenset()  # The ids of the tables into which a dump's rows went without a check.

    def after(self, before: Orphans, after: Orphans) -> "Debt":
        """Mending an orphan that was stored pays for no later one."""
        counts = Counter(dict(self.violations))
        for (key, _), count in (before - after).items():
            counts[key] = max(0, counts[key] - count)
        for (key, _), count in (after - before).items():
            counts[key] += count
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


def orphans_in(scratch: apsw.Connection, keys: Iterable[ForeignKey]) -> Orphans:
    """Rows whose parents were not fetched count too, but as often before a write as after it."""
    found: Orphans = Counter()
    for key in keys:
        results = ", ".join(f"c.{quote(key.child.columns[at].name)}" for at in key.places)
        found.update((key.id, pack(row)) for row in scratch.execute(orphan_query(key, results)))
    return found
