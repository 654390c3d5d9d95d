"""Triggers and foreign keys in a step. SQLite runs them in the chunk's scratch, behind the gates of consequences.py.

They may change only rows of the step's keys, but may read any. Rows from elsewhere are noted while the chunk goes on,
and then fetched together for another try, so only a try that has lacked none commits.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import apsw

from dbops.executor.demands import Demands
from dbops.executor.row_images import put_stored, target_of
from dbops.model import keys
from dbops.model.packing import pack
from dbops.model.schema import REPLICATED, Schema, Table, fold
from dbops.planner.analysis import Analyst
from dbops.planner.consequences import HAS, Change, Consequences, Gates, Policy, may_have_consequences
from dbops.planner.probes import Probe
from dbops.storage.changes import Row
from dbops.syntax.foreign_keys import parents_of


class FamilyLinks:
    """For any write to the tables of one family."""

    def __init__(self, schema: Schema, tables: Sequence[Table]) -> None:
        changes = [
            Change(fold(table.name), kind, frozenset([fold(each.name) for each in table.columns]), replaces=True)
            for table in tables
            for kind in ("INSERT", "UPDATE", "DELETE")
        ]
        consequences = Consequences(schema, changes, Policy(enforces_keys=True))
        self.gates = Gates(consequences, Analyst(is_in_step=False), looks_for_rivals=False)
        probed = [probe.table for gate in self.gates.probes for probe in gate]
        ends = [key.child for key in consequences.as_parent.values()]
        ends += [parent for table in tables for parent in parents_of(schema, table)]
        self.exact = {table.id for table in ends} | {table.id for table in probed if table.placement != REPLICATED}


@lru_cache(maxsize=32)
def links_of(schema: Schema, family: int) -> FamilyLinks | None:
    tables = [table for table in schema.published if table.family == family and may_have_consequences(schema, table)]
    return FamilyLinks(schema, tables) if tables else None


class Outside:
    """The rows that a chunk has fetched for triggers and foreign keys. They last from one try to the next."""

    def __init__(self, schema: Schema, family: int, links: FamilyLinks) -> None:
        self._schema, self._family, self.links = schema, family, links
        self.demands = Demands(self._take, written=())
        self.rows: dict[int, dict[bytes, Row]] = {}
        self.is_asking = False  # The statement that runs has consequences.
        self._keys: Collection[bytes] = ()

    def _take(self, table: Table, rows: Sequence[Row]) -> None:
        self.rows.setdefault(table.id, {}).update({pack(row): row for row in rows})

    def furnish(self, scratch: apsw.Connection, chunk_keys: Mapping[bytes, Any]) -> None:
        """With the rows of other families. The step's own tables take theirs as strangers."""
        self._keys = chunk_keys
        scratch.create_scalar_function(HAS, self._has)
        for table_id, rows in self.rows.items():
            if (table := self._schema.by_id[table_id]).family != self._family:
                target = target_of(self._schema, table.name)
                put_stored(scratch, target.insert, [[row[at] for at in target.given] for row in rows.values()])

    def _has(self, *arguments: Any) -> bool:
        if not self.is_asking:
            return True
        gate, values = self.links.gates.probes[arguments[0]], arguments[1:]
        return self.demands.has([probe for probe in gate if not self._is_here(probe, values)], values)

    def _is_here(self, probe: Probe, values: Sequence[Any]) -> bool:
        table, reaches = probe.table, probe.access.reaches
        if table.placement == REPLICATED:
            return True
        if table.family != self._family or not reaches:
            return False
        named = reaches[0].combinations(table.partition, [[*values, *[None] * (probe.width + 1)]])
        return all(
            len(key) == len(table.partition) and (None in key or keys.partition_key(table, key) in self._keys)
            for key in named
        )
