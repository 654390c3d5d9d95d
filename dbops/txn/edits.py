"""What a statement does to the rows of one table in one group, and the parts of a commit that such edits make."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dbops.model import keys
from dbops.model.catalog import OWN_ROWS, Group
from dbops.model.errors import SqlError
from dbops.model.needs import MAX_CHANGE_BYTES, MAX_KEY_LOCKS, WHOLE, WRITING, Lock, Part
from dbops.model.schema import Table
from dbops.storage.changes import Change, Guess, Row, pack_changes, pack_guesses
from dbops.storage.layout import layout_of
from dbops.txn.locks import VALIDATING
from dbops.txn.requests import KeyedUpdates, Replacements, RowImages, part_for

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


class Postponed(NamedTuple):
    """Keyed updates of one table in one group, which its leader computes as the transaction commits."""

    table: Table
    group: Group
    locks: Sequence[Lock]
    update: bytes


def key_places(table: Table) -> tuple[int, ...]:
    """In a stored row."""
    return table.key or (len(table.columns),)


def lock_keys_of(table: Table, rows: Sequence[Row]) -> list[bytes]:
    prefix = keys.lock_prefix(table)
    return [prefix + key for key in keys.encode_rows(table, table.key, rows)]


def are_many(edits: Sequence[Edit]) -> bool:
    """Too many to go through within a step."""
    return sum(len(edit.old_rows) + len(edit.new_rows) for edit in edits) > _MANY_ROWS


def parts_of(edits: Sequence[Edit], most_bytes: int = 0) -> list[Part]:
    by_group: dict[Group, list[Edit]] = {}
    for edit in edits:
        by_group.setdefault(edit.group, []).append(edit)
    parts = []
    # The first part's group is the home, which the others must be able to call.
    for group, own in sorted(by_group.items(), key=lambda item: item[0] == OWN_ROWS):
        locked = dict.fromkeys(key for edit in own for key in written_keys(edit))
        images = images_of(own, most_bytes)
        write = Replacements(images.changes) if own[0].is_blind else images
        parts.append(part_for(group, [Lock(key, WRITING) for key in locked] or [Lock(WHOLE, VALIDATING)], write))
    return parts


def with_postponed(parts: Sequence[Part], postponed: Sequence[Postponed]) -> list[Part]:
    by_group: dict[Group, list[Postponed]] = {}
    for each in postponed:
        by_group.setdefault(each.group, []).append(each)
    merged = {part.group: part for part in parts}
    for group, own in by_group.items():
        _, locks, beside = merged.get(group) or (group, (), None)
        locks = [*locks, *(lock for each in own for lock in each.locks)]
        merged[group] = part_for(group, locks, KeyedUpdates([each.update for each in own], beside))
    return list(merged.values())


def images_of(edits: Sequence[Edit], most_bytes: int = 0) -> RowImages:
    """The edits of one group, packed. They must fit in one entry of its log, or in `most_bytes`."""
    guesses = pack_guesses(guessed) if (guessed := guesses_of(edits)) else None
    changes = pack_changes(list(map(change_of, edits)))
    if len(changes) + len(guesses or b"") > (most_bytes or MAX_CHANGE_BYTES):
        raise TooLarge
    return RowImages(changes, guesses)


def change_of(edit: Edit) -> Change:
    return Change(_layout_of(edit.table), edit.old_rows, edit.new_rows)


def guesses_of(edits: Sequence[Edit]) -> list[Guess]:
    return [Guess(edit.table.id, edit.absent) for edit in edits if edit.absent and not edit.is_blind]


def written_keys(edit: Edit) -> list[bytes]:
    table = edit.table
    if edit.lock:
        return [edit.lock]
    if max(len(edit.old_rows), len(edit.new_rows), len(edit.absent)) > MAX_KEY_LOCKS:
        return [keys.lock_prefix(table)]
    starts = [keys.lock_key(table, values) for values in edit.absent] if table.owner else []
    return [*lock_keys_of(table, [*edit.old_rows, *edit.new_rows]), *starts]


class TooLarge(SqlError):
    """For those who hold all their changes in memory. A write set has no such limit."""

    def __init__(self) -> None:
        limit = f"the limit of {MAX_CHANGE_BYTES / 2**20:g} MiB for such a write"
        super().__init__(f"the old and new rows pass {limit}; change fewer rows at a time", "OperationalError")
