"""Locks and commit. They are all in rules, but for comparing two sets of locks."""

from elements.registry import function


@function
def f_clash(locks: tuple[tuple[bytes, bool], ...], others: tuple[tuple[bytes, bool], ...]) -> bool:
    """A lock covers every key that starts with its own, which does the work of intention modes."""
    for key, is_exclusive in locks:
        for other, other_is_exclusive in others:
            if (is_exclusive or other_is_exclusive) and (key.startswith(other) or other.startswith(key)):
                return True
    return False
