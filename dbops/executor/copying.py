"""INSERT ... SELECT by a distributed plan. Many rows go from where they are made straight to their fragments."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import apsw

from dbops.executor import numbering, selects
from dbops.executor.counters import Ledger
from dbops.executor.driver import Driver
from dbops.executor.executions import Executions
from dbops.executor.held_changes import Heard, Report, have_groups, last_batch
from dbops.executor.insertions import KEYS_PER_SITE, NO_KEY, Assembler, Insertion
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Outcome
from dbops.executor.write_plans import WritePlan
from dbops.model import keys
from dbops.model.errors import SqlError
from dbops.model.needs import EXCLUSIVE, Attempt, Dismiss, Fetch, Lock, Read, Restart, Steps, diverted
from dbops.model.packing import pack
from dbops.model.schema import LOCAL, Index, fold
from dbops.planner.analysis import Statement
from dbops.planner.phrases import key_at, nested
from dbops.planner.plans import Plan, plan_for, values_of
from dbops.storage.batches import joined
from dbops.storage.scans import Reader, Visit, guarded, request_kind
from dbops.storage.spool import Spool
from dbops.syntax import rowids
from dbops.syntax.text import Bindings
from dbops.txn import slices
from dbops.txn.write_set import Collision

_MANY_ROWS = 1000
_CHUNK_SLICES = 4


def choose(
    attempt: Attempt, statement: Statement, bindings: Bindings, *, is_linked: bool = False
) -> Steps[Plan | None]:
    """The plan's last section may send to the target. None if the statement is to run on rows that are gathered."""
    write, target = statement.derived(WritePlan), statement.target
    assert target
    if not write.is_insert or write.lists_rows or {"returning", "conflict"} & statement.mentions.keys():
        return None
    if target.placement == LOCAL and target.name in statement.reads:  # It must see only this node's rows.
        return None
    plan = yield from plan_for(attempt, statement, values_of(attempt, statement, bindings))
    if plan.gathers:
        return None
    is_careful = write.resolves or write.may_roll_back or attempt.collisions
    has_other_rivals = not all(index.entries for index in write.unique)
    if (
        is_linked
        or is_careful
        or has_other_rivals
        or target.placement == LOCAL
        or not have_groups(attempt.catalog, target)
    ):
        return plan  # It must look at the target, from the gateway.
    if write.sets_hidden_keys or rowids.leaves_out_key(statement.parsed.words, target):
        return plan  # Only there do its keys come one after another.
    return plan.delivered_to(attempt.catalog, target, _MANY_ROWS if attempt.options.strategy == "auto" else 0)


def in_chunks(
    attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan
) -> Steps[tuple[str, Iterator[list[Any]], bool]]:
    """Runs the query, and keeps its locks. Returns an INSERT of one row, chunks of rows, and if those are several."""
    spool, most_bytes = Spool(), _CHUNK_SLICES * slices.SLICE_BYTES
    yield from diverted(selects.run(attempt, statement, bindings), lambda rows: spool.add(pack(rows)))
    return _one_row(statement, plan), joined(spool.batches(), most_bytes), spool.size_bytes > most_bytes


def at_sites(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan) -> Steps[Outcome]:
    """If a key is taken, the next attempt has a collision, and finds out why in the ordinary way."""
    table, indexes = statement.target, statement.derived(WritePlan).indexes
    assert table
    key, driver = keys.lock_prefix(table), Driver(attempt, plan, values_of(attempt, statement, bindings))
    fragments = attempt.catalog.fragments_of(table)
    yield from driver.pin(is_last=False, more={group: [Lock(key, EXCLUSIVE)] for group in fragments})
    write, floor, heard = RemoteWrite.of(attempt, statement, _one_row(statement, plan)), 0, Heard()
    if not table.key:
        floor = yield from numbering.take(attempt, table, 0, KEYS_PER_SITE * plan.last_inputs[0].home.size)
    insertion = Insertion(write, floor, attempt.random.getrandbits(62), _gives_whole_rows(statement))
    try:
        slot, origins, sites = yield from driver.deliver(insertion)
        requests = {
            group: Assemble(driver.number, slot, site, origins, write, indexes) for group, site in sites.items()
        }
        yield Fetch([Read(group, (), request, heard.take) for group, request in requests.items()], is_last=False)
    except SqlError as error:
        if str(error) == NO_KEY:
            yield Restart("collision")
        raise
    if any(report.has_collided for report in heard.reports):
        yield Restart("collision")
    Ledger.of(attempt).note(table, max((report.largest_key for report in heard.reports), default=0))
    if spooled := heard.spooled(table, driver.number):
        changed = sum(report.changed for report in heard.reports)
        return Outcome(changed, at_leaders=[spooled, *heard.entries(attempt.catalog, indexes)])
    yield Dismiss(driver.number)
    return Outcome(0)


@request_kind("assemble")
class Assemble(NamedTuple):
    """Make patches of the rows that an execution has delivered to this fragment. It is answered for `Heard`."""

    execution: int
    slot: int
    site: int
    origins: Sequence[int] | None
    write: RemoteWrite
    indexes: Sequence[Index]

    def open(self, visit: Visit) -> Reader:
        execution, group, seen = (
            visit.context.shared(Executions).get((*visit.txn, self.execution)),
            visit.group,
            visit.seen,
        )
        if execution is None:
            raise SqlError("a leader has lost the rows that were sent to it", "Unavailable")
        received, kept = execution.spools.pop((self.slot, self.site)).only(self.origins), execution.slices
        table, indexes = RemoteWrite(*self.write).table, [Index(*each) for each in self.indexes]

        def read(snapshot: apsw.Connection) -> Iterator[bytes]:
            try:
                with guarded(snapshot):
                    made, report = Assembler(table, indexes, snapshot, seen).run(group, received)
            except Collision:
                return iter([last_batch(Report(group, 0, 0, has_collided=True))])
            kept[group] = made.slices
            return made.answer(report)

        return read


def _gives_whole_rows(statement: Statement) -> bool:
    assert statement.target
    listed = rowids.listed_columns(statement.parsed.words)
    return listed in ([], [fold(column.name) for column in statement.target.columns])


def _one_row(statement: Statement, plan: Plan) -> str:
    """With VALUES in place of its query."""
    phrase = nested(statement.parsed.words)
    start = next(at for at, item in enumerate(phrase) if item.key in ("insert", "replace"))
    end = next(at for at in range(start, len(phrase)) if key_at(phrase, at) in ("select", "with"))
    head = statement.sql[phrase[start].end - len(phrase[start].key) : phrase[end - 1].end]
    return f"{head} VALUES ({', '.join('?' * len(plan.result.outputs))})"
