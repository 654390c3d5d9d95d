"""What a run's client asks of its node. Each request is one statement, and is safe to repeat.

A private table has a row for each run. Its inboxes last until it has finished.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dbops.cluster.commits import define
from dbops.executor import dml, reads
from dbops.executor.scope import Scope
from dbops.jobs import inboxes
from dbops.jobs.code import Order, Step
from dbops.jobs.records import Keyed
from dbops.jobs.run_row import COLUMNS, RunRow
from dbops.model import requests
from dbops.model.errors import SqlError
from dbops.model.needs import (
    Attempt,
    Columns,
    Done,
    Fetch,
    Inquire,
    Nested,
    Refresh,
    Restart,
    Rows,
    Steps,
    Work,
    diverted,
    intercepted,
)
from dbops.model.packing import unpack
from dbops.model.schema import NEVER, Table
from dbops.planner.accesses import whole_rows
from dbops.planner.preparing import with_refresh
from dbops.storage.layout import column_name
from dbops.storage.scans import Scan, table_name
from dbops.syntax.definitions import describe
from elements.values import Fact

_RUNS = "_p2_runs"
_THIS_RUN = "job = ? AND run = ? AND tag = ?"
_ALL_RUNS = Fact("db::findRuns", ())
_GONE = "no such table of records: another client has finished or discarded the run"


def request(attempt: Attempt, verb: str, fields: Sequence[Any]) -> Steps[Done]:
    attempt.is_trusted = True
    if verb == "results":
        return (yield from _results(attempt, *fields))
    answer = yield from _VERBS[verb](attempt, *fields)
    yield Columns(["answer"])
    yield Rows([[answer]])
    return Done()


def _sql(attempt: Attempt, sql: str, *values: Any) -> Steps[list[Any]]:
    rows: list[Any] = []
    yield from diverted(dml.run(attempt, sql, [values]), rows.extend)
    return rows


@requests.request("db::findRuns", "looking up the runs of jobs")
def _find(attempt: Attempt, *job_and_run: str) -> Steps[list[Any]]:
    """That run, or all."""
    attempt.is_trusted = True
    if not attempt.catalog.schema.table(_RUNS):
        yield Refresh()
        if not attempt.catalog.schema.table(_RUNS):
            return []
    where = " WHERE job = ? AND run = ?" * bool(job_and_run)
    return (yield from _sql(attempt, f"SELECT * FROM {_RUNS}{where}", *job_and_run))


def _for_all(name: str, *fields: Any) -> Fact:
    return Fact("db::askingAll", (Fact(name, fields),))


def _describe(attempt: Attempt, job: str, clients_digest: str) -> Steps[Any]:
    """The digest of the job's code and its steps, if all nodes that hold replicas agree, and the tables fit."""
    replies = yield Inquire(_for_all("db::code", str(job)))
    nodes: dict[str | None, list[str]] = {}
    for address, (digest, _) in sorted(replies, key=lambda reply: reply[0]):
        nodes.setdefault(digest, []).append(address)
    if lacking := nodes.get(None):
        known = sorted({name for _, (digest, names) in replies if digest is None for name in names})
        advice = f"they have {', '.join(known)}" if known and len(nodes) == 1 else "start each with its --plugin"
        raise SqlError(f"there is no job {job} on {', '.join(lacking)}; {advice}")
    if len(nodes) > 1:
        versions = "; ".join(f"{digest} on {', '.join(addresses)}" for digest, addresses in nodes.items())
        raise SqlError(f"the nodes have different code for the job {job}: {versions}")
    if not replies:
        raise SqlError("no node that holds replicas has answered", "Unavailable")
    digest, steps = replies[0][1]
    if not steps:
        raise SqlError(f"the job {job} has no steps")
    if clients_digest not in ("", digest):
        versions = f"{clients_digest} here; {digest} on {', '.join(nodes[digest])}"
        raise SqlError(f"this process and the nodes have different code for the job {job}: {versions}")
    yield Refresh()
    for step in steps:
        inboxes.target_of(attempt.catalog.schema, Step(*step))
    return digest, steps


