"""Comparing two sets of locks."""

from itertools import repeat

from dbops.model.needs import EXCLUSIVE, GLANCE, SHARED, WRITING
from elements.registry import function

# The mode of a new schema as it commits. It keeps every newcomer out, but waits only for commits under way: any other
# holder meets it at its next request. One that needs no new lock for that asks for VALIDATING.
FENCING, VALIDATING = WRITING + 1, WRITING + 2

_CLASHING = {  # By the mode that is wanted.
    SHARED: (EXCLUSIVE, WRITING, FENCING),
    EXCLUSIVE: (SHARED, EXCLUSIVE, WRITING, FENCING),
    GLANCE: (WRITING, FENCING),
    WRITING: (SHARED, EXCLUSIVE, GLANCE, WRITING, FENCING),
    FENCING: (WRITING, FENCING),
    VALIDATING: (FENCING,),
}


def _any_starts_with(keys: tuple[bytes, ...], starts: tuple[bytes, ...]) -> bool:
    return any(map(bytes.startswith, keys, repeat(starts)))


@function
def f_clash(locks: tuple[tuple[bytes, int], ...], others: tuple[tuple[bytes, int], ...]) -> bool:
    """A lock covers every key that starts with its own, which does the work of intention modes."""
    keys, other_keys = tuple(dict(locks)), tuple(dict(others))
    # A request is compared with every claim in its group, and few share a key. This finds that out without a loop.
    if not (_any_starts_with(keys, other_keys) or _any_starts_with(other_keys, keys)):
        return False
    for key, mode in locks:
        clashing = _CLASHING[mode]
        for other, other_mode in others:
            if other_mode in clashing and (key.startswith(other) or other.startswith(key)):
                return True
    return False
