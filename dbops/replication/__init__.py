"""Raft for every group. It is all in rules, but for weighing an entry."""

from elements.registry import function
from elements.values import Fact, Value

_ENTRY_OVERHEAD_BYTES = 1000


def _payload_bytes(value: Value) -> int:
    if isinstance(value, Fact | tuple):
        return sum(map(_payload_bytes, value.fields if isinstance(value, Fact) else value))
    return len(value) if isinstance(value, bytes) else 0


@function
def f_weight(entry: Fact) -> int:
    """About how much memory a log entry takes."""
    return _ENTRY_OVERHEAD_BYTES + _payload_bytes(entry)
