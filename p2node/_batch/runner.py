"""Drives one run of a job: feeds it, keeps the nodes at work, and fetches its results. The cluster has its state."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

import msgpack

from dbops.jobs.code import Step
from dbops.jobs.inboxes import DONE, OUTPUT, REJECTED, WAITING
from dbops.jobs.records import Keyed, opened
from dbops.jobs.run_row import Run
from elements.errors import Error
from p2node._batch import results
from p2node._batch.inputs import Source, Spooled, digest_of
from p2node._batch.results import Destination
from p2node._client.connection import Connection
from p2node._client.requests import Requests
from p2node._errors import OperationalError, ProgrammingError, Unavailable, error_named

_MOST_WAITING = 100_000  # Records that steps could take. Beyond that, the input waits in its file.
_LEAST_PAUSE_S, _MOST_PAUSE_S = 0.02, 0.4

Counts = Sequence[Sequence[int]]  # By step, and by kind.
Progress = Callable[[Sequence[Step], Counts, int], None]  # It is also told how many records are yet to be fed.


class Summary(NamedTuple):
    records: int
    rejected: int
    output: int  # How many records the last step yielded.
    was_finished: bool = False  # Before this call or by another client, which then has the output and rejects.
    conflicts: int = 0  # How many chunks lost their locks to another transaction during this call, and ran again.


class Runner:
    """For one start of a run: its tag tells the nodes that start from all others."""

    def __init__(
        self,
        db: Connection,
        job: str,
        name: str,
        output: Destination | None = None,
        rejects: Destination | None = None,
        progress: Progress = lambda *_: None,
    ) -> None:
        if db.in_transaction:
            raise ProgrammingError("cannot run a job within a transaction: commit or roll back first")
        if not isinstance(name, str) or not name or not (job + name).isprintable():
            raise ProgrammingError("a job and its run each need a name of printable characters")
        self._job, self._name, self._progress = job, name, progress
        self._output, self._rejects = output, rejects
        self._node = Requests(db)
        self._ask, self._now = self._node.ask, self._node.now
        self._tag = sha256(f"{db.address} {self._now()} {job} {name}".encode()).hexdigest()[:16]
        self._conflicts = 0

    def _find(self) -> Run | None:
        return next((Run(*row) for row in self._ask("find", self._job, self._name)), None)

    def discard(self) -> None:
        if (run := self._find()) is None:
            raise ProgrammingError(f"the job {self._job} has no run {self._name}")
        self._ask("discard", *run[:3], False)
        self._ask("tidy")

    def run(self, source: Source, digest: str = "") -> Summary:
        """`digest` is of the job's code, if the client has that too."""
        results.check(self._output)
        results.check(self._rejects)
        run = self._find()
        if run and run.finished is not None:
            self._steps = [Step(*step) for step in msgpack.unpackb(run.steps, use_list=False)]
        else:
            self._digest, steps = self._ask("describe", self._job, digest)
            self._steps = [Step(*step) for step in steps]
        if run and source.query:
            self._compare(run, digest_of(source.query))
            if run.fed == run.records:
                return self._complete(run, iter(()), is_query=True)
        with Spooled(source, self._steps[0]) as spooled:
            run = self._open(spooled) if run is None else run
            # A query can give other rows each time, so only the client that began a run may feed it. No step has run.
            while source.query and run.fed < run.records and run.tag != self._tag:
                self._compare(run, spooled.digest)
                self._ask("discard", *run[:3], True)
                run = self._open(spooled)
            self._compare(run, spooled.digest)
            return self._complete(run, spooled.batches(run.fed), is_query=bool(source.query))

    def _open(self, spooled: Spooled) -> Run:
        """Another client's run, if that has come first."""
        about = msgpack.packb(self._steps), spooled.digest, spooled.count, self._output is not None
        self._ask("found")
        self._ask("open", self._job, self._name, self._tag, *about)
        return self._again(None)

    def _again(self, tag: str | None) -> Run:
        if (run := self._find()) is None or tag not in (None, run.tag):
            raise Unavailable(f"another client has discarded the run {self._name}, or begun it again")
        return run

    def _compare(self, run: Run, digest: str) -> None:
        named = f"the run {self._name} of {self._job}"
        if run.input != digest:
            raise ProgrammingError(f"{named} began with a different input; give that, or another name for this run")
        if run.steps != msgpack.packb(self._steps):
            raise ProgrammingError(f"{named} began with different steps, tables or keys, and cannot go on with these")
        if run.finished is None and run.wants_output and self._output is None:
            raise ProgrammingError(f"{named} began with a place for its output, and needs one again")

    def _complete(self, run: Run, batches: Iterator[list[Keyed]], *, is_query: bool) -> Summary:
        if run.finished is None:
            self._ask("furnish", run.tag, self._steps)
            run = self._again(run.tag)._replace(fed=run.fed)
        if run.finished is None:
            try:
                return self._finish(run, batches, is_query)
            except OperationalError as error:  # Its records may be gone because another client has finished it.
                if type(error) is not OperationalError or (run := self._again(run.tag)).finished is None:
                    raise
        self._ask("tidy")
        return Summary(run.records, run.rejected, run.output, was_finished=True)

    def _finish(self, run: Run, batches: Iterator[list[Keyed]], is_query: bool) -> Summary:
        try:
            counts = self._work(run, batches, is_query)
        except (Error, KeyboardInterrupt):
            with suppress(Error):
                self._halt(run)
            raise
        rejected, output = sum(own[REJECTED] for own in counts), counts[-1][OUTPUT]
        if self._rejects is not None:
            results.store(self._rejects, map(results.as_reject, self._results(run, counts, REJECTED)))
        elif rejected:
            raise ProgrammingError(f"the run has rejected {rejected:,} of its records, so it needs a place for rejects")
        if self._output is not None:
            results.store(self._output, map(opened, self._results(run, counts, OUTPUT)))
        self._ask("finish", *run[:3], rejected, output)
        self._ask("tidy")
        return Summary(run.records, rejected, output, conflicts=self._conflicts)

    def _results(self, run: Run, counts: Counts, kind: int) -> Iterator[bytes]:
        for number in [number for number, own in enumerate(counts) if own[kind]]:
            left = counts[number][kind]
            for records in map(msgpack.unpackb, self._node.values("results", run.tag, number, kind)):
                left -= len(records)
                yield from records
            if left:  # Another client has finished the run, and its file must not give way to a shorter one.
                raise OperationalError(f"{left:,} of the run's results are gone")

    def _work(self, run: Run, batches: Iterator[list[Keyed]], is_query: bool) -> Counts:
        """Steps open up to the next that is grouped, which waits until all before it have nothing left."""
        fed, steps = run.fed, self._steps
        barriers = deque([*(number for number, step in enumerate(steps) if step.is_grouped), len(steps)])
        counts: Counts = ((0,) * 4,) * len(steps)
        began = moved_at = self._now()
        while True:
            # A job may change what its query gives, so that is stored whole before any step runs.
            open_steps = 0 if is_query and fed < run.records else barriers[0]
            until = self._now() + min(max((self._now() - began) / 20, _LEAST_PAUSE_S), _MOST_PAUSE_S)
            is_busy, waiting = self._order(run, open_steps), sum(own[WAITING] for own in counts[:open_steps])
            while fed < run.records and waiting < _MOST_WAITING:
                batch = next(batches)
                self._ask("feed", *run[:3], fed, msgpack.packb(batch))
                fed, waiting, is_busy = fed + len(batch), waiting + len(batch), True
                if self._now() >= until:
                    break
            self._node.sleep(until - self._now())
            self._node.check_uninterrupted()
            before, counts = counts, self._ask("count", run.tag, False)
            is_still = not is_busy and counts == before
            if is_still and fed == run.records and not _are_waiting(counts[: barriers[0]]):  # This count takes locks.
                counts = self._ask("count", run.tag, True)
                while barriers and not _are_waiting(counts[: barriers[0]]):
                    barriers.popleft()
            self._progress(steps, counts, run.records - fed)
            if not barriers:
                self._order(run, 0)
                return _checked(counts, run)
            if not is_still:
                moved_at = self._now()
            elif self._now() - moved_at > self._node.timeout_s:
                raise Unavailable(f"no record has moved for {self._node.timeout_s:g} s; see p2node status")

    def _order(self, run: Run, open_steps: int, is_halting: bool = False) -> bool:
        """Returns whether a chunk is running."""
        order = self._job, self._digest, run.tag, open_steps, self._rejects is not None
        replies = self._ask("work", self._tag, order)
        self._conflicts = max(self._conflicts, sum(conflicts for _, conflicts, _ in replies))
        if not is_halting and (troubles := [trouble for *_, own in replies for trouble in own]):
            raise error_named(*troubles[0])
        return any(busy for busy, _, _ in replies)

    def _halt(self, run: Run) -> None:
        """Lets the running chunks end, so that the tables stand still by the time that the user looks."""
        deadline = self._now() + 5
        while self._node.is_connected and self._order(run, 0, is_halting=True) and self._now() < deadline:
            self._node.sleep(_LEAST_PAUSE_S)


def _are_waiting(counts: Counts) -> bool:
    return any(own[WAITING] for own in counts)


def _checked(counts: Counts, run: Run) -> Counts:
    if counts[0][DONE] != run.records:
        taken = f"{counts[0][DONE]:,} of the run's {run.records:,} records"
        raise OperationalError(f"the first step has taken {taken}, and the rest are lost, as after forget --force")
    return counts
