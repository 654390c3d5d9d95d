"""Locks and commit, which are all in rules but for comparing two sets of locks; and transactions of many statements."""

from dbops.sql.needs import EXCLUSIVE, GLANCE, SHARED, WRITING
from elements.registry import function

_CLASHING = {
    SHARED: (EXCLUSIVE, WRITING),
    EXCLUSIVE: (SHARED, EXCLUSIVE, WRITING),
    GLANCE: (WRITING,),
    WRITING: (SHARED, EXCLUSIVE, GLANCE, WRITING),
}


@function
def f_clash(locks: tuple[tuple[bytes, int], ...], others: tuple[tuple[bytes, int], ...]) -> bool:
    """A lock covers every key that starts with its own, which does the work of intention modes."""
    for key, mode in locks:
        clashing = _CLASHING[mode]
        for other, other_mode in others:
            if other_mode in clashing and (key.startswith(other) or other.startswith(key)):
                return True
    return False