def _found(attempt: Attempt) -> Steps[None]:
    yield Refresh()
    if not (schema := attempt.catalog.schema).table(_RUNS):
        table = describe(schema.next_table_id, _RUNS, f"CREATE TABLE {_RUNS} ({COLUMNS})")
        table = table._replace(partition=table.key, family=table.id, fragments=1, lapses_at=NEVER)
        yield from define(attempt, replace(schema, tables=(*schema.tables, table), next_table_id=table.id + 1))


def _open(attempt: Attempt, job: str, run: str, tag: str, *about: Any) -> Steps[Any]:
    """`about` is its steps, the digest and size of its input, and whether its output is wanted."""
    insert = f"INSERT OR IGNORE INTO {_RUNS} VALUES (?, ?, ?, ?, ?, ?, ?, 0, NULL, NULL, ?, NULL)"
    return _sql(attempt, insert, job, run, tag, *about, attempt.now)


def _furnish(attempt: Attempt, tag: str, steps: Sequence[Any]) -> Steps[None]:
    if not re.fullmatch("[0-9a-f]+", tag):
        raise SqlError("that is not the tag of a run")
    yield Refresh()
    if not inboxes.of_run(schema := attempt.catalog.schema, tag):
        for number, step in enumerate(steps):
            schema = inboxes.with_inbox(schema, inboxes.name_of(tag, number), Step(*step))
        yield from define(attempt, schema)


def _inboxes(attempt: Attempt, tag: str) -> Steps[list[Table]]:
    def found() -> list[Table]:
        if tables := inboxes.of_run(attempt.catalog.schema, tag):
            return tables
        raise SqlError(_GONE, "OperationalError")

    return with_refresh(found)


def _feed(attempt: Attempt, job: str, run: str, tag: str, offset: int, packed: bytes) -> Steps[None]:
    """Does nothing if these records have been fed."""
    first, *_ = yield from _inboxes(attempt, tag)
    writer = inboxes.Writer(attempt.catalog, offset, attempt.random.getrandbits(64))
    keyed: Sequence[Keyed] = yield Work(partial(unpack, packed))
    edits = yield Work(partial(writer.posted, first, keyed))
    scope, update = Scope(attempt, is_shown=False), f"UPDATE {_RUNS} SET fed = fed + ? WHERE {_THIS_RUN} AND fed = ?"
    yield from intercepted(_sql(attempt, update, len(keyed), job, run, tag, offset), scope.meet)
    is_next = bool(scope.written.table_ids)
    yield from scope.written.commit(edits if is_next else ())
    if not is_next:  # A client that took the run for whole would start the steps on a part of it.
        found = yield Nested(Fact("db::findRuns", (job, run)))
        if not any(row.tag == tag and row.fed >= offset + len(keyed) for row in map(RunRow._make, found)):
            raise SqlError(_GONE, "OperationalError")


@requests.request("db::countRecords", "counting the records of a run")
def _count(attempt: Attempt, tag: str, is_exact: bool) -> Steps[list[list[int]]]:
    """For each step, its records of each kind. Unless that must be exact, it takes no lock, to spare the chunks."""
    tables = yield from _inboxes(attempt, tag)
    attempt.is_query, attempt.options = True, attempt.options._replace(reads="current" if is_exact else "stale")
    counts, wanted = [[0] * 4 for _ in tables], []
    query = f"SELECT {column_name(inboxes.KIND)}, sum({column_name(inboxes.COUNT)}) FROM {table_name(0)} GROUP BY 1"

    def add(own: list[int], _: object, batch: bytes) -> None:
        for kind, count in unpack(batch):
            own[kind] += count

    for table, own in zip(tables, counts, strict=True):
        scan = Scan([whole_rows(table).shape], query)
        wanted += reads.whole_table(table, attempt.catalog.fragments_of(table), scan, partial(add, own))
    yield Fetch(wanted, is_last=True)
    return counts


