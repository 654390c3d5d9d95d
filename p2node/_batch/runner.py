"""The client of a run: it feeds the records and fetches the results. The cluster has the state, and supervises."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import msgpack

from dbops.jobs.code import Order, Step
from dbops.jobs.inboxes import DONE, OUTPUT, REJECTED
from dbops.jobs.records import Keyed, opened
from dbops.jobs.run_row import RunRow
from elements.errors import Error
from p2node._batch import results
from p2node._batch.inputs import Source, Spooled, digest_of
from p2node._batch.results import Destination
from p2node._client.connection import Connection
from p2node._client.requests import Requests
from p2node._errors import OperationalError, ProgrammingError, Unavailable, error_named

_FEED_S = 0.4  # Then it takes the next report, so that the run goes on and its failure is seen.

Counts = Sequence[Sequence[int]]  # By step, and by kind.
Progress = Callable[[Sequence[Step], Counts, int], None]  # It is also told how many records are yet to be fed.


class Summary(NamedTuple):
    records: int
    rejected: int
    output: int  # How many records the last step yielded.
    was_finished: bool = False  # Before this call or by another client, which then has the output and rejects.
    conflicts: int = 0  # How many chunks lost their locks to another transaction during this call, and ran again.


class _Report(NamedTuple):
    """The record `runReport` of dbops/jobs/supervisor.olg."""

    is_over: bool
    counts: Counts  # Empty if the round has not counted.
    room: int
    conflicts: int
    failure: tuple[str, str] | None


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
        raw: bool = False,
        on_formula: Callable[[], None] = lambda: None,
    ) -> None:
        self._store = partial(results.store, raw=raw, on_formula=on_formula)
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

    def _find(self) -> RunRow | None:
        return next((RunRow(*row) for row in self._ask("find", self._job, self._name)), None)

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
        with tempfile.TemporaryFile() as file:
            spooled = Spooled(file, source, self._steps[0])
            run = self._open(spooled) if run is None else run
            # A query can give other rows each time, so only the client that began a run may feed it. No step has run.
            while source.query and run.fed < run.records and run.tag != self._tag:
                self._compare(run, spooled.digest)
                self._ask("discard", *run[:3], True)
                run = self._open(spooled)
            self._compare(run, spooled.digest)
            return self._complete(run, spooled.batches(run.fed), is_query=bool(source.query))

    def _open(self, spooled: Spooled) -> RunRow:
        """Another client's run, if that has come first."""
        about = msgpack.packb(self._steps), spooled.digest, spooled.count, self._output is not None
        self._ask("found")
        self._ask("open", self._job, self._name, self._tag, *about)
        return self._again(None)

    def _again(self, tag: str | None) -> RunRow:
        if (run := self._find()) is None or tag not in (None, run.tag):
            raise Unavailable(f"another client has discarded the run {self._name}, or begun it again")
        return run

    def _compare(self, run: RunRow, digest: str) -> None:
        named = f"the run {self._name} of {self._job}"
        if run.input != digest:
            raise ProgrammingError(f"{named} began with a different input; give that, or another name for this run")
        if run.steps != msgpack.packb(self._steps):
            raise ProgrammingError(f"{named} began with different steps, tables or keys, and cannot go on with these")
        if run.finished is None and run.wants_output and self._output is None:
            raise ProgrammingError(f"{named} began with a place for its output, and needs one again")

    def _complete(self, run: RunRow, batches: Iterator[list[Keyed]], *, is_query: bool) -> Summary:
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

    def _finish(self, run: RunRow, batches: Iterator[list[Keyed]], is_query: bool) -> Summary:
        order = Order(self._job, self._digest, run.tag, self._rejects is not None)
        try:
            counts = self._work(run, order, batches, is_query)
        except (Error, KeyboardInterrupt):
            self._halt(order)
            raise
        self._halt(order)
        rejected, output = sum(own[REJECTED] for own in counts), counts[-1][OUTPUT]
        if self._rejects is not None:
            self._store(self._rejects, map(results.as_reject, self._results(run, counts, REJECTED)))
        elif rejected:
            raise ProgrammingError(f"the run has rejected {rejected:,} of its records, so it needs a place for rejects")
        if self._output is not None:
            self._store(self._output, map(opened, self._results(run, counts, OUTPUT)))
        self._ask("finish", *run[:3], rejected, output)
        self._ask("tidy")
        return Summary(run.records, rejected, output, conflicts=self._conflicts)

    def _results(self, run: RunRow, counts: Counts, kind: int) -> Iterator[bytes]:
        for number in [number for number, own in enumerate(counts) if own[kind]]:
            left = counts[number][kind]
            for records in map(msgpack.unpackb, self._node.values("results", run.tag, number, kind)):
                left -= len(records)
                yield from records
            if left:  # Another client has finished the run, and its file must not give way to a shorter one.
                raise OperationalError(f"{left:,} of the run's results are gone")

    def _work(self, run: RunRow, order: Order, batches: Iterator[list[Keyed]], is_query: bool) -> Counts:
        """Feeds as much as each report has room for, until one says that the run is over."""
        fed = run.fed
        counts: Counts = [(0,) * 4] * len(self._steps)
        while True:
            # A job may change what its query gives, so that is stored whole before any step runs.
            intake = "fed" if fed == run.records else "storing" if is_query else "feeding"
            report = _Report(*self._ask("supervise", self._tag, order, self._steps, self._node.timeout_s, intake))
            if report.failure:
                raise error_named(*report.failure)
            counts, self._conflicts = report.counts or counts, max(self._conflicts, report.conflicts)
            self._progress(self._steps, counts, run.records - fed)
            if report.is_over:
                return _checked(counts, run)
            limit, until = min(fed + report.room, run.records), self._now() + _FEED_S
            while fed < limit and self._now() < until:
                batch = next(batches)
                self._ask("feed", *run[:3], fed, msgpack.packb(batch))
                fed += len(batch)
            self._node.check_uninterrupted()

    def _halt(self, order: Order) -> None:
        """Lets the running chunks end, so that the tables stand still by the time that the user looks."""
        with suppress(Error):
            if self._node.is_connected:
                self._ask("halt", self._tag, order)


def _checked(counts: Counts, run: RunRow) -> Counts:
    if counts[0][DONE] != run.records:
        taken = f"{counts[0][DONE]:,} of the run's {run.records:,} records"
        raise OperationalError(f"the first step has taken {taken}, and the rest are lost, as after forget --force")
    return counts
