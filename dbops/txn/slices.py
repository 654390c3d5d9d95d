"""Cutting edits into slices, each of which a replica can apply in one short step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dbops.model.packing import concatenated, length, pack, unpack
from dbops.storage.changes import Change, Guess, Row, pack_changes, pack_guesses
from dbops.txn.edits import Edit, change_of

SLICE_BYTES = 512 * 2**10  # Every bound on what stays in memory is a multiple of this.
SLICE_ROWS = 5000  # In a patch, whose rows may be very short.


class Packed(NamedTuple):
    statements: Sequence[int]
    changes: bytes
    guesses: bytes | None


def cut(guesses: Iterable[Guess], edits: Iterable[tuple[int, Edit]]) -> Iterator[Packed]:
    """Each edit comes with its statement's number. The guesses are about the rows as they are before all the edits."""
    held: list[tuple[int, Guess | Change]] = []
    held_bytes = 0
    for statement, piece, size_bytes in _pieces(guesses, edits):
        if held and held_bytes + size_bytes > SLICE_BYTES:
            yield _packed(held)
            held, held_bytes = [], 0
        held.append((statement, piece))
        held_bytes += size_bytes
    if held:
        yield _packed(held)


def batches_of(packed: bytes) -> Iterator[bytes]:
    """The rows of this one, in batches that are each small enough for a patch."""
    if length(packed) > 1 and not fit_together([packed]):
        rows = unpack(packed)
        step = max(min(SLICE_ROWS, len(rows) * SLICE_BYTES // len(packed) * 7 // 8), 1)
        for start in range(0, len(rows), step):
            yield from batches_of(pack(rows[start : start + step]))
    elif length(packed):
        yield packed


def filled(batches: Iterable[bytes]) -> Iterator[bytes]:
    """Joins neighbours, as long as they fit together."""
    held: list[bytes] = []
    for batch in batches:
        if held and not fit_together([*held, batch]):
            yield concatenated(held)
            held = []
        held.append(batch)
    if held:
        yield concatenated(held)


def fit_together(batches: Sequence[bytes]) -> bool:
    """In one patch."""
    size_bytes = sum(map(len, batches))
    most_rows = SLICE_ROWS * (2 if size_bytes > SLICE_BYTES // 2 else 1)  # With longer rows, syncs cost the most.
    return sum(map(length, batches)) <= most_rows and size_bytes <= SLICE_BYTES


def _packed(pieces: Sequence[tuple[int, Guess | Change]]) -> Packed:
    guesses = [piece for _, piece in pieces if isinstance(piece, Guess)]
    changes = [piece for _, piece in pieces if isinstance(piece, Change)]
    statements = [statement for statement, _ in pieces[len(guesses) :]]
    return Packed(statements, pack_changes(changes), pack_guesses(guesses) if guesses else None)


def _pieces(guesses: Iterable[Guess], edits: Iterable[tuple[int, Edit]]) -> Iterator[tuple[int, Guess | Change, int]]:
    for table_id, keys in guesses:
        yield from ((0, Guess(table_id, some), size_bytes) for some, size_bytes in _runs(keys))
    for statement, edit in edits:
        change = change_of(edit)
        if (whole_bytes := len(pack(change))) <= 2 * SLICE_BYTES:
            yield statement, change, whole_bytes
            continue
        # A new row may take the key of any old one, so all of those go first.
        yield from ((statement, Change(change.layout, some, ()), size) for some, size in _runs(change.old_rows))
        yield from ((statement, Change(change.layout, (), some), size) for some, size in _runs(change.new_rows))


def _runs(rows: Sequence[Row]) -> Iterator[tuple[Sequence[Row], int]]:
    """Each with its size, which is at most a slice's unless it is one row."""
    size_bytes = len(pack(rows))
    if len(rows) > 1 and size_bytes > SLICE_BYTES:
        step = max(len(rows) * SLICE_BYTES // size_bytes * 7 // 8, 1)
        for start in range(0, len(rows), step):
            yield from _runs(rows[start : start + step])
    elif rows:
        yield rows, size_bytes
