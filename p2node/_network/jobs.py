"""Runs background jobs on threads, each on a snapshot of the store."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import apsw
import trio

from elements.errors import Refused
from elements.program import Relation
from elements.runtime.stages import MAX_HELD_SNAPSHOTS, BackgroundJob, Snapshot
from elements.state.sqlite import HEAP, rollback
from elements.values import Row
from p2node._cores import cores
from p2node._network import descriptors
from p2node._network.outbox import Outbox
from p2node._network.priority import lower_priority

MAX_JOBS = 100_000
_MAX_PINS = 256  # Each takes a connection to the store. A job beyond them gets its snapshot when one is free.
_CROWD = 32
_THREADS = 4
_URGENT_THREADS = 8
_HEAD_START_S = 0.05
_LONG_S, _LONG_THREADS = 3, 16  # One slow call of a function cannot be interrupted, and must not hold up other jobs.
_MAX_IDLE = 16
_WARM_BYTES = 64 * 2**20  # A page from the cache needs no system call and no checksum, which speeds a scan by half.
_INTERRUPT_EVERY_S = 0.02


def _start_lowly(work: Callable[[], None]) -> None:
    def lowly() -> None:
        lower_priority()
        work()

    trio.lowlevel.start_thread_soon(lowly, lambda outcome: None)


def _start_urgently(work: Callable[[], None]) -> None:
    """One of trio's threads may have had its priority lowered, which cannot be undone."""
    threading.Thread(target=work, daemon=True).start()


class _Lane:
    """Jobs of one priority, which wait only for each other.

    A thread that loses its core while it holds the GIL stalls the steps until its rivals for that core have run. So
    only `spare_cores` jobs start together, and the next when one has ended or has proved to be long.
    """

    def __init__(self, turns: int, spare_cores: int, start_thread: Callable[[Callable[[], None]], None]) -> None:
        self.start_thread = start_thread
        self.head_starts = trio.CapacityLimiter(spare_cores)
        self.turns = trio.CapacityLimiter(turns)
        self.long_turns = trio.CapacityLimiter(_LONG_THREADS)
        self.threads = trio.CapacityLimiter(_MAX_PINS + MAX_HELD_SNAPSHOTS)  # Also of jobs that wait for a reader.
        self.pins = 0
        self.unpinned: deque[BackgroundJob] = deque()


class _Run:
    """One job, from its wait for a thread to its end."""

    def __init__(self, job: BackgroundJob, connection: apsw.Connection | None, lane: _Lane) -> None:
        self.job, self.connection, self.lane = job, connection, lane
        self.error: Exception | None = None
        self.is_intact = True  # Whether the connection is as it was before the job.
        self.waiting = trio.CancelScope()
        self.handover = threading.Lock()  # Held from an output's leaving the thread until there is room for the next.
        self.on_room: Callable[[], None] = self.handover.release
        self._limiters: list[trio.CapacityLimiter] = []

    async def acquire(self, limiter: trio.CapacityLimiter) -> None:
        await limiter.acquire_on_behalf_of(self)
        self._limiters.append(limiter)

    def give_up(self, limiter: trio.CapacityLimiter) -> None:
        if limiter in self._limiters:
            self._limiters.remove(limiter)
            limiter.release_on_behalf_of(self)

    def give_up_all(self) -> None:
        while self._limiters:
            self._limiters.pop().release_on_behalf_of(self)

    def interrupt(self) -> None:
        if self.connection:
            with suppress(apsw.Error):
                self.connection.interrupt()

    def work(self, deliver: Callable[[Relation, Row], None]) -> None:
        """On the job's thread. The savepoint takes its temporary tables away, and shows that the pin has lasted."""
        try:
            if self.connection:
                self.connection.execute("SAVEPOINT job")
            with closing(self.job.run(self.connection)) as outputs:
                for relation, row in outputs:
                    deliver(relation, row)
                    if self.job.is_dropped:
                        break
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # An open cursor there would block the next job's DROP.
            self.error = error
        try:
            if self.connection:
                self.connection.execute("ROLLBACK TO job")
                self.connection.execute("RELEASE job")
        except apsw.Error:
            self.is_intact = False


