"""Making rows of an index's entries, where those say all that a statement reads."""

from collections.abc import Callable, Sequence
from functools import partial
from struct import Struct
from typing import Any

from dbops.model.packing import unpack
from dbops.planner.paths import Path
from dbops.storage.changes import Row
from dbops.storage.layout import HIDDEN

_NUMBER, _REAL = Struct(">xQH"), Struct(">d")
_SIGN = 1 << 63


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
    """The inverse of positions.ordered_value."""
    if encoded[0] == 1:
        return None
    if encoded[0] == 2:
        return _number(affinity, encoded)
    body = encoded[1:-2].replace(b"\0\1", b"\0")
    if encoded[0] == 4:
        return body
    if collation != "BINARY":
        raise _Ambiguous
    return body.decode()


def _number(affinity: str, encoded: bytes) -> int | float:
    bits, excess = _NUMBER.unpack(encoded)
    nearest: float = _REAL.unpack((bits ^ (_SIGN if bits & _SIGN else 2 * _SIGN - 1)).to_bytes(8))[0]
    if not nearest.is_integer() or (affinity == "REAL" and nearest):
        return nearest
    exact: int = int(nearest) + excess - 2**15
    if (
        affinity in ("INTEGER", "NUMERIC") and 0 < abs(exact) < 2**51
    ):  # Those store such a real as an integer, but keep -0.0.
        return exact
    raise _Ambiguous
