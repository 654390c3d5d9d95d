"""An UPDATE or a DELETE that needs nothing but each row itself. It runs at the leaders, a batch of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from operator import itemgetter
from random import Random
from typing import Any, NamedTuple, TypeVar

import apsw

from dbops.executor import reads
from dbops.executor.executions import held
from dbops.executor.held_changes import Heard, Held, Receipt, last_reply, progress_replies
from dbops.executor.narrowing import narrowed
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Outcome, Workbench
from dbops.executor.write_plans import WritePlan
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import MAX_ROW_BYTES, as_sql_errors
from dbops.model.needs import EXCLUSIVE, Attempt, Dismiss, Enlist, Fetch, Steps, Work
from dbops.model.packing import pack, pack_each, unpack
from dbops.model.schema import Index, Table, alone, fold
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.plans import values_of
from dbops.storage import patches
from dbops.storage.batches import PIECE_ROWS, Batcher
from dbops.storage.changes import Row, pack_changes
from dbops.storage.layout import HIDDEN, Overlaid, column_name
from dbops.storage.scans import Reader, Scan, Visit, guarded, pack_request, read_request, request_kind, rows_of
from dbops.syntax.text import Bindings
from dbops.txn import slices, sorted_entries
from dbops.txn.edits import Edit, key_places
from dbops.txn.index_entries import edits_for, entries_of

_Result = TypeVar("_Result")

_SMALL_SHARE = 32  # Changes of at most a slice divided by this go to the gateway, and so need no staging.
_FEW_ROWS = 100  # To delete so many costs less than to replace their table.
_PACKING_BYTES = 16  # A packed value takes at most so much more than its octet_length().


def at_leaders(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Outcome]:
    (access,), values, heard = statement.derived(accesses), values_of(attempt, statement, bindings), Heard()
    scans = reads.scans(attempt, access, [values], heard.take, EXCLUSIVE)
    if not scans:
        return Outcome(0)
    first, write = scans[0], RemoteWrite.of(attempt, statement, statement.sql)
    update = Update(attempt.next_execution(), write, bindings, pack_request(first.scan))
    plan, table, catalog = statement.derived(WritePlan), access.table, attempt.catalog
    # A build must hear of each entry that goes.
    is_total = "where" not in statement.mentions and not any(index.removals for index in plan.indexes)
    needed = [at for at, column in enumerate(table.columns) if fold(column.name) in statement.mentions]
    update = update._replace(needed=needed, assigned=sorted(plan.changed), indexes=plan.indexes, is_total=is_total)
    found = yield Fetch([read._replace(scan=update, is_small=False) for read in scans], is_last=False)
    yield Enlist(update.execution, [each.address for each in found.values()])
    outcome = Outcome(
        sum(receipt.changed for receipt in heard.receipts),
        edits=[
            Edit(table, receipt.group, old_rows, new_rows)
            for receipt in sorted(heard.receipts)
            for _, old_rows, new_rows in (unpack(receipt.images) if receipt.images else ())
        ],
    )
    if spooled := heard.spooled(table, update.execution):
        cleared = [sorted_entries.cleared(catalog, index) for index in plan.indexes if is_total]
        outcome = outcome._replace(at_leaders=[spooled, *cleared, *heard.entries.patches(catalog, plan.indexes)])
    else:
        yield Dismiss(update.execution)
    if plan.indexes and outcome.edits and not (spooled and is_total):
        return outcome._replace(edits=(yield Work(partial(_with_entries, catalog, table, outcome.edits))))
    return outcome


def _with_entries(catalog: Catalog, table: Table, edits: Sequence[Edit]) -> list[Edit]:
    old_rows = [row for edit in edits for row in edit.old_rows]
    with as_sql_errors():
        return [*edits, *edits_for(catalog, table, old_rows, [row for edit in edits for row in edit.new_rows])]


@request_kind("update")
class Update(NamedTuple):
    execution: int
    write: RemoteWrite
    bindings: Bindings
    scan: bytes  # Of the rows that it may change.
    needed: Sequence[int] = ()  # The places of the columns that it names,
    assigned: Sequence[int] = ()  # and of those that it can change. A DELETE has none.
    indexes: Sequence[Index] = ()  # The global ones that need entries from it.
    is_total: bool = False  # It has no WHERE. Those indexes are then cleared, and need the entries of all rows.

    def open(self, visit: Visit) -> Reader:
        """It is answered for `Heard`."""
        kept, group, seen = held(visit, self.execution).slices, visit.group, visit.seen
        address, seed = visit.context.address, visit.context.random.getrandbits(32)

        def read(snapshot: apsw.Connection) -> Iterator[bytes]:
            every_column = range(len(RemoteWrite(*self.write).table.columns))
            with guarded(snapshot):
                for update in self, self._replace(needed=every_column):  # Only whole rows can tell if one is too long.
                    patcher = _Patcher(update, Random(seed))
                    yield from progress_replies(patcher.run(snapshot, self._scan(), seen, address))
                    made = patcher.held
                    made.flush()
                    images = _few_images(snapshot, seen, made)
                    if images or patcher.rows_surely_fit(snapshot, self._scan(), seen, address):
                        break
            kept[group] = made.slices
            if self.is_total or not images:
                yield from made.entry_replies()
            yield last_reply(Receipt(group, patcher.changed, 0 if images else made.slice_count, images))

        return read

    def _scan(self) -> Scan:
        scan = read_request(self.scan)
        assert isinstance(scan, Scan)
        return scan


class _Patcher:
    """Runs the statement on one fragment, in a table that has only the columns that matter."""

    def __init__(self, update: Update, random: Random) -> None:
        write, self._update, self._random = RemoteWrite(*update.write), update, random
        whole, self._indexes = write.table, [Index(*each) for each in update.indexes]
        needed = frozenset([*update.needed, *update.assigned]).union(*map(whole.places, self._indexes))
        self._table, kept = narrowed(whole, needed)
        self._write, self._shared = write._replace(schema=alone(self._table)), cache(lambda kind: kind())
        self._read = [*kept, *([] if whole.key else [HIDDEN])]
        self._places = list(dict.fromkeys([*key_places(whole), *update.assigned]))
        self._picks = [[*kept, len(whole.columns)].index(at) for at in self._places]
        self.held = Held(whole, patches.UPDATE if update.assigned else patches.DELETE, self._places)
        self._left_out = sorted({*range(len(whole.columns))} - {*kept})
        self.changed = self._most_bytes = 0  # The second is of a batch of new rows.

    def run(self, snapshot: apsw.Connection, scan: Scan, seen: Group | Overlaid, address: str) -> Iterator[int]:
        """Yields how many rows it has read since the last time."""
        with closing(snapshot.cursor()) as cursor:

            def rows(results: str) -> Iterator[Any]:
                return rows_of(cursor, seen, scan._replace(query=f"SELECT {results} FROM ({scan.query})"), address)

            if self._update.is_total and not self._update.assigned:
                ((count,),) = rows("count(*)")
                if count > _FEW_ROWS:
                    self.held = Held(RemoteWrite(*self._update.write).table, patches.CLEAR)
                    self.changed = count
                    return
            batcher = Batcher(rows(", ".join(map(column_name, self._read))))
            while old_rows := batcher.take(min(2 * PIECE_ROWS, slices.SLICE_ROWS)):
                bench = self._write.workbench(self._random, self._shared)
                with bench.scratch:
                    steps = bench.scratch.evaluate(partial(self._change, bench, old_rows), is_small=False)
                    self.changed += _finished(steps) or 0
                yield len(old_rows)

    def rows_surely_fit(self, snapshot: apsw.Connection, scan: Scan, seen: Group | Overlaid, address: str) -> bool:
        """Within the limit of a row, with the columns that it has left out."""
        if not (self._left_out and self._most_bytes):
            return True
        sizes = ", ".join(f"max(octet_length({column_name(at)}))" for at in self._left_out)
        with closing(snapshot.cursor()) as cursor:
            (longest,) = rows_of(cursor, seen, scan._replace(query=f"SELECT {sizes} FROM ({scan.query})"), address)
        return self._most_bytes + sum(filter(None, longest)) + _PACKING_BYTES * len(longest) <= MAX_ROW_BYTES

    def _change(self, bench: Workbench, old_rows: Sequence[Row]) -> int:
        bench.put(old_rows)
        count = bench.execute(self._write.sql, [self._update.bindings], many=False).changed
        if self._update.assigned and (count or self._update.is_total):
            self._note_updated(bench, old_rows, are_all=count == len(old_rows))
        elif count:
            self._note_deleted(bench, old_rows)
        return count

    def _note_deleted(self, bench: Workbench, old_rows: Sequence[Row]) -> None:
        key_of = itemgetter(*self._picks)
        if left := set(map(key_of, bench.scratch.connection.execute(bench.target.select))):
            old_rows = [row for row in old_rows if key_of(row) not in left]
        self.held.patch(pack(self._picked(old_rows)))
        for index in () if self._update.is_total else self._indexes:
            self.held.entries.add(index, entries_of(self._table, index, old_rows), are_new=False)

    def _note_updated(self, bench: Workbench, old_rows: Sequence[Row], *, are_all: bool) -> None:
        unchanged = set() if are_all else set(pack_each(old_rows))  # Packed, because 1 and 1.0 are equal to Python.
        entered = () if self._update.is_total else old_rows
        old_entries = {index: dict.fromkeys(entries_of(self._table, index, entered)) for index in self._indexes}
        for rows, packed in bench.checked_batches():
            changed = rows if are_all else [row for row in rows if pack(row) not in unchanged]
            picked, self._most_bytes = self._picked(changed), max(self._most_bytes, len(packed))
            self.held.patch(packed if picked is rows else pack(picked))
            for index, old in old_entries.items():
                new = entries_of(self._table, index, rows)
                self.held.entries.add(
                    index, [each for each in new if old.pop(each, True)] if old else new, are_new=True
                )
        for index, old in old_entries.items():
            self.held.entries.add(index, list(old), are_new=False)

    def _picked(self, rows: Sequence[Row]) -> Sequence[Row]:
        """With the columns of a patch."""
        if self._picks == list(range(len(self._read))):
            return rows
        return list(zip(*[map(itemgetter(at), rows) for at in self._picks], strict=True))


def _few_images(snapshot: apsw.Connection, seen: Group | Overlaid, made: Held) -> bytes | None:
    most_bytes = slices.SLICE_BYTES // _SMALL_SHARE
    if made.slice_count != 1:
        return None
    ((patch,),) = map(patches.read, made.slices.batches())
    assert isinstance(patch, patches.Patch)
    images = patches.as_images(snapshot, seen, patch, most_bytes)
    return images and pack_changes([images])


def _finished(steps: Steps[_Result]) -> _Result | None:
    """There is no gateway here to meet the one need that scratch can have."""
    try:
        need = next(steps)
        if isinstance(need, Work):
            steps.send(need.call())
    except StopIteration as stop:
        result: _Result = stop.value
        return result
    return None
