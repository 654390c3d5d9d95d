"""What a connection's statements leave for its later ones: the settings of its PRAGMAs, and its counts.

The client keeps it, so that it outlasts a node, and sends it with each statement as options (needs.Options).
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Pairs: TypeAlias = tuple[tuple[str, Any], ...]

COUNTS = "last_insert_rowid", "changes", "total_changes"  # Each is also an SQL function.


def update(state: dict[str, Any], news: Iterable[tuple[str, Any]]) -> None:
    """`total_changes` comes as an increase, since a connection's statements may run side by side."""
    for name, value in news:
        state[name] = state.get(name, 0) + value if name == "total_changes" else value


def updated(state: Mapping[str, Any], news: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    update(new := dict(state), news)
    return new


def counts(last_rowid: int | None, changes: int, total_changes: int) -> Pairs:
    """The news of a write. `changes` is of its last set of parameters, and leaves out what triggers did."""
    inserted = () if last_rowid is None else (("last_insert_rowid", last_rowid),)
    return *inserted, ("changes", changes), *([("total_changes", total_changes)] if total_changes else ())
