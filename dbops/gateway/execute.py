"""Execute: runs each attempt's generator, turning what it needs into events and the rules' answers into results.

In:  begin, proceed (the need is met), found and batch (rows), siteReported, performed, taskFailed, nestedOver,
     worked, lookIn, more (the client has room), wake, stop.
Out: a need (see model/needs.py), replies to the client, madeProgress, working, and retry, giveUp or finished.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dbops.executor.executions import Pin
from dbops.executor.inflow import Inflow, StreamBroken
from dbops.gateway import system_tables
from dbops.gateway.admission import Admission
from dbops.gateway.progress import Meter
from dbops.gateway.replies import Request
from dbops.gateway.requests import make_request
from dbops.model import needs
from dbops.model.catalog import Group, read_catalog
from dbops.model.clients import admin_in, name_in
from dbops.model.errors import SqlError, described
from dbops.model.keys import widened
from dbops.model.packing import length
from dbops.storage.pacing import Traffic
from dbops.storage.scans import pack_request
from elements.registry import element
from elements.runtime.stages import Context
from elements.state.sqlite import is_damage
from elements.values import ID, Fact, Row, Value

# A read's key is in its scan, its lock and its position, and all must fit in one frame. So a longer key gets its
# table's lock, and its position is cut.
_LONGEST_KEY = 2**16
_STALE_TRIES = 6  # After that, the leaders are asked in the ordinary way.


def _as_it_is(value: Value) -> Callable[[], Value]:
    return lambda: value


class _Run:
    """One attempt. `_finish` turns the value of the next `proceed` into the generator's result."""

    def __init__(self, context: Context, txn: Row, request: Request, attempt: needs.Attempt) -> None:
        self.outputs: list[Fact] = []
        self.is_over = self.is_working = self.is_idle = False
        self._context, self._txn, self._request, self._attempt = context, txn, request, attempt
        self._steps: needs.Steps[Any] | None = None
        self._credit = request.credit
        self.is_own = request.is_own
        self.is_paused = False
        self._meter = Meter(context.now, attempt.timeout_s)
        self._turn: list[bool] = []
        self._inflow = Inflow({})
        self._found: dict[Group, needs.Found] = {}
        self._reports: dict[int, Row] = {}  # By section.
        self._performing: needs.Perform | None = None
        self._phase = ""  # Of the Fetch under way.
        self._finish: Callable[[Value], Callable[[], Any]] = _as_it_is
        self._result: Callable[[], Any] | None = None  # Known, and waiting only for streams to end.

    def _emit(self, name: str, *fields: Value) -> None:
        self.outputs.append(Fact(name, (self._attempt.address, self._txn, *fields)))

    def _end(self, name: str, *fields: Value) -> None:
        self.outputs.append(Fact(name, (self._attempt.address, self._txn[:3], *fields)))
        if self._attempt.ledger:  # What is left in it did not commit.
            self._attempt.ledger.aborted()
        self.stop()

    def _progress(self, phase: str, rows: int) -> None:
        if not (self.is_paused or self.is_idle):  # Then it waits for its client, and its clock has stopped.
            for each in self._meter.add(phase, rows, self._context.now):
                self._emit("madeProgress", *each)

    def handle(self, name: str, fields: Row) -> None:
        """Whatever goes wrong in one statement is that statement's failure, never the node's."""
        try:
            getattr(self, name)(*fields)
        except StreamBroken:
            self._emit("retry", "doubt")
            self.stop()
        except Exception as error:
            self._end("giveUp", *described(error))

    def begin(self, refusal: str | None) -> None:
        if refusal:
            raise SqlError(refusal, "Unavailable")
        self._steps = self._request.steps(self._attempt)
        self._resume(None)

    def proceed(self, value: Value) -> None:
        self._result = self._finish(value)
        if streams := self._resume_if_complete():
            self._emit("enlist", streams, True)
            if self._phase:
                self._emit("working")

    def found(self, group: Group, found: Row) -> None:
        about, pieces, stream = found
        self._found[group] = needs.Found(*about)
        self._take(pieces, [stream] if stream else ())

    def batch(self, execution: int, slot: int, origin: Row, place: Row, rows: bytes | Row, _: str | None) -> None:
        if execution not in self._inflow.sinks:  # It is for a section, or it is late and was for an earlier need.
            # Scans end with their tables. What a query makes of them may be endless, and would fill the disk.
            if self._attempt.may_write or self._attempt.options.download:
                self._progress("reading", length(rows) if rows and isinstance(rows, bytes) else 0)
            return
        source, tag = (execution, origin[0]), origin[1]
        has_ended = self._inflow.take_batch(source, tag, place, slot, rows)
        self._progress(*self._inflow.progress)
        if has_ended and self._result:
            self._emit("streamEnded", execution, self._inflow.expected.get(source))
            self._resume_if_complete()

    def siteReported(self) -> None:
        self._progress("reading", 0)

    def performed(self, execution: int, section: int, report: Row) -> None:
        if self._performing and self._performing.execution == execution:
            self._reports[section] = report
            if len(self._reports) == len(self._performing.sections):
                self._performing = None
                self._resume(self._reports)

    def taskFailed(self, execution: int, error: Row) -> None:
        if self._performing and self._performing.execution == execution:
            self._performing = None
            self._resume(None, SqlError(error[1], error[0]))

    def wake(self, is_contested: bool) -> None:
        if self.is_idle:
            self.is_idle, self._meter = False, Meter(self._context.now, self._attempt.timeout_s)
            self._resume(is_contested)

    def nestedOver(self, result: Value, error: Row | None) -> None:
        self._resume(result, SqlError(error[1], error[0]) if error else None)

    def worked(self) -> None:
        self.is_working = False
        if self.is_over:
            self.stop()
        else:
            self._resume(*self._work_result)

    def lookIn(self) -> None:
        if self.is_working:
            if self._attempt.has_computed:
                self._attempt.has_computed = False
                self._progress("computing", 0)
            self._emit("working")
        elif self._phase and self._result:  # It has its locks and its snapshots.
            self._progress(self._phase, 0)
            self._emit("working")

    def more(self) -> None:
        self._credit += 1
        if self.is_paused:
            self.is_paused = False
            self._resume(None)

    def stop(self) -> None:
        self.is_over = self._attempt.is_cancelled = True
        if self._take_turn():  # Its work has not begun, and may never.
            self.is_working = False
        if self.is_working and (interrupt := self._attempt.interrupt):
            interrupt()
        if self._steps and not self.is_working:
            steps, self._steps = self._steps, None
            steps.close()

    def release(self) -> None:
        """Breaks its cycles. Otherwise its request, which may be large, would wait for the collector."""
        self._finish, self._result, self._attempt.ledger = _as_it_is, None, None

    def _take(self, pieces: Sequence[Row], streams: Sequence[Row]) -> None:
        self._inflow.expected.update(streams)
        for slot, rows in pieces:
            self._inflow.take_piece(slot, rows)

    def _resume_if_complete(self) -> list[tuple[Value, str]]:
        """Returns the streams that it still waits for."""
        streams = self._inflow.open_streams()
        if not streams and self._result:
            result, error = self._result(), self._inflow.error
            self._result, self._inflow = None, Inflow({})
            self._resume(result, error)
        return streams

    def _resume(self, result: Any, error: Exception | None = None) -> None:
        assert self._steps
        try:
            need = self._steps.throw(error) if error else self._steps.send(result)
            while self._meet(need):
                need = self._steps.send(None)
        except StopIteration as stop:
            self.outputs += self._request.done(stop.value)
            self._end("finished")

    def _expect(self, sinks: Sequence[needs.Sink]) -> list[int]:
        """Gives each sink a slot. A stream is an execution that has the number of its first slot."""
        by_slot = {self._attempt.next_execution(): sink for sink in sinks}
        self._inflow = Inflow(by_slot, defers_errors=bool(self._attempt.written))
        return list(by_slot)

    def _meet(self, need: needs.Need) -> bool:
        """Returns whether the generator can go on at once."""
        self._finish, self._phase = _as_it_is, ""
        match need:
            case needs.Columns(names):
                self.outputs += self._request.columns(names)
                return True
            case needs.Rows():
                self.outputs.append(self._request.rows(need))
                self._credit -= 1
                self.is_paused = self._credit <= 0
                if self.is_paused:
                    self._emit("paused")
                return not self.is_paused
            case needs.Progress(phase, count):
                self._progress(phase, count)
                return True
            case needs.Fetch():
                self._fetch(need)
            case needs.PinCut(execution, locks):
                glances = {group: [(key, needs.GLANCE) for key, _ in each] for group, each in locks.items()}
                self._emit("pinCut", execution, [(at, self._planned_on(at), each) for at, each in glances.items()])
            case needs.Enlist(execution, addresses):
                self._emit("enlist", [(execution, address) for address in dict.fromkeys(addresses)], False)
                return True
            case needs.Dismiss(execution):
                self._emit("dismissSites", execution)
                return True
            case needs.Suspects():
                self._emit("listSuspects")
            case needs.Perform():
                return self._perform(need)
            case needs.Nested(request):
                self._emit("nest", request, self._left_s())
            case needs.Together(requests):
                for request in requests:
                    self._emit("nest", request, self._left_s())
            case needs.Build(draft, definition):
                self._emit("build", draft, definition, self._left_s())
            case needs.Revisit():
                return self._revisit(need)
            case needs.Await():
                self.is_idle = True
                self._emit("between")
            case needs.Answer(step, outcome):
                self.outputs += self._request.answer(step, outcome)
                return True
            case needs.Restart(cause):
                self._emit("retry", cause)
            case needs.Stage(parts):
                self._progress("writing", 0)
                self._emit("stageAll", [(p.group, self._planned_on(p.group), p.locks, p.write) for p in parts])
            case needs.Commit(parts):
                planned = [(p.group, self._planned_on(p.group), p.locks, p.write) for p in parts]
                self._emit("commitAll", [part.group for part in parts], planned)
                if self._attempt.ledger:
                    self._finish = partial(self._committed, bool(parts))
            case needs.TakeKeys(group):
                self._emit("askKeys", self._attempt.next_execution(), group, Fact("db::takeKeys", need[1:]))
            case needs.Amend(change):
                self._emit("alter", change)
                self._finish = self._adopt
            case needs.Survey():
                self._survey(need)
            case needs.Refresh():
                self._emit("refresh")
                self._finish = self._adopt
            case needs.Inspect(table):
                self._emit("inspect", table)
                self._finish = lambda reports: partial(system_tables.rows, table, self._attempt.catalog, reports or ())
            case needs.Work(call):
                self._context.compute(self._as_work(call))
            case needs.Study(study):
                self._context.background(self._as_work(study))
            case needs.Inquire(question):
                self._emit("inquiry", question)
        return False

    def _committed(self, has_rows: bool, value: Value) -> Callable[[], Value]:
        for news in self._attempt.ledger.committed(has_rows):
            self._emit("keyStored", *news)
        return _as_it_is(value)

    def _left_s(self) -> float:
        if self._attempt.written or self._attempt.options.patient:
            return self._attempt.timeout_s
        return max(self._attempt.started + self._attempt.timeout_s - self._context.now, 0)

    def _planned_on(self, group: Group) -> Row:
        return self._attempt.catalog.schema.version, self._attempt.catalog.span_epoch(group)

    def _fetch(self, fetch: needs.Fetch) -> None:
        is_query = self._attempt.is_query
        by_group: dict[Group, tuple[list[needs.Lock], list[Row]]] = {}
        for slot, read in zip(self._expect([read.sink for read in fetch.reads]), fetch.reads, strict=True):
            self._phase = self._phase or read.phase
            locks, scans = by_group.setdefault(read.group, ([], []))
            for key, mode in read.locks:
                start = key if len(key) <= _LONGEST_KEY else widened(key)
                locks.append(needs.Lock(start, needs.GLANCE if is_query else mode))
            position = read.position and read.position[:_LONGEST_KEY]
            scans.append((slot, pack_request(read.scan), read.is_small, read.cached_version, position))
        reads = [(group, self._planned_on(group), *wanted) for group, wanted in by_group.items()]
        if reads and is_query and self._attempt.options.reads == "stale" and self._txn[3] < _STALE_TRIES:
            self._emit("glimpse", reads)
        else:
            self._emit("fetch", reads, fetch.is_last)
        self._finish = lambda value: lambda: {group: self._found[group] for group in by_group}

    def _revisit(self, revisit: needs.Revisit) -> bool:
        reads = [(address, read) for address, read in revisit.reads if not isinstance(read.scan, Pin)]
        if not reads:
            return True
        slots = self._expect([read.sink for _, read in reads])
        listed = [
            (at, read.group, slot, pack_request(read.scan)) for slot, (at, read) in zip(slots, reads, strict=True)
        ]
        self._take((), [((slot, group), address) for address, group, slot, _ in listed])
        self.proceed(None)
        self._emit("revisit", revisit.execution, listed)
        return False

    def _perform(self, perform: needs.Perform) -> bool:
        self._reports, self._performing = {}, perform if perform.sections else None
        for section, task, parts in perform.sections:
            self._emit("deal", perform.execution, Fact("db::runTask", (section, task)), parts)
        return not perform.sections

    def _survey(self, survey: needs.Survey) -> None:
        members = {
            node_id: member.address
            for node_id, member in self._attempt.catalog.members.items()
            if survey.members is None or member.address in survey.members
        }
        fields = *self._expect([survey.sink]), pack_request(survey.scan), survey.merge and pack_request(survey.merge)
        if survey.members and len(survey.members) == len(members) == 1:
            self._emit("surveyOne", *members.values(), *fields)
        else:
            self._emit("survey", *fields)
        self._finish = partial(self._surveyed, members)

    def _surveyed(self, members: dict[ID, str], value: Row) -> Callable[[], list[str]]:
        answer, answered = value
        self._take(*answer or ((), ()))
        inflow = self._inflow

        def missed() -> list[str]:
            heard = {*answered, *(member for _, member in inflow.ended())}
            return [address for node_id, address in members.items() if node_id not in heard]

        return missed

    def _adopt(self, catalog: bytes | None) -> Callable[[], bool]:
        if catalog:
            self._attempt.catalog = self._attempt.committed = read_catalog(catalog)
        return lambda: catalog is not None

    def _as_work(self, call: Callable[..., Any]) -> Callable[..., Iterator[Fact]]:
        self.is_working = True
        self._turn.append(True)
        if self._attempt.may_write:
            self._emit("working")
        return partial(self._work, call)

    def _take_turn(self) -> bool:
        """True for only one of the work's thread and `stop`."""
        try:
            return self._turn.pop()
        except IndexError:
            return False

    def _work(self, call: Callable[..., Any], *snapshot: Any) -> Iterator[Fact]:
        self._work_result: tuple[Any, Exception | None]
        if not self._take_turn():
            return
        try:
            self._work_result = call(*snapshot), None
        except Exception as error:
            if is_damage(error):
                raise
            self._work_result = None, error
        yield Fact("worked", (self._attempt.address, self._txn))


