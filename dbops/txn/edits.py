"""What statements have done to stored rows, until it is committed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from dbops.model import keys
from dbops.model.catalog import OWN_ROWS, Group
from dbops.model.errors import SqlError
from dbops.model.needs import MAX_CHANGE_BYTES, MAX_KEY_LOCKS, WRITING, Lock, Part
from dbops.model.packing import pack
from dbops.model.schema import Table
from dbops.storage.changes import REPLACES, Change, Guess, Row, pack_changes, pack_guesses
from dbops.storage.layout import layout_of

MAX_TRANSACTION_BYTES = 64 * 2**20
_MANY_ROWS = 500

_layout_of = lru_cache(maxsize=256)(layout_of)


class Edit(NamedTuple):
    table: Table
    group: Group
    old_rows: Sequence[Row]
    new_rows: Sequence[Row]
    absent: Sequence[Row] = ()  # Keys, or starts of keys, that it took to be free without looking.
    is_blind: bool = False  # The new rows replace whatever is at their keys. It is then its group's only edit.
    lock: bytes | None = None  # The key to lock, in place of those of its rows.


def key_places(table: Table) -> tuple[int, ...]:
    """In a stored row."""
    return table.key or (len(table.columns),)


def lock_keys_of(table: Table, rows: Sequence[Row]) -> list[bytes]:
    prefix = keys.lock_prefix(table)
    return [prefix + key for key in keys.encode_rows(table, table.key, rows)]


def are_many(edits: Sequence[Edit]) -> bool:
    """Too many to go through within a step."""
    return sum(len(edit.old_rows) + len(edit.new_rows) for edit in edits) > _MANY_ROWS


def parts_of(edits: Sequence[Edit]) -> list[Part]:
    by_group: dict[Group, list[Edit]] = {}
    for edit in edits:
        by_group.setdefault(edit.group, []).append(edit)
    parts = []
    # The first part's group is the home, which the others must be able to call.
    for group, own in sorted(by_group.items(), key=lambda item: item[0] == OWN_ROWS):
        guessed = [Guess(edit.table.id, edit.absent) for edit in own if edit.absent]
        guesses = REPLACES if own[0].is_blind else pack_guesses(guessed) if guessed else None
        changes = pack_changes([Change(_layout_of(edit.table), edit.old_rows, edit.new_rows) for edit in own])
        if len(changes) + len(guesses or b"") > MAX_CHANGE_BYTES:
            raise TooLarge
        locked = dict.fromkeys(key for edit in own for key in _written_keys(edit))
        parts.append(Part(group, [Lock(key, WRITING) for key in locked], guesses, changes))
    return parts


def _written_keys(edit: Edit) -> list[bytes]:
    table = edit.table
    if edit.lock:
        return [edit.lock]
    if max(len(edit.old_rows), len(edit.new_rows), len(edit.absent)) > MAX_KEY_LOCKS:
        return [keys.lock_prefix(table)]
    starts = [keys.lock_key(table, values) for values in edit.absent] if table.owner else []
    return [*lock_keys_of(table, [*edit.old_rows, *edit.new_rows]), *starts]


class TooLarge(SqlError):
    def __init__(self) -> None:
        super().__init__(
            f"the old and new rows pass the limit of {MAX_CHANGE_BYTES / 2**20:g} MiB for one fragment; "
            "change fewer rows at a time, or give the table more fragments",
            "OperationalError",
        )


@dataclass
class _Rows:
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


class Written:
    """A transaction's edits so far. They stay on its gateway until it commits."""

    def __init__(self, *, is_shown: bool) -> None:
        """`is_shown`: a client sees each statement's outcome, so none may rest on a guess."""
        self.is_shown = is_shown
        self.table_ids: set[int] = set()
        self._rows: dict[tuple[Group, int], _Rows] = {}
        self._size_bytes = 0

    def add(self, edits: Sequence[Edit]) -> bool:
        """False, with nothing added, if a guess contradicts an earlier edit."""
        size_bytes = sum(len(pack(edit[2:4])) for edit in edits)
        if self._size_bytes + size_bytes > MAX_TRANSACTION_BYTES:
            limit = f"the limit of {MAX_TRANSACTION_BYTES >> 20} MiB of old and new rows"
            raise SqlError(f"the transaction is over {limit}; commit more often", "OperationalError")
        guessed = [{keys.lock_key(edit.table, values): values for values in edit.absent} for edit in edits]
        for edit, absent in zip(edits, guessed, strict=True):
            known = self._rows.get((edit.group, edit.table.id))
            if known and any(map(known.rows_at, absent)):
                return False
        self._size_bytes += size_bytes
        for edit, absent in zip(edits, guessed, strict=True):
            self.table_ids.add(edit.table.id)
            self._rows.setdefault((edit.group, edit.table.id), _Rows(edit.table)).merge(edit, absent)
        return True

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

    def edits(self) -> list[Edit]:
        return [
            Edit(
                rows.table,
                group,
                list(rows.old.values()),
                list(filter(None, rows.new.values())),
                list(rows.absent.values()),
            )
            for (group, _), rows in self._rows.items()
        ]
