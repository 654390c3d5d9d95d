"""What a run of edits to one table in one group comes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dbops.model import keys
from dbops.model.catalog import Group
from dbops.model.schema import Table
from dbops.storage.changes import Row
from dbops.txn.edits import Edit, lock_keys_of


@dataclass
class NetChanges:
    table: Table
    old: dict[bytes, Row] = field(default_factory=dict)  # By lock key, as they were before the first edit.
    new: dict[bytes, Row | None] = field(default_factory=dict)  # For every key that was written.
    absent: dict[bytes, Row] = field(default_factory=dict)
    # Of an index: the keys of `new`, by the lock key of their values.
    by_values: dict[bytes, dict[bytes, None]] = field(default_factory=dict)

    def keys_at(self, start: bytes) -> Sequence[bytes]:
        """`start` is a whole key, or all the values of an index."""
        return [start] if start in self.new else list(self.by_values.get(start, ()))

    def rows_at(self, start: bytes) -> list[Row]:
        return [row for key in self.keys_at(start) if (row := self.new[key])]

    def contradicts(self, absent: Sequence[Row]) -> bool:
        return any(self.rows_at(keys.lock_key(self.table, values)) for values in absent)

    def merge(self, edit: Edit) -> None:
        table = self.table
        for values in edit.absent:  # One that an earlier edit has emptied needs no check.
            start = keys.lock_key(table, values)
            if not any(key in self.old for key in self.keys_at(start)):
                self.absent[start] = values
        old_keys, new_keys = lock_keys_of(table, edit.old_rows), lock_keys_of(table, edit.new_rows)
        for key, row in zip(old_keys, edit.old_rows, strict=True):
            if key not in self.new:
                self.old[key] = row
            self.new[key] = None
        self.new.update(zip(new_keys, edit.new_rows, strict=True))
        if table.owner:
            starts = keys.encode_rows(table, table.key[:-1], [*edit.old_rows, *edit.new_rows])
            for start, key in zip(starts, old_keys + new_keys, strict=True):
                self.by_values.setdefault(keys.lock_prefix(table) + start, {})[key] = None

    def as_edit(self, group: Group) -> Edit:
        new_rows = list(filter(None, self.new.values()))
        return Edit(self.table, group, list(self.old.values()), new_rows, list(self.absent.values()))