@element
class Execute:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._runs: dict[Row, _Run] = {}
        self._admission = context.shared(Admission)

    def __call__(self, event: Fact) -> list[Fact]:
        name, txn, fields = event.name, event.fields[1], event.fields[2:]
        if name == "begin":
            client, request_id, request, timeout_s, collisions, setback, catalog = fields
            context = self._context
            attempt = needs.Attempt(
                *(txn, read_catalog(catalog), context.address),
                now=context.system_time,
                clock=lambda: context.now,
                system_clock=lambda: context.system_time,
                timeout_s=timeout_s,
                random=context.random,
                shared=context.shared,
                collisions=collisions,
                setback=setback,
                client=name_in(client),
                admin=admin_in(client),
            )
            self._runs[txn] = _Run(context, txn, make_request(context.address, client, request_id, request), attempt)
            is_new = txn[3] == 0 and not self._runs[txn].is_own
            if is_new:
                context.shared(Traffic).append(context.now)
            fields = (self._admission.refusal(len(self._runs), context.now) if is_new else None,)
        run = self._runs.get(txn)
        if run is None or (run.is_over and name != "worked"):
            return []
        run.handle(name, fields)
        is_active = not (run.is_over or run.is_idle or run.is_paused)
        if not run.is_own:
            self._admission.note(txn, self._context.now, is_active=is_active, is_cut_short=name == "stop")
        if run.is_over and not run.is_working:
            self._runs.pop(txn).release()
        outputs, run.outputs = run.outputs, []
        return outputs
