"""A transaction's write set: what its statements have changed, until it commits.

It stays at the gateway, where reads lay it over the stored rows, and travels with the commit. Only the last statement
can leave its changes at the leaders, since no read would see them there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dbops.model import keys
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.needs import Commit, Part, Read, Restart, Steps, Work
from dbops.model.packing import pack
from dbops.model.schema import Table
from dbops.storage.changes import Row
from dbops.txn.edits import MAX_TRANSACTION_BYTES, Edit, are_many, lock_keys_of, parts_of

_Result = TypeVar("_Result")


class WriteSet:
    def __init__(self, *, is_shown: bool = False) -> None:
        """`is_shown`: a client sees each statement's outcome, so none may rest on a guess."""
        self.is_shown = is_shown
        self.table_ids: set[int] = set()
        self._rows: dict[tuple[Group, int], _Rows] = {}
        self.debt: Any = None
        self._size_bytes = 0
        self._added: list[Sequence[Edit]] = []

    def mark(self) -> int:
        """Where it stands now. Marks nest, and one stays good until a rollback to an earlier one."""
        return len(self._added)

    def roll_back(self, mark: int) -> Steps[None]:
        """Drop all that was added since the mark. Locks stay."""
        if mark < len(self._added):
            kept = self._added[:mark]
            self.table_ids, self._rows, self._size_bytes, self._added = set(), {}, 0, []
            for edits in kept:
                yield from self.add(edits)

    def add(self, edits: Sequence[Edit]) -> Steps[None]:
        """All of one statement's edits, or none."""
        if not (yield from _sized(edits, lambda: self._merge(edits))):
            yield Restart("collision")

    def fetch(self, reads: Sequence[Read], send: Callable[[Sequence[Read]], Steps[_Result]]) -> Steps[_Result]:
        """Has `send` do these reads, so that they see the changes."""
        return (yield from send(reads))

    def commit(self, last: Sequence[Edit] = (), at_leaders: Sequence[Part] = ()) -> Steps[None]:
        """With the changes of a last statement, which nothing will read. If there are none, it validates the reads."""
        edits = [*self.edits(), *last]
        parts = yield from _sized(edits, lambda: parts_of(edits))
        yield Commit([*parts, *at_leaders])

    def edits(self) -> list[Edit]:
        return [rows.as_edit(group) for (group, _), rows in self._rows.items()]

    def keys_in(self, group: Group, table: Table) -> dict[bytes, Row | None]:
        known = self._rows.get((group, table.id))
        return known.new if known else {}

    def rows_in(self, group: Group, table: Table, starts: Sequence[bytes], *, are_whole: bool) -> list[Row]:
        """The new rows at these keys, or starts of keys."""
        known = self._rows[group, table.id]
        if are_whole:
            return [row for start in dict.fromkeys(starts) for row in known.rows_at(start)]
        beginnings = tuple(starts)
        return [row for key, row in known.new.items() if row and key.startswith(beginnings)]

    def _merge(self, edits: Sequence[Edit]) -> bool:
        """False, with nothing added, if a guess contradicts an earlier edit."""
        size_bytes = sum(len(pack((edit.old_rows, edit.new_rows))) for edit in edits)
        if self._size_bytes + size_bytes > MAX_TRANSACTION_BYTES:
            limit = f"the limit of {MAX_TRANSACTION_BYTES >> 20} MiB of old and new rows"
            raise SqlError(f"the transaction is over {limit}; commit more often", "OperationalError")
        guessed = [{keys.lock_key(edit.table, values): values for values in edit.absent} for edit in edits]
        for edit, absent in zip(edits, guessed, strict=True):
            known = self._rows.get((edit.group, edit.table.id))
            if known and any(map(known.rows_at, absent)):
                return False
        self._size_bytes += size_bytes
        self._added.append(edits)
        for edit, absent in zip(edits, guessed, strict=True):
            self.table_ids.add(edit.table.id)
            self._rows.setdefault((edit.group, edit.table.id), _Rows(edit.table)).merge(edit, absent)
        return True


def _sized(edits: Sequence[Edit], call: Callable[[], _Result]) -> Steps[_Result]:
    """Calls this within the step, unless it has to go through many rows."""
    return (yield Work(call)) if are_many(edits) else call()


@dataclass
class _Rows:
    """Of one table in one group."""

    table: Table
    old: dict[bytes, Row] = field(default_factory=dict)  # By lock key, as they are stored.
    new: dict[bytes, Row | None] = field(default_factory=dict)  # For every key that was written.
    absent: dict[bytes, Row] = field(default_factory=dict)
    # Of an index: the keys of `new`, by the lock key of their values.
    by_values: dict[bytes, dict[bytes, None]] = field(default_factory=dict)

    def keys_at(self, start: bytes) -> Sequence[bytes]:
        """`start` is a whole key, or all the values of an index."""
        return [start] if start in self.new else list(self.by_values.get(start, ()))

    def rows_at(self, start: bytes) -> list[Row]:
        return [row for key in self.keys_at(start) if (row := self.new[key])]

    def merge(self, edit: Edit, absent: dict[bytes, Row]) -> None:
        table = self.table
        for start, values in absent.items():  # One that an earlier edit has emptied needs no check.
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
