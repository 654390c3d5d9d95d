"""What every writer is given."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

Row: TypeAlias = Sequence[Any]
Batches: TypeAlias = Iterable[Sequence[Row]]


def distinct(names: Sequence[str]) -> list[str]:
    """For a format that cannot hold a name twice. Later ones are numbered, as SQLite does in a subquery."""
    keys: dict[str, None] = {}
    for name in names:
        key, number = name, 0
        while key in keys or (number and key in names):
            key = f"{name}:{(number := number + 1)}"
        keys[key] = None
    return list(keys)
