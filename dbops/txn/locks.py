"""Locks as the rows of an index.

A lock covers every key that starts with its own. So it also leaves an *intention* on each shorter start of its key, and
a request finds all that clash with it by looking up a few pairs of a key and a mode.
"""

from collections.abc import Sequence
from functools import lru_cache

from dbops.model.keys import TABLE_BYTES
from dbops.model.needs import EXCLUSIVE, GLANCE, SHARED, WHOLE, WRITING
from elements.registry import add_function

# The mode of a new schema as it commits, on WHOLE. It keeps every newcomer out, but waits only for commits under way:
# any other holder meets it at its next request. One that needs no new lock for that asks for VALIDATING.
FENCING, VALIDATING = WRITING + 1, WRITING + 2
INTENTION = 8  # Added to a mode.

_CLASHING = {  # By the mode that is wanted. FENCING clashes with all.
    SHARED: (EXCLUSIVE, WRITING),
    EXCLUSIVE: (SHARED, EXCLUSIVE, WRITING),
    GLANCE: (WRITING,),
    WRITING: (SHARED, EXCLUSIVE, GLANCE, WRITING),
    FENCING: (WRITING,),
    VALIDATING: (),
}
_VALUE_BYTES = {ord("n"): 1, ord("i"): 9, ord("r"): 9}  # By the tags of model/keys.py.

Locks = Sequence[tuple[bytes, int]]


def _starts(key: bytes) -> list[bytes]:
    """The shorter keys that a lock can have: WHOLE, the table, and then one more of its values each."""
    starts, end = [WHOLE] if key else [], TABLE_BYTES
    while end < len(key):
        starts.append(key[:end])
        if size := _VALUE_BYTES.get(key[end]):
            end += size
        elif key[end] in b"tb":
            end += 5 + int.from_bytes(key[end + 1 : end + 5])
        else:  # It names values of an index, and has no parts.
            break
    return starts


@lru_cache(maxsize=256)
def _covering(start: bytes, mode: int) -> Locks:
    fence = [(WHOLE, FENCING)] if start == WHOLE else []
    return (*fence, *[(start, other) for other in _CLASHING[mode]])


def f_withIntentions(locks: Locks) -> Locks:
    return (*locks, *{(start, mode + INTENTION): None for key, mode in locks for start in _starts(key)})


def f_isIntention(mode: int) -> bool:
    """As a comparison in a rule, this would have all locks kept in order."""
    return mode >= INTENTION


def f_clashing(locks: Locks) -> Locks:
    """The locks and intentions of others that would be in the way of these."""
    found: list[tuple[bytes, int]] = []
    for start, mode in {(start, mode): None for key, mode in locks for start in _starts(key)}:
        found += _covering(start, mode) if len(start) <= TABLE_BYTES else [(start, each) for each in _CLASHING[mode]]
    for key, mode in locks:
        for other in _CLASHING[mode]:
            found += (key, other), (key, other + INTENTION)
        if not key:
            found.append((WHOLE, FENCING))
    return tuple(found)


add_function(f_withIntentions)
add_function(f_isIntention)
add_function(f_clashing)
