"""Shares out the process's file descriptors, so that clients cannot take those that peers and the store need.

The system always hands out the lowest free number. Clients may keep only numbers in the lower half of the limit, so
nothing has to be counted, and the upper half is a reserve. Readers of the store may fill half of that.
"""

import errno
import os
import resource
from contextlib import suppress

_WANTED = 16_384, 10_240  # For the limits on connections, peers and jobs together; or the most that macOS may allow.


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        with suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
            return


def limit() -> int:
    """Asked afresh, since it can be changed from outside."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft >= 0 else 2**31


def is_reserved(descriptor: int) -> bool:
    return descriptor >= limit() // 2


def most_readers() -> int:
    return max(limit() // 8, 1)  # Each opens the store and its write-ahead log.


def is_shortage(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def are_short() -> bool:
    """Whether there are too few for one more reader."""
    try:
        pair = os.pipe()
    except OSError:
        return True
    for descriptor in pair:
        os.close(descriptor)
    return False


def shortage() -> str:
    return f"out of file descriptors, at its limit of {limit():,} open files (ulimit -n)"


class Spare:
    """One descriptor, kept so that a node which has no other can still tell a caller why."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def take(self) -> None:
        if self._descriptor is None:
            with suppress(OSError):
                self._descriptor = os.open(os.devnull, os.O_RDONLY)

    def give_up(self) -> bool:
        """Return whether there was one."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is not None
