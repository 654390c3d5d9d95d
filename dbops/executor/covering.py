"""Making rows of an index's entries, where those say all that a statement reads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dbops.model.packing import unpack
from dbops.model.positions import value_of
from dbops.planner.paths import Path
from dbops.storage.changes import Row
from dbops.storage.layout import HIDDEN


class _Ambiguous(Exception):
    """Values that compare as equal have the same entry, such as 1 and 1.0, or 'a' and 'A' under NOCASE."""


def row_maker(path: Path, columns: Sequence[int]) -> Callable[[Row], list[Any] | None]:
    """For a path that covers these columns. The call gives None for an entry whose row has to be looked up."""
    table = path.reach.table
    keyed = {at: place for place, at in enumerate(table.key or [HIDDEN])}
    decoders = {
        at: partial(_value, table.columns[at].affinity, path.ranges.terms[path.held[at]].collation)
        for at in columns
        if at not in keyed
    }

    def row_of(entry: Row) -> list[Any] | None:
        key = unpack(entry[-1])[1]
        try:
            return [key[keyed[at]] if at in keyed else decoders[at](entry[path.held[at]]) for at in columns]
        except _Ambiguous:
            return None

    return row_of


def _value(affinity: str, collation: str, encoded: bytes) -> Any:
    value = value_of(encoded)
    if isinstance(value, str) and collation != "BINARY":
        raise _Ambiguous
    if not isinstance(value, int):
        return value
    if affinity == "REAL" and value:
        return float(value)
    # Those store such a real as an integer, but keep -0.0.
    if affinity in ("INTEGER", "NUMERIC") and 0 < abs(value) < 2**51:
        return value
    raise _Ambiguous
