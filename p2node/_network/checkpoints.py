"""Runs checkpoints on a thread, and keeps the write-ahead log near its limit by a moment without snapshots."""

from collections.abc import Callable
from contextlib import suppress

import trio

from p2node._disk.write_ahead_log import LEAST_LIMIT_BYTES, WriteAheadLog
from p2node._network.driver import Driver
from p2node._network.jobs import Jobs
from p2node._network.ticks import tick

_POLL_S = 0.01
_GRACE_S = 0.5  # For held snapshots to end by themselves, as those of most queries do.
_FIRST_PATIENCE_S = 2.0


async def bound_log(driver: Driver, log: WriteAheadLog, limit_bytes: int | None, say: Callable[[str], None]) -> None:
    """A running job is never broken off. If one outlasts the wait, the next wait is twice as long."""
    patience_s, stuck_at_bytes = _FIRST_PATIENCE_S, 0
    while True:
        await tick()
        if log.is_behind:
            await _copy(log)
        size_bytes = log.size_bytes()
        stuck_at_bytes = stuck_at_bytes if size_bytes >= stuck_at_bytes else 0
        if size_bytes <= LEAST_LIMIT_BYTES:
            continue
        limit = limit_bytes or log.default_limit_bytes()
        if size_bytes <= max(limit, stuck_at_bytes + limit // 2):
            continue
        with driver.jobs.pinning_nothing():
            if not await _unpinned(driver.jobs, _GRACE_S):
                say(f"the write-ahead log is over its --wal-limit of {limit >> 20:,} MiB, so snapshots are given up")
                driver.jobs.lose_snapshots()
            is_unpinned = await _unpinned(driver.jobs, patience_s)
            await _copy(log)
            if is_unpinned and driver.sync():
                log.empty()
        patience_s = _FIRST_PATIENCE_S if is_unpinned else 2 * patience_s
        stuck_at_bytes = log.size_bytes()


async def _copy(log: WriteAheadLog) -> None:
    with suppress(RuntimeError):  # No thread could be started.
        await trio.to_thread.run_sync(log.copy_to_store)


async def _unpinned(jobs: Jobs, within_s: float) -> bool:
    with trio.move_on_after(within_s):
        while jobs.has_snapshots:
            await trio.sleep(_POLL_S)
    return not jobs.has_snapshots
