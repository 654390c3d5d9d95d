"""INSERT ... SELECT by a distributed plan. Many rows go from where they are made straight to their fragments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count, repeat, zip_longest
from operator import add
from typing import Any, NamedTuple

import apsw

from dbops.executor import numbering, selects
from dbops.executor.counters import Ledger
from dbops.executor.driver import Driver
from dbops.executor.executions import Executions
from dbops.executor.held_changes import (
    Entries,
    Heard,
    Receipt,
    have_groups,
    last_reply,
    progress_replies,
    some_progress,
)
from dbops.executor.insertions import KEYS_PER_SITE, NO_KEY, Assembler, Insertion, Parcel, stored_rows
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Outcome
from dbops.executor.write_plans import WritePlan
from dbops.model import keys, positions
from dbops.model.catalog import Group
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import EXCLUSIVE, Attempt, Dismiss, Fetch, Lock, Progress, Read, Restart, Steps, Work, diverted
from dbops.model.packing import pack, unpack
from dbops.model.schema import LOCAL, Index, fold
from dbops.planner.analysis import Statement
from dbops.planner.expressions import as_variable
from dbops.planner.phrases import key_at, nested
from dbops.planner.plans import Plan, plan_for, values_of
from dbops.planner.relations import Block, Stored
from dbops.storage import patches
from dbops.storage.batches import joined, marks
from dbops.storage.scans import Reader, Visit, guarded, request_kind
from dbops.storage.spool import Spool
from dbops.syntax import rowids
from dbops.syntax.text import Bindings
from dbops.txn import slices
from dbops.txn.write_set import Collision, Patches

_MANY_ROWS = 1000
_CHUNK_SLICES, _CHUNK_ROWS = 4, 20_000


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
    if is_linked or not needs_no_look(attempt, statement):
        return plan
    if rowids.leaves_out_key(statement.parsed.words, target):
        return plan  # Only at the gateway do its keys come one after another.
    return plan.delivered_to(attempt.catalog, target, _MANY_ROWS if attempt.options.strategy == "auto" else 0)


def needs_no_look(attempt: Attempt, statement: Statement) -> bool:
    """Whether it can take its keys and unique values to be free, without a look at the target from the gateway."""
    write = statement.derived(WritePlan)
    if write.resolves or write.may_roll_back or write.sets_hidden_keys or attempt.collisions:
        return False
    table = write.target.table
    return (
        table.placement != LOCAL and all(each.entries for each in write.unique) and have_groups(attempt.catalog, table)
    )


def query_rows(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan) -> Steps[tuple[str, Spool]]:
    """Runs the query, and keeps its locks. Returns an INSERT of one row, and the rows."""
    if (section := plan.passed_on) and not plan.result.order:  # Its batches need not be read.
        driver = Driver(attempt, plan, values_of(attempt, statement, bindings))
        yield from driver.pin(is_last=False)
        return _one_row(statement, plan), (yield from driver.bring(is_last=False))[section]
    spool = Spool()
    yield from diverted(selects.run(attempt, statement, bindings), lambda rows: spool.add(pack(rows)))
    return _one_row(statement, plan), spool


def are_many(rows: Spool) -> bool:
    return rows.size_bytes > slices.SLICE_BYTES // 2


def in_chunks(rows: Spool) -> tuple[Iterator[list[Any]], bool]:
    """And whether those are several."""
    most_bytes = _CHUNK_SLICES * slices.SLICE_BYTES
    are_several = rows.size_bytes > most_bytes or rows.row_count > _CHUNK_ROWS
    large = joined(rows.batches(), most_bytes)
    return (some[at : at + _CHUNK_ROWS] for some in large for at in range(0, len(some), _CHUNK_ROWS)), are_several


def from_gateway(attempt: Attempt, statement: Statement, plan: Plan, rows: Spool) -> Steps[Outcome]:
    """As `at_sites`, for rows that have had to come here. So they are counted, and can get their keys in order."""
    table, indexes = statement.derived(WritePlan).target.table, statement.derived(WritePlan).indexes
    catalog = attempt.catalog
    adds_key = rowids.leaves_out_key(statement.parsed.words, table)
    row_count, floor = rows.row_count, 0
    if adds_key or not table.key:
        floor = yield from numbering.Numbering(attempt).block(table, row_count)
    given: Iterator[Any] = chain.from_iterable(map(unpack, rows.batches()))
    write = RemoteWrite.of(attempt, statement, _one_row(statement, plan, adds_key=adds_key))
    insertion = Insertion(write, floor, attempt.random.getrandbits(62), _unsettled(statement, plan, adds_key=adds_key))
    stored = stored_rows(insertion, 0, map(add, zip(count(floor + 1)), given) if adds_key else given, slices.SLICE_ROWS)
    by_group, last_rows, parcel = defaultdict[Group, Spool](Spool), list[Any](), Parcel(table)

    def sort_by_group() -> Iterator[int]:
        for some, packed in stored:
            last_rows[:] = some[-1:]
            for group, own in positions.rows_by_group(catalog, table, some).items():
                parcel.add(own, packed if len(own) == len(some) else pack(own))
                by_group[group].add(parcel.take())
            yield len(some)

    entries, assemblers = Entries(), dict[Group, Assembler]()
    try:
        yield from _worked_through(sort_by_group())
        for group, received in by_group.items():
            assemblers[group] = Assembler(table, indexes, entries)
            yield from _worked_through(assemblers[group].run(received))
    except (Collision, SqlError) as error:
        if isinstance(error, Collision) or str(error) == NO_KEY:
            yield Restart("collision")
        raise
    Ledger.of(attempt).note(table, max(each.largest_key or 0 for each in assemblers.values()))
    held = [zip(repeat(group), assembler.held.slices.batches()) for group, assembler in assemblers.items()]
    in_turns = filter(None, chain.from_iterable(zip_longest(*held)))  # So that the groups work side by side.
    sliced = ((group, changes, patches.guesses_of(changes)) for group, changes in in_turns)
    own = Patches(table, list(assemblers), sliced, has_guesses=True)
    return Outcome(row_count, rowids.of_row(table, *last_rows), at_leaders=[own, *entries.patches(catalog, indexes)])


def _worked_through(row_counts: Iterator[int]) -> Steps[None]:
    """Outside the step, a part at a time."""
    while (rows := (yield Work(partial(as_sql_errors()(some_progress), row_counts)))) is not None:
        yield Progress("checking", rows)


def at_sites(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan) -> Steps[Outcome]:
    """If a key is taken, the next attempt has a collision, and finds out why in the ordinary way."""
    table, indexes = statement.target, statement.derived(WritePlan).indexes
    assert table
    key, driver = keys.lock_prefix(table), Driver(attempt, plan, values_of(attempt, statement, bindings))
    fragments = attempt.catalog.fragments_of(table)
    yield from driver.pin(is_last=False, more={group: [Lock(key, EXCLUSIVE)] for group in fragments})
    write, floor, heard = RemoteWrite.of(attempt, statement, _one_row(statement, plan)), 0, Heard()
    if not table.key:
        floor = yield from numbering.Numbering(attempt).block(table, KEYS_PER_SITE * plan.last_inputs[0].home.size)
    insertion = Insertion(write, floor, attempt.random.getrandbits(62), _unsettled(statement, plan))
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
    if any(receipt.has_collided for receipt in heard.receipts):
        yield Restart("collision")
    Ledger.of(attempt).note(table, max((receipt.largest_key for receipt in heard.receipts), default=0))
    if spooled := heard.spooled(table, driver.number):
        changed = sum(receipt.changed for receipt in heard.receipts)
        # The query has no order, so any of its rows may count as the last.
        last_rowid = max((each.last_rowid for each in heard.receipts if each.last_rowid is not None), default=None)
        return Outcome(changed, last_rowid, at_leaders=[spooled, *heard.entries.patches(attempt.catalog, indexes)])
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
        if execution.snapshot:  # It would keep the write-ahead log from starting over, while the slices fill that.
            visit.context.release(execution.snapshot)
            execution.snapshot = None
        received, kept = execution.spools.pop((self.slot, self.site)).only(self.origins), execution.slices
        table, indexes = RemoteWrite(*self.write).table, [Index(*each) for each in self.indexes]

        def read(snapshot: apsw.Connection) -> Iterator[bytes]:
            assembler = Assembler(table, indexes, Entries(), (snapshot, seen))
            try:
                with guarded(snapshot):
                    yield from progress_replies(assembler.run(received))
            except Collision:
                yield last_reply(Receipt(group, 0, 0, has_collided=True))
                return
            made = assembler.held
            kept[group] = made.slices
            yield from made.entry_replies()
            receipt = Receipt(group, assembler.count, made.slice_count, None, assembler.largest_key or 0)
            yield last_reply(receipt._replace(last_rowid=assembler.last_rowid))

        return read


def _unsettled(statement: Statement, plan: Plan, *, adds_key: bool = False) -> list[int] | None:
    """The places of the columns that may lack the target's affinity. None unless it gives them all, in order."""
    assert statement.target
    columns, listed = statement.target.columns, rowids.listed_columns(statement.parsed.words)
    names = [fold(column.name) for column in columns]
    if [names[at] for at in statement.target.key if adds_key] + listed not in ([], names):
        return None
    section = plan.passed_on or (None if plan.ends_here else plan.sections[-1])
    if not (section and isinstance(block := section.result, Block)):
        return list(range(len(columns)))
    stored = {each for part in block.relation.all_parts if isinstance(part, Stored) for each in part.variables}
    given = [None] * adds_key + [as_variable(item) for item in block.items]
    pairs = enumerate(zip(columns, given, strict=False))
    return [at for at, (column, each) in pairs if not (each and each in stored and each.affinity == column.affinity)]


def _one_row(statement: Statement, plan: Plan, *, adds_key: bool = False) -> str:
    """With VALUES in place of its query. `adds_key`: before the columns that it lists."""
    assert statement.target
    phrase = nested(statement.parsed.words)
    start = next(at for at, item in enumerate(phrase) if item.key in ("insert", "replace"))
    end = next(at for at in range(start, len(phrase)) if key_at(phrase, at) in ("select", "with"))
    head = statement.sql[phrase[start].end - len(phrase[start].key) : phrase[end - 1].end]
    if adds_key:
        words, offset = statement.parsed.words, phrase[start].end - len(phrase[start].key)
        at = next(word.end for word in words if word.key == "(" and word.start > offset) - offset
        head = f"{head[:at]}{rowids.rowid_column(statement.target)}, {head[at:]}"
    return f"{head} VALUES {marks(adds_key + len(plan.result.outputs))}"
