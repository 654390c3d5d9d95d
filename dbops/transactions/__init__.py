"""Locks and commit. They are all in rules, but for comparing two sets of locks."""

from dbops.sql.needs import WHOLE
from elements.registry import function


@function
def f_clash(locks: tuple[tuple[bytes, bool], ...], others: tuple[tuple[bytes, bool], ...]) -> bool:
    """Key locks do not clash through their group, which is all that intention modes are for."""
    for key, is_exclusive in locks:
        for other, other_is_exclusive in others:
            if (is_exclusive or other_is_exclusive) and (key == other or WHOLE in (key, other)):
                return True
    return False