class Jobs:
    def __init__(
        self,
        nursery: trio.Nursery,
        open_reader: Callable[[], apsw.Connection],
        on_output: Callable[[BackgroundJob, Relation, Row], list[Outbox]],
        on_failure: Callable[[BackgroundJob, Exception], None],
    ) -> None:
        """`on_output` returns the congested queues that the output has added to."""
        self._nursery, self._open_reader = nursery, open_reader
        self._on_output, self._on_failure = on_output, on_failure
        spare_cores = max(1, cores() - 1)
        self._lanes = (
            _Lane(_THREADS, spare_cores, _start_lowly),
            _Lane(_URGENT_THREADS, _URGENT_THREADS, _start_urgently),
        )
        self._idle: list[apsw.Connection] = []
        self._warm: apsw.Connection | None = None  # The one reader with a large cache. It is the first to be used.
        self._pinned: set[apsw.Connection] = set()
        self._may_pin = True
        self._doomed: set[Snapshot] = set()  # Lost as soon as their running jobs end.
        self._spoiled: set[apsw.Connection] = set()  # Not to be used again after their present snapshot.
        self._runs: dict[object, _Run] = {}  # By held snapshot, or else by the run itself.
        self._held: dict[Snapshot, apsw.Connection] = {}
        self._queues: dict[Snapshot, deque[BackgroundJob]] = {}  # Each has a task, which frees a released snapshot.
        self._queued = 0
        self._finished = trio.lowlevel.ParkingLot()

    def start(self, job: BackgroundJob) -> None:
        """Run the job when a thread is free, on its snapshot or on the store as it is now.

        Raises Refused or apsw.Error.
        """
        if job.is_dropped:
            return
        lane = self._lanes[job.is_urgent]
        if (self._queued if job.snapshot else len(lane.unpinned)) >= MAX_JOBS:
            raise Refused(f"this node is at its limit of {MAX_JOBS:,} background jobs")
        if job.snapshot:
            if job.snapshot not in self._queues:
                self._queues[job.snapshot] = deque()
                self._nursery.start_soon(self._run_queue, job.snapshot)
            self._queues[job.snapshot].append(job)
            self._queued += 1
        elif lane.pins >= _MAX_PINS or (job.reads_store and not self._may_pin):
            lane.unpinned.append(job)
        else:
            self._nursery.start_soon(self._run_alone, job, self._pin() if job.reads_store else None)
            lane.pins += 1

    def hold(self, snapshot: Snapshot) -> None:
        if self._may_pin and not snapshot.is_released and len(self._held) < MAX_HELD_SNAPSHOTS:
            with suppress(Refused, apsw.Error):  # It is lost, as its jobs will be told.
                self._held[snapshot] = self._pin()

    def release(self, snapshot: Snapshot) -> None:
        if snapshot in self._runs:
            self._nursery.start_soon(self._interrupt, snapshot)
        elif snapshot not in self._queues:
            self._free(snapshot)

    @property
    def has_snapshots(self) -> bool:
        return bool(self._pinned)

    @contextmanager
    def pinning_nothing(self) -> Iterator[None]:
        """Meanwhile a new job waits for its snapshot, and a new held snapshot is lost."""
        self._may_pin = False
        try:
            yield
        finally:
            self._may_pin = True
        for lane in self._lanes:
            self._start_waiting(lane)

    def lose_snapshots(self) -> None:
        """All that are held. A job that is running on one has it to its end."""
        self._doomed = self._held.keys() & self._runs.keys()
        for snapshot in self._held.keys() - self._doomed:
            self._free(snapshot)

    @property
    def are_under_way(self) -> bool:
        return bool(self._queues or self._lanes[0].pins or self._lanes[1].pins)

    @property
    def is_crowded(self) -> bool:
        return sum(lane.pins for lane in self._lanes) > _CROWD

    async def wait_for_room(self) -> None:
        if self.is_crowded:
            await self._finished.park()

    def close(self) -> None:
        for run in self._runs.values():
            run.interrupt()
        for snapshot in self._held.keys() - self._runs.keys():
            self._free(snapshot)
        for reader in self._idle:
            reader.close()

    def _pin(self) -> apsw.Connection:
        if not self._idle and len(self._pinned) >= descriptors.most_readers():
            raise Refused(f"this node is {descriptors.shortage()}")
        try:
            connection = self._idle.pop() if self._idle else self._open_reader()
            if self._warm is None:
                connection.pragma("cache_size", -min(_WARM_BYTES, HEAP.limit_bytes // 8 or _WARM_BYTES) // 1024)
                self._warm = connection
            connection.execute("BEGIN")
            connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()  # BEGIN alone pins nothing.
        except apsw.CantOpenError:
            if descriptors.are_short():  # SQLite does not say why, and this is no fault of the store.
                raise Refused(f"this node is {descriptors.shortage()}") from None
            raise
        self._pinned.add(connection)
        return connection

    async def _run_alone(self, job: BackgroundJob, connection: apsw.Connection | None) -> None:
        lane = self._lanes[job.is_urgent]
        await self._run(_Run(job, connection, lane))
        lane.pins -= 1
        if connection:
            self._recycle(connection)
        self._start_waiting(lane)
        self._finished.unpark_all()

    def _start_waiting(self, lane: _Lane) -> None:
        while self._may_pin and lane.unpinned and lane.pins < _MAX_PINS:
            waiting = lane.unpinned.popleft()
            try:
                self.start(waiting)
            except (Refused, apsw.Error) as error:
                self._on_failure(waiting, error)

    async def _run_queue(self, snapshot: Snapshot) -> None:
        queue = self._queues[snapshot]
        while queue and not snapshot.is_released:
            job = queue.popleft()
            self._queued -= 1
            run = _Run(job, self._held.get(snapshot), self._lanes[job.is_urgent])
            await self._run(run)
            if not run.is_intact or snapshot in self._doomed:
                self._free(snapshot)
        self._queued -= len(self._queues.pop(snapshot))
        if snapshot.is_released:
            self._free(snapshot)

    async def _run(self, run: _Run) -> None:
        job, token, ended = run.job, trio.lowlevel.current_trio_token(), trio.Event()

        def deliver(relation: Relation, row: Row) -> None:
            """The job makes its next output while the node takes this one."""
            run.handover.acquire()
            token.run_sync_soon(self._deliver, run, relation, row)

        def work() -> None:
            try:
                run.work(deliver)
            finally:
                with suppress(trio.RunFinishedError):
                    token.run_sync_soon(end)

        def end() -> None:
            if run.handover.locked():  # Its last output has met congestion, which the snapshot's next job would add to.
                run.on_room = ended.set
            else:
                ended.set()

        self._runs[job.snapshot or run] = run
        with run.waiting:
            await run.acquire(run.lane.threads)
            await run.acquire(run.lane.head_starts)
            await run.acquire(run.lane.turns)
        if not job.is_dropped:
            try:
                run.lane.start_thread(work)
            except RuntimeError as error:
                run.error = error
            else:
                with trio.move_on_after(_HEAD_START_S):
                    await ended.wait()
                run.give_up(run.lane.head_starts)
                with trio.move_on_after(_LONG_S):
                    await ended.wait()
                if not ended.is_set() and run.lane.long_turns.available_tokens:
                    await run.acquire(run.lane.long_turns)
                    run.give_up(run.lane.turns)
                await ended.wait()
        run.give_up_all()
        del self._runs[job.snapshot or run]
        if run.connection and (run.error or not run.is_intact):
            self._spoiled.add(run.connection)
        if run.error and not job.is_dropped:
            self._on_failure(job, run.error)

    def _deliver(self, run: _Run, relation: Relation, row: Row) -> None:
        is_wanted = not (run.job.is_dropped or self._nursery.cancel_scope.cancel_called)
        if is_wanted and (congested := self._on_output(run.job, relation, row)):
            self._nursery.start_soon(self._wait_for_readers, run, congested)
        else:
            run.handover.release()

    async def _wait_for_readers(self, run: _Run, congested: list[Outbox]) -> None:
        run.give_up(run.lane.turns)  # One slow reader must not hold up the jobs of others.
        with trio.CancelScope() as run.waiting:
            for outbox in congested:
                await outbox.wait_for_room()
            await run.acquire(run.lane.turns)
        run.on_room()

    async def _interrupt(self, snapshot: Snapshot) -> None:
        """Again and again, since SQLite forgets an interrupt that comes between two statements.

        Not at once: most such jobs have given their last output, and an interrupt would spoil their reader.
        """
        while run := self._runs.get(snapshot):
            run.waiting.cancel()
            await trio.sleep(_INTERRUPT_EVERY_S)
            if self._runs.get(snapshot) is run:
                run.interrupt()

    def _free(self, snapshot: Snapshot) -> None:
        self._doomed.discard(snapshot)
        if snapshot in self._held:
            self._recycle(self._held.pop(snapshot))

    def _recycle(self, reader: apsw.Connection) -> None:
        self._pinned.discard(reader)
        if reader not in self._spoiled and (len(self._idle) < _MAX_IDLE or reader is self._warm):
            with suppress(apsw.Error):
                rollback(reader)
                if reader.txn_state() == apsw.SQLITE_TXN_NONE:  # A cursor that is still open keeps the old snapshot.
                    self._idle.insert(len(self._idle) - (self._idle[-1:] == [self._warm]), reader)
                    return
        if reader is self._warm:
            self._warm = None
        self._spoiled.discard(reader)
        reader.close()