def _order(job: Any, digest: Any, tag: Any, rejects: Any) -> Order:
    """The rules are strict, so they are given only values that fit."""
    return Order(str(job), str(digest), str(tag), bool(rejects))


def _supervise(
    attempt: Attempt, session: str, order: Sequence[Any], steps: Sequence[Any], patience_s: float, intake: str
) -> Steps[Any]:
    """Waits for the supervisor's next report."""
    if intake not in ("storing", "feeding", "fed") or not 0 <= patience_s < 1e9:
        raise SqlError("a run needs the state of its input, and a timeout")
    patience_s = int(patience_s) if patience_s % 1 == 0 else patience_s  # As its error shows it.
    barriers = [*(number for number, step in enumerate(steps) if Step(*step).is_grouped), len(steps)]
    return (yield Inquire(Fact("db::supervise", (str(session), _order(*order), barriers, patience_s, intake))))


def _halt(attempt: Attempt, session: str, order: Sequence[Any]) -> Steps[None]:
    yield Inquire(_for_all("db::work", str(session), _order(*order), 0))


def _results(attempt: Attempt, tag: str, number: int, kind: int) -> Steps[Done]:
    table = (yield from _inboxes(attempt, tag))[number]
    return (yield from dml.run(attempt, f"SELECT records FROM {table.name} WHERE kind = ?", [[kind]]))


def _finish(attempt: Attempt, job: str, run: str, tag: str, rejected: int, output: int) -> Steps[Any]:
    update = f"UPDATE {_RUNS} SET rejected = ?, output = ?, finished = ? WHERE {_THIS_RUN} AND finished IS NULL"
    return _sql(attempt, update, rejected, output, attempt.now, job, run, tag)


def _discard(attempt: Attempt, job: str, run: str, tag: str, only_unfed: bool) -> Steps[Any]:
    delete = f"DELETE FROM {_RUNS} WHERE {_THIS_RUN} AND (fed < records OR NOT ?)"
    return _sql(attempt, delete, job, run, tag, only_unfed)


def _tidy(attempt: Attempt) -> Steps[None]:
    """Drops the inboxes of runs that are over. A run has its row before it has those, so the schema is read first."""
    yield Refresh()
    schema, runs = attempt.catalog.schema, (yield Nested(_ALL_RUNS))
    tags = [run.tag for run in map(RunRow._make, runs) if run.finished is None]
    needed = {table.id for tag in tags for table in inboxes.of_run(schema, tag)}
    kept = [table for table in schema.tables if table.id in needed or not table.name.startswith(inboxes.PREFIX)]
    if len(kept) < len(schema.tables):
        yield from define(attempt, replace(schema, tables=tuple(kept)))


@requests.request("db::listRuns", "listing the runs of jobs")
def _listing(attempt: Attempt) -> Steps[list[Any]]:
    """The rows of p2_jobs."""
    rows, runs = [], (yield Nested(_ALL_RUNS))
    for job, run, tag, _, _, records, _, fed, rejected, output, started, finished in runs:
        waiting = records - fed
        if finished is None and fed:
            try:
                counts = yield Nested(Fact("db::countRecords", (tag, False)))
            except SqlError as error:
                if str(error) != _GONE:
                    raise
                yield Restart("stale")  # It has just ended.
            waiting_in_steps, _, output, rejected = map(sum, zip(*counts, strict=True))
            waiting += waiting_in_steps
        state = "unfinished" if finished is None else "finished"
        rows.append((job, run, state, records, waiting, rejected or 0, output or 0, started, finished))
    return rows


_VERBS: dict[str, Callable[..., Steps[Any]]] = {
    each.__name__.lstrip("_"): each
    for each in (_find, _describe, _found, _open, _furnish, _feed, _supervise, _halt, _finish, _discard, _tidy)
}
