"""What statements have done to stored rows, until it is committed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from dbops.placement.catalog import Group
from dbops.sql import keys
from dbops.sql.errors import SqlError
from dbops.sql.needs import MAX_CHANGE_BYTES, MAX_KEY_LOCKS, WRITING, Lock, Part
from dbops.sql.schema import Table
from dbops.storage.changes import REPLACES, Change, Guess, Row, pack_changes, pack_guesses
from dbops.storage.layout import layout_of
from dbops.storage.packing import pack

MAX_TRANSACTION_BYTES = 64 * 2**20

_layout_of = lru_cache(maxsize=256)(layout_of)


class Edit(NamedTuple):
    table: Table
    group: Group
    old_rows: Sequence[Row]
    new_rows: Sequence[Row]
    absent: Sequence[Row] = ()  # Keys, or starts of keys, that it took to be free without looking.
    is_blind: bool = False  # The new rows replace whatever is at their keys. It is then its group's only edit.


def key_places(table: Table) -> tuple[int, ...]:
    """In a stored row."""
    return table.key or (len(table.columns),)


def lock_keys_of(table: Table, rows: Sequence[Row]) -> list[bytes]:
    prefix = keys.lock_prefix(table)
    return [prefix + key for key in keys.encode_rows(table, table.key, rows)]


def parts_of(edits: Sequence[Edit]) -> list[Part]:
    by_group: dict[Group, list[Edit]] = {}
    for edit in edits:
        by_group.setdefault(edit.group, []).append(edit)
    parts = []
    for group, own in by_group.items():
        guessed = [Guess(edit.table.id, edit.absent) for edit in own if edit.absent]
        guesses = REPLACES if own[0].is_blind else pack_guesses(guessed) if guessed else None
        changes = pack_changes([Change(_layout_of(edit.table), edit.old_rows, edit.new_rows) for edit in own])
        if len(changes) + len(guesses or b"") > MAX_CHANGE_BYTES:
            raise too_large()
        locked = dict.fromkeys(key for edit in own for key in _written_keys(edit))
        parts.append(Part(group, [Lock(key, WRITING) for key in locked], guesses, changes))
    return parts


def _written_keys(edit: Edit) -> list[bytes]:
    table = edit.table
    if max(len(edit.old_rows), len(edit.new_rows), len(edit.absent)) > MAX_KEY_LOCKS:
        return [keys.lock_prefix(table)]
    starts = [keys.lock_key(table, values) for values in edit.absent] if table.owner else []
    return [*lock_keys_of(table, [*edit.old_rows, *edit.new_rows]), *starts]


def too_large() -> SqlError:
    return SqlError(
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

    def starting(self, start: bytes) -> Iterator[Row]:
        if start in self.new:
            return filter(None, [self.new[start]])
        return (row for key, row in self.new.items() if row and key.startswith(start))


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
            if known and any(
                known.new.get(key) or (key in known.absent and any(known.starting(key))) for key in absent
            ):
                return False
        self._size_bytes += size_bytes
        for edit, absent in zip(edits, guessed, strict=True):
            self._merge(edit, absent)
        return True

    def _merge(self, edit: Edit, absent: dict[bytes, Row]) -> None:
        table = edit.table
        self.table_ids.add(table.id)
        known = self._rows.setdefault((edit.group, table.id), _Rows(table))
        for key, values in absent.items():  # One that an earlier edit has emptied needs no check.
            if key not in known.old and not (table.owner and any(each.startswith(key) for each in known.old)):
                known.absent[key] = values
        for key, row in zip(lock_keys_of(table, edit.old_rows), edit.old_rows, strict=True):
            if key not in known.new:
                known.old[key] = row
            known.new[key] = None
        known.new.update(zip(lock_keys_of(table, edit.new_rows), edit.new_rows, strict=True))

    def keys_in(self, group: Group, table: Table) -> dict[bytes, Row | None]:
        known = self._rows.get((group, table.id))
        return known.new if known else {}

    def rows_in(self, group: Group, table: Table, starts: Sequence[bytes], *, are_whole: bool) -> list[Row]:
        """The new rows at these keys, or starts of keys."""
        known = self._rows[group, table.id]
        if are_whole:
            return list(filter(None, map(known.new.get, dict.fromkeys(starts))))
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
