"""Keeps a node within --memory-limit."""

import ctypes
import gc
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
import trio

from elements.errors import Error
from elements.state.sqlite import HEAP
from p2node._network import cgroups
from p2node._network.ticks import tick

LEAST_LIMIT_BYTES = 128 * 2**20
_C_LIBRARY = ctypes.CDLL(None)
_TIDY_EVERY_S = 2.0
_COLLECT_EVERY_S = 5.0
_COLLECTING_SHARE = 0.005  # Of the time, at most: a large heap is walked less often.


def default_limit() -> int:
    available = min([int(psutil.virtual_memory().total), *cgroups.memory_limits()])
    return max(available * 3 // 4, LEAST_LIMIT_BYTES)


def set_limit(limit_bytes: int | None) -> int:
    """Returns the limit that applies."""
    if limit_bytes is None:
        limit_bytes = default_limit()
    if limit_bytes < LEAST_LIMIT_BYTES:
        raise Error(f"a node needs a --memory-limit of at least {LEAST_LIMIT_BYTES >> 20}M")
    HEAP.limit_bytes = limit_bytes // 2  # One row could outgrow the limit between two looks.
    HEAP.enforce()
    return limit_bytes


def _give_back() -> None:
    """glibc keeps the gaps that jobs leave in each thread's heap, so a busy node would creep upwards."""
    with suppress(AttributeError):  # No other C library has it.
        _C_LIBRARY.malloc_trim(0)


async def collect_cycles() -> None:
    """Python's collector counts objects, so it misses that a few dead ones can hold whole SQLite databases."""
    took_s = 0.0
    while True:
        await trio.sleep(max(_COLLECT_EVERY_S, took_s / _COLLECTING_SHARE))
        started = time.thread_time()
        gc.collect()
        _give_back()
        took_s = time.thread_time() - started


def _meter() -> Callable[[], int]:
    """On Linux, psutil opens a file for each look, and would fail just when the node is out of descriptors."""
    try:
        sizes = os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:
        process = psutil.Process()
        return lambda: int(process.memory_info().rss)
    return lambda: int(os.pread(sizes, 256, 0).split()[1]) * mmap.PAGESIZE


async def watch(limit_bytes: int, shed: Callable[[str], None]) -> None:
    """Call `shed`, with the reason, again and again while the process is over the limit."""
    resident_bytes, tidied_at = _meter(), -_TIDY_EVERY_S
    while True:
        await tick()
        if resident_bytes() <= limit_bytes:
            continue
        if trio.current_time() - tidied_at > _TIDY_EVERY_S:
            tidied_at = trio.current_time()
            gc.collect()
        _give_back()
        if resident_bytes() > limit_bytes:
            shed(f"over its memory limit of {limit_bytes / 2**20:,.0f} MiB")
