"""Runs background jobs on low-priority threads, each on a snapshot of the store."""

import os
import sqlite3
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio

from elements.errors import Refused
from elements.program import Relation
from elements.runtime.stages import BackgroundJob
from elements.values import Row
from p2node._network.outbox import Outbox

MAX_JOBS = 100_000
_MAX_PINS = 256  # Each takes a connection to the store. A job beyond them gets its snapshot when one is free.
_CROWD = 32
_THREADS = 4


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere a priority belongs to the whole process.
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


class Jobs:
    def __init__(
        self,
        nursery: trio.Nursery,
        open_reader: Callable[[], sqlite3.Connection],
        on_output: Callable[[BackgroundJob, Relation, Row], list[Outbox]],
        on_failure: Callable[[BackgroundJob, Exception], None],
    ) -> None:
        """`on_output` returns the congested queues that the output has added to."""
        self._nursery, self._open_reader = nursery, open_reader
        self._on_output, self._on_failure = on_output, on_failure
        self._threads = trio.CapacityLimiter(_THREADS)
        self._unlimited = trio.CapacityLimiter(_MAX_PINS)
        self._idle: list[sqlite3.Connection] = []
        self._pinned: set[sqlite3.Connection] = set()
        self._unpinned: deque[BackgroundJob] = deque()
        self._finished = trio.lowlevel.ParkingLot()

    def start(self, job: BackgroundJob) -> None:
        """Pin the store as it is now, and run the job when a thread is free. Raises Refused or sqlite3.Error."""
        if len(self._pinned) >= _MAX_PINS:
            if len(self._unpinned) >= MAX_JOBS:
                raise Refused(f"this node is at its limit of {MAX_JOBS:,} background jobs")
            self._unpinned.append(job)
            return
        snapshot = self._idle.pop() if self._idle else self._open_reader()
        snapshot.execute("BEGIN")
        snapshot.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()  # BEGIN alone pins nothing.
        self._pinned.add(snapshot)
        self._nursery.start_soon(self._run, job, snapshot)

    async def wait_for_room(self) -> None:
        if len(self._pinned) > _CROWD:
            await self._finished.park()

    def close(self) -> None:
        for snapshot in self._pinned:
            with suppress(sqlite3.Error):
                snapshot.interrupt()
        for reader in self._idle:
            reader.close()

    async def _run(self, job: BackgroundJob, snapshot: sqlite3.Connection) -> None:
        token = trio.lowlevel.current_trio_token()

        def work() -> None:
            _lower_priority()
            for relation, row in job.run(snapshot):
                trio.from_thread.run(self._deliver, job, snapshot, relation, row, trio_token=token)

        await self._threads.acquire_on_behalf_of(snapshot)
        try:
            await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._unlimited)
        except Exception as error:
            snapshot.close()  # The traceback may hold a cursor, which would keep the old snapshot.
            self._on_failure(job, error)
        self._threads.release_on_behalf_of(snapshot)
        self._pinned.remove(snapshot)
        self._recycle(snapshot)
        if self._unpinned:
            waiting = self._unpinned.popleft()
            try:
                self.start(waiting)
            except sqlite3.Error as error:
                self._on_failure(waiting, error)
        self._finished.unpark_all()

    async def _deliver(self, job: BackgroundJob, snapshot: sqlite3.Connection, relation: Relation, row: Row) -> None:
        if congested := self._on_output(job, relation, row):
            self._threads.release_on_behalf_of(snapshot)  # One slow reader must not hold up the jobs of others.
            for outbox in congested:
                await outbox.wait_for_room()
            await self._threads.acquire_on_behalf_of(snapshot)

    def _recycle(self, reader: sqlite3.Connection) -> None:
        with suppress(sqlite3.Error):
            reader.rollback()
            if len(self._idle) < _THREADS:
                self._idle.append(reader)
                return
        reader.close()
