"""A chunk: one ordinary transaction at a fragment's leader, which takes records out of an inbox, writes what their step
does to the fragment, and puts what it yields into the next inbox. That is why each record takes effect exactly once.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import apsw

from dbops.executor import reads, searches
from dbops.executor.cached_tables import CachedTables
from dbops.executor.counters import Ledger
from dbops.executor.linked_writes import switch
from dbops.executor.row_images import target_of
from dbops.executor.scratch import Blueprint, Scratch
from dbops.jobs import holdings, inboxes
from dbops.jobs.calls import Calls
from dbops.jobs.code import JOBS, Code, Order
from dbops.jobs.confinement import Statements
from dbops.jobs.fresh_keys import FreshKeys
from dbops.jobs.holdings import Broken, Holding
from dbops.jobs.links import Outside, links_of
from dbops.jobs.transaction import LacksTable, Setting, Transaction
from dbops.model import keys
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.needs import (
    EXCLUSIVE,
    MAX_CHANGE_BYTES,
    Attempt,
    Commit,
    Fetch,
    Lock,
    Part,
    Read,
    Refresh,
    Steps,
    Study,
)
from dbops.model.packing import pack, unpack
from dbops.model.requests import request
from dbops.model.schema import Table
from dbops.planner.accesses import Access, whole_rows
from dbops.storage.changes import Row
from dbops.storage.scans import Scan, stoppable
from dbops.syntax.foreign_keys import enforceable
from dbops.txn.edits import Edit, TooLarge, parts_of
from dbops.txn.index_entries import edits_for

_AIM_S = 0.25  # For the work of one chunk, since others wait for its locks.
_MOST_RECORDS = 10_000
_MOST_NEW_ROWS = 2**22
_MAX_HABITS = 256
_NO_ROWS = Scan([], "SELECT 1 WHERE 0")


@dataclass
class _Habit:
    """What a node has learnt of one step of a run."""

    limit: int = 32
    aim_s: float = _AIM_S
    replicated: frozenset[int] = frozenset()  # The ids of the tables that it reads.

    def learn(self, limit: int, taken: int, seconds: float) -> None:
        """On a busy machine any chunk takes too long, however small. So it aims well above what one record takes."""
        self.aim_s = max(_AIM_S, 4 * seconds if min(limit, taken) == 1 else 0.98 * self.aim_s)
        fitting = taken * self.aim_s / max(seconds, 0.001)
        if taken >= limit or fitting < taken:
            self.limit = max(1, min(int(fitting), 4 * limit, _MOST_RECORDS))


class _Habits(dict[int, _Habit]):
    """By the id of the inbox."""

    def __missing__(self, inbox: int) -> _Habit:
        if len(self) >= _MAX_HABITS:
            del self[next(iter(self))]
        return self.setdefault(inbox, _Habit())


@request("db::runChunk", "a chunk of the job {1[0]}")
def run(attempt: Attempt, group: Group, fields: Sequence[Any], open_steps: int) -> Steps[None]:
    order = Order(*fields)
    if (code := JOBS.get(order.job)) is None or code.digest != order.digest:
        raise SqlError(f"{attempt.address} has {'other' if code else 'no'} code for the job {order.job}")
    if not inboxes.of_run(attempt.catalog.schema, order.tag):
        yield Refresh()
    tables = inboxes.of_run(attempt.catalog.schema, order.tag)
    here = [at for at, each in enumerate(tables[:open_steps]) if group in attempt.catalog.fragments_of(each)]

    def first_with_records(snapshot: apsw.Connection) -> int | None:
        for number in here:
            with closing(inboxes.stored_rows(snapshot, group, tables[number], inboxes.WAITING)) as rows:
                if rows.fetchone():
                    return number
        return None

    # Earlier steps go first, so that later ones find enough for a large chunk.
    if here and (number := (yield Study(first_with_records))) is not None:
        yield from _Chunk(attempt, group, order, code, tables, number).run()


class _Chunk:
    def __init__(
        self, attempt: Attempt, group: Group, order: Order, code: Code, tables: Sequence[Table], number: int
    ) -> None:
        self._attempt, self._group, self._order, self._code, self._number = attempt, group, order, code, number
        self._inbox, self._next_inbox = tables[number], next(iter(tables[number + 1 :]), None)
        schema, step = attempt.catalog.schema, code.steps[number]
        if (table := inboxes.target_of(schema, step)) and table.family != self._inbox.family:
            problem = f"the table {table.name} is not the one that the step {step.name} began with"
            raise SqlError(f"{problem}; discard the run, or give the old table its name again")
        self._targets = [target_of(schema, each.name) for each in schema.published if each.family == self._inbox.family]
        self._habit, self._statements = attempt.shared(_Habits)[self._inbox.id], attempt.shared(Statements)
        self._limit, self._taken_count = self._habit.limit, 0
        self._rivals: dict[int, dict[bytes, Row]] = {}  # Rows of other keys that hold a unique value which it wants.
        self._edits: list[Edit] = []  # Of the user's tables.
        self._largest_keys: list[tuple[Table, int]] = []
        links = links_of(schema, self._inbox.family)
        self._outside = Outside(schema, self._inbox.family, links) if links else None

    def run(self) -> Steps[None]:
        attempt, habit, outside = self._attempt, self._habit, self._outside
        setup = [sql for target in self._targets for sql in holdings.triggers(target, bool(outside))]
        exact = frozenset([target.table.id for target in self._targets])
        if outside:  # The guards come last, so they fire first.
            setup, exact = [*outside.links.gates.triggers, *setup], exact | outside.links.exact
        schema = enforceable(attempt.catalog.schema)
        blueprint = Blueprint(schema, ("PRAGMA recursive_triggers = ON", *setup), exact, reads_clock=True)
        while True:
            with Scratch(attempt, blueprint, is_reusable=False) as scratch:
                switch(scratch.connection, triggers=False, keys=False)
                replicated = sorted(habit.replicated & attempt.catalog.schema.by_id.keys())
                if not (yield from self._lock(scratch, replicated)):
                    return
                started = attempt.clock()
                parts = yield from self._evaluate(scratch, replicated)
            if outside and outside.demands.lacking:
                self._limit = max(1, self._taken_count)  # Or records that keep coming would keep it from ending.
                yield from outside.demands.fetch(attempt)
            elif parts is not None and not (attempt.collisions and (yield from self._find_rivals())):
                break
        habit.learn(self._limit, self._taken_count, attempt.clock() - started)
        ledger = Ledger.of(attempt)
        for table, key in self._largest_keys if parts else ():
            ledger.note(table, key)
        yield from ledger.secure()
        yield Commit(parts)

    def _lock(self, scratch: Scratch, replicated: Sequence[int]) -> Steps[bool]:
        """Returns whether this node leads the fragment. It also fills scratch with these REPLICATED tables."""
        attempt, catalog = self._attempt, self._attempt.catalog
        starts = [keys.lock_prefix(self._inbox) + b"taker", *(keys.lock_prefix(each.table) for each in self._targets)]
        wanted, visits = (
            [Read(self._group, [Lock(key, EXCLUSIVE) for key in starts], _NO_ROWS, lambda _: None, True)],
            [],
        )
        for table in map(catalog.schema.by_id.__getitem__, replicated):
            is_exact = self._outside and table.id in self._outside.links.exact
            access = Access(table, [at for at, each in enumerate(table.columns) if not (is_exact and each.generated)])
            if visit := attempt.shared(CachedTables).visit(catalog, access, scratch):
                visits.append(visit)
            wanted += [visit.read] if visit else reads.scans(attempt, access, (), scratch.sink(access.insert))
        found = yield Fetch(wanted, is_last=False)
        for visit in visits:
            visit.finish(found[visit.read.group].version)
        yield from scratch.finish_loading()
        return bool(found[self._group].address == attempt.address)

    def _evaluate(self, scratch: Scratch, replicated: Sequence[int]) -> Steps[Any]:
        """The parts to commit, or None if it must be done again."""
        attempt, fresh_keys = self._attempt, self._attempt.shared(FreshKeys)
        reserved = fresh_keys.reserve(attempt, _MOST_NEW_ROWS)
        hidden_keys = count(first_key := reserved.start + fresh_keys.scatter(attempt))
        writer = inboxes.Writer(attempt.catalog, int(attempt.clock() * 1e6), attempt.random.getrandbits(64))
        try:
            return (yield Study(partial(self._work, scratch.connection, replicated, writer, hidden_keys)))
        except TooLarge:
            if self._limit == 1:
                step = self._code.steps[self._number]
                what = f"what the step {step.name} writes and yields for one {'key' if step.is_grouped else 'record'}"
                limit = f"the limit of {MAX_CHANGE_BYTES >> 20} MiB for one fragment"
                raise SqlError(f"{what} is over {limit}", "OperationalError") from None
            self._limit = self._habit.limit = max(1, min(self._limit, self._taken_count) // 4)
        except SqlError:
            if not attempt.is_cancelled:
                yield Commit(())  # An error shows what was read, so that must be confirmed first.
            raise
        finally:
            fresh_keys.settle(reserved, next(hidden_keys) - first_key)
        return None

    def _work(
        self,
        scratch: apsw.Connection,
        replicated: Sequence[int],
        writer: inboxes.Writer,
        hidden_keys: "count[int]",
        snapshot: apsw.Connection,
    ) -> list[Part] | None:
        attempt, code, number = self._attempt, self._code, self._number
        taken = inboxes.take(snapshot, self._group, self._inbox, self._limit, code.steps[number].is_grouped)
        self._taken_count = len(taken.items)
        if not taken.items:
            return []
        chunk_keys = {item.key: item.values for item in taken.items}
        if outside := self._outside:
            outside.furnish(scratch, chunk_keys)
        switch(scratch, triggers=True, keys=bool(outside))
        held = {
            each.table.id: Holding(each, scratch, snapshot, self._group, chunk_keys, bool(outside))
            for each in self._targets
        }
        setting = Setting(
            attempt, self._inbox.family, scratch, held, replicated, self._statements, code.make_error, outside
        )
        calls = Calls(Transaction(setting), code, number, self._order.rejects)
        try:
            for table_id, holding in held.items():
                fetched = outside.rows.get(table_id, {}) if outside else {}
                holding.load_strangers((self._rivals.get(table_id, {}) | fetched).values())
            with stoppable(scratch, lambda: attempt.is_cancelled):
                calls.run(taken.items, lambda: attempt.is_cancelled)
        except LacksTable as lacking:
            self._habit.replicated |= {*lacking.args}
            return None
        except SqlError:
            if not (outside and outside.demands.lacking):
                raise
        except Broken as error:
            raise SqlError(
                f"a chunk of the step {code.steps[number].name} failed: {error}", "OperationalError"
            ) from None
        if outside and outside.demands.lacking:
            return None
        edits = [each.edit(hidden_keys) for each in held.values() if each.is_written]
        self._edits = [edit for edit in edits if edit.old_rows or edit.new_rows]
        self._largest_keys = [(each.table, each.largest_key) for each in held.values() if each.largest_key]
        entries = [each for edit in self._edits for each in edits_for(attempt.catalog, edit.table, *edit[2:4])]
        return parts_of([*self._edits, *entries, *self._passed_on(writer, taken, calls)])

    def _passed_on(self, writer: inboxes.Writer, taken: inboxes.Taken, calls: Calls) -> list[Edit]:
        """Its tally, its rejects and the job's output stay in this fragment, under any of the chunk's keys."""
        key, values, _ = taken.items[0]
        rows = [*taken.new_rows, writer.row(inboxes.DONE, key, values, taken.done + len(taken.items))]
        rows += writer.rows(inboxes.REJECTED, key, values, calls.rejected)
        if self._next_inbox is None:
            rows += writer.rows(inboxes.OUTPUT, key, values, [record for _, record in calls.yielded])
        posted = writer.posted(self._next_inbox, calls.yielded) if self._next_inbox and calls.yielded else []
        return [writer.edit(self._inbox, self._group, taken.old_rows, rows), *posted]

    def _find_rivals(self) -> Steps[bool]:
        """It guesses that unique values are free. After a wrong guess it looks, and says whether it has found more."""
        attempt, before = self._attempt, sum(map(len, self._rivals.values()))
        for table, _, _, new_rows, *_ in self._edits:
            found: list[bytes] = []
            for index in [each for each in table.global_indexes if each.is_unique]:
                holders = yield from searches.holders(attempt, table, index, new_rows)
                if places := searches.located(attempt.catalog, table, holders):
                    yield Fetch(reads.lookups(attempt, whole_rows(table), places, found.append), is_last=False)
            self._rivals.setdefault(table.id, {}).update({pack(row): row for batch in found for row in unpack(batch)})
        return sum(map(len, self._rivals.values())) > before
