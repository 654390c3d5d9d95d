"""Weighing log entries, and comparing reigns."""

from elements.registry import function
from elements.values import Fact, Row, Value

_ENTRY_OVERHEAD_BYTES = 1000


def _payload_bytes(value: Value) -> int:
    if isinstance(value, Fact | tuple):
        return sum(map(_payload_bytes, value.fields if isinstance(value, Fact) else value))
    return len(value) if isinstance(value, bytes | str) else 0


@function
def f_weight(entry: Fact) -> int:
    """About how much memory a log entry takes."""
    return _ENTRY_OVERHEAD_BYTES + _payload_bytes(entry)


@function
def f_firstEntries(numbered: Row, limit_bytes: int) -> Row:
    """Of [Index, Entry] pairs, the first entry, and those after it that fit."""
    entries: list[Value] = []
    for _, entry in numbered:
        limit_bytes -= f_weight(entry)
        if entries and limit_bytes < 0:
            break
        entries.append(entry)
    return tuple(entries)


def _reign_at(reigns: Row, index: int) -> Row | None:
    return max((reign for reign in reigns if reign[0] <= index), default=None)


@function
def f_hasDiverged(mine: Row, applied: int, leaders: Row) -> bool:
    """Whether the leader has another entry where a replica has applied its last, or one term had two leaders.

    A reign is (first index, term, tag). The leader's reigns may all be later than that entry, and then say nothing.
    """
    tags = {term: tag for _, term, tag in leaders}
    is_contradicted = _reign_at(leaders, applied) not in (None, _reign_at(mine, applied))
    return is_contradicted or any(tags.get(term, tag) != tag for _, term, tag in mine)
