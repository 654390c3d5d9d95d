"""INSERT, UPDATE and DELETE.

The original text runs in scratch, where the target has its constraints and holds the rows that were locked for it.
What it changed there is committed as row images. A key that it writes without having looked is sent as a guess, so a
plain INSERT takes one round trip. After a wrong guess, a dry run tells which keys to look up. The last resort is to
lock and fetch the whole table.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import apsw

from dbops.executor import copying, inputs, reads, searches, updates
from dbops.executor.fresh_keys import FreshKeys
from dbops.executor.row_images import Fetched, Images, Workbench
from dbops.executor.scratch import Scratch
from dbops.executor.write_plans import WritePlan
from dbops.model import positions
from dbops.model.errors import SqlError
from dbops.model.needs import EXCLUSIVE, Attempt, Columns, Commit, Done, Fetch, Part, Restart, Rows, Steps, Work
from dbops.model.packing import pack
from dbops.planner.analysis import analyse
from dbops.storage.batches import Batcher
from dbops.syntax.text import Bindings
from dbops.txn.edits import Edit, are_many, parts_of
from dbops.txn.index_entries import edits_for, locators_of
from elements.state.dbapi import counts_rows

_MAX_SMALL_SETS = 100  # More parameter sets than this are not worth a try within the step.
_MAX_DRY_RUNS = 4
_NO_ROWID = -(2**63) + 2  # SQLite's last rowid until the statement inserts a row.


class _Outcome(NamedTuple):
    changed: int
    last_key: int | None
    names: list[str] | None  # Of RETURNING.
    rows: list[Any]


class _NeedsWholeTable(Exception):
    """A dry run failed, and might not have with the rows that it lacked."""


def run(
    attempt: Attempt, sql: str, parameter_sets: Sequence[Bindings], many: bool, has_read: bool = False
) -> Steps[Done]:
    statement, attempt.options = analyse(attempt, sql), attempt.options.without_misses()
    if statement.reads and not many and (staged := (yield from copying.choose(attempt, statement, parameter_sets[0]))):
        if not copying.ends_here(staged):
            return (yield from copying.run(attempt, statement, parameter_sets[0], staged))
        insert, rows = yield from copying.as_values(attempt, statement, parameter_sets[0], staged)
        return (yield from run(attempt, insert, rows, many=True, has_read=True))
    plan, written = statement.derived(WritePlan), attempt.written
    if plan.runs_at_data and len(parameter_sets) == 1 and not (written or attempt.collisions):
        return (yield from updates.run(attempt, statement, parameter_sets[0]))
    write = _Write(attempt, plan, parameter_sets, many)
    try:
        try:
            edits, outcome = yield from write.prepare(plan.needs_whole_table(len(parameter_sets), attempt.collisions))
        except _NeedsWholeTable:
            edits, outcome = yield from write.prepare(sees_whole_table=True)
    except SqlError:
        if (has_read or write.has_read) and not (attempt.is_cancelled or written):
            yield Commit(())  # An error shows what was read, so that must be confirmed first.
        raise
    if written is None:
        yield Commit(write.parts)
    elif not ((yield Work(partial(written.add, edits))) if are_many(edits) else written.add(edits)):
        yield Restart("collision")
    if outcome.names:
        yield Columns(outcome.names)
        batcher = Batcher(outcome.rows)
        while rows := batcher.take():
            yield Rows(rows)
    return Done(outcome.changed if counts_rows(sql) else -1, outcome.last_key)


class _Write:
    def __init__(self, attempt: Attempt, plan: WritePlan, parameter_sets: Sequence[Bindings], many: bool) -> None:
        self._attempt, self._plan, self._parameter_sets, self._many = attempt, plan, parameter_sets, many
        self._target, self._table = plan.target, plan.target.table
        self._is_small = len(parameter_sets) <= _MAX_SMALL_SETS
        self._first_key: int | None = None
        self._is_blind = False
        self.fetched = Fetched()
        self.has_read = False
        self.parts: list[Part] = []  # Made with the edits, since that can take long.

    def prepare(self, sees_whole_table: bool) -> Steps[tuple[list[Edit], _Outcome]]:
        attempt, plan = self._attempt, self._plan
        with Scratch.borrow(attempt, plan.blueprint(attempt.address)) as self._scratch:
            self._bench = Workbench(self._target, self._scratch, len(positions.groups_of(attempt.catalog, self._table)))
            yield from self._fill(sees_whole_table)
            fresh_keys: FreshKeys = attempt.shared(FreshKeys)
            reserved = self._reserve_keys(fresh_keys) if plan.needs_fresh_keys else None
            used = 0
            try:
                may_guess = not (attempt.collisions or (attempt.written and attempt.written.is_shown))
                self._is_blind = (
                    plan.may_write_blind and self._is_small and may_guess and not (attempt.written or sees_whole_table)
                )
                if plan.needs_dry_run(len(self._parameter_sets), may_guess) and not (
                    sees_whole_table or self._is_blind
                ):
                    yield from self._fetch_written_keys()
                edits, outcome, used = yield from self._scratch.evaluate(self._run, is_small=self._is_small)
            finally:
                if reserved is not None:
                    fresh_keys.settle(reserved, used)
        return edits, outcome

    def _fill(self, sees_whole_table: bool) -> Steps[None]:
        statement = self._plan.other_inputs if sees_whole_table else self._plan.statement
        if statement.reads or statement.system_tables or statement.reads_schema:
            self.fetched = yield from inputs.fill(
                self._attempt, statement, self._parameter_sets, self._scratch, self._bench.load
            )
            self.has_read = True
        if sees_whole_table:
            scans = reads.scans(self._attempt, self._target.access, (), self._bench.load, EXCLUSIVE)
            yield Fetch(scans, is_last=False)
            self.fetched = Fetched(target_groups={read.group for read in scans})
            self.has_read = True

    def _reserve_keys(self, fresh_keys: FreshKeys) -> range:
        reserved = fresh_keys.reserve(self._attempt, min(self._plan.rows_per_set * len(self._parameter_sets), 2**24))
        is_spread = not self._table.key and len(positions.groups_of(self._attempt.catalog, self._table)) > 1
        first_key = reserved.start + (fresh_keys.scatter(self._attempt) if is_spread else 0)
        self._first_key = self._attempt.first_key or first_key
        if self._attempt.written and self._attempt.written.is_shown:
            self._attempt.first_key = self._first_key
        return reserved

    def _fetch_written_keys(self) -> Steps[None]:
        """The rows that it finds may change what the statement writes, so it looks until there is nothing new."""
        checked: set[bytes] = set()
        for number in range(_MAX_DRY_RUNS):
            try:
                dry_run = partial(self._dry_run, is_first=not number)
                rows, unseen = yield from self._scratch.evaluate(dry_run, is_small=self._is_small)
            except SqlError as error:
                if self._attempt.is_cancelled or self._plan.is_certain(error, len(self._parameter_sets)):
                    raise
                raise _NeedsWholeTable from None
            self.has_read = True
            has_found = yield from self._fetch_rivals([row for row in rows if pack(row) not in checked], unseen)
            if not (has_found and self._plan.adapts):
                return
            checked.update(map(pack, rows))
        raise _NeedsWholeTable

    def _fetch_rivals(self, rows: Sequence[Any], unseen: Sequence[Any]) -> Steps[bool]:
        """Loads what has the unique values of `rows`, or the keys of `unseen`. Returns whether there was any."""
        attempt, table, bench = self._attempt, self._table, self._bench
        locators, batches_before = locators_of(table, unseen), bench.batch_count
        for index in self._plan.unique:
            locators += yield from searches.holders(attempt, table, index, rows)
        if self._plan.unique:
            loaded = {pack(locator) for locator in locators_of(table, bench.loaded_rows())}
            locators = [locator for locator in locators if pack(locator) not in loaded]
        if places := inputs.located(attempt.catalog, table, locators):
            yield Fetch(reads.lookups(attempt, self._target.access, places, bench.load, EXCLUSIVE), is_last=False)
            self.fetched.target_keys.update(key for place in places.values() for key in place.prefixes or ())
        return bench.batch_count > batches_before

    def _dry_run(self, *, is_first: bool) -> tuple[Sequence[Any], list[Any]]:
        """The rows that the statement would write, and those of them at keys that have not been looked at."""
        self._scratch.connection.execute("SAVEPOINT dry_run")
        changed, images = self._execute().changed, self._images()
        self._scratch.connection.execute("ROLLBACK TO dry_run")
        if changed > max(len(images.new_rows), 1) and self._plan.may_pass_values(len(self._parameter_sets), is_first):
            raise _NeedsWholeTable
        old, new = (positions.rows_by_group(self._attempt.catalog, self._table, rows) for rows in images)
        return images.new_rows, [
            row
            for group, rows in new.items()
            for row in self._bench.unseen(group, Images(old.get(group, ()), rows), self.fetched)
            if self._table.key and None not in self._target.key_of(row)
        ]

    def _run(self) -> tuple[list[Edit], _Outcome, int]:
        outcome, images, catalog = self._execute(), self._images(), self._attempt.catalog
        edits = self._bench.edits(catalog, images, self.fetched)
        # A key that may have been generated must not replace anything, so it stays a guess.
        first_key, key = self._first_key, self._target.key[0]
        if self._is_blind and not (first_key and any(row[key] >= first_key for row in images.new_rows)):
            edits = [edit._replace(is_blind=True) for edit in edits]
        if self._plan.indexes:
            edits += edits_for(catalog, self._table, *images)
        self.parts = [] if self._attempt.written else parts_of(edits)
        return edits, outcome, len(images.new_rows)

    def _images(self) -> Images:
        if self._plan.lists_rows and not self._bench.batch_count:
            return self._bench.all_as_new(self._first_key or 0)
        return self._bench.compare(self._first_key)

    def _execute(self) -> _Outcome:
        """After an error, the transaction may be gone, so nothing more may run in this scratch."""
        statement, connection, rows = self._plan.statement, self._scratch.connection, []
        if generates_keys := self._table.has_integer_key and self._first_key:
            connection.execute("DELETE FROM sqlite_sequence")
            seed = "INSERT INTO sqlite_sequence (rowid, name, seq) VALUES (?, ?, ? - 1)"
            connection.execute(seed, (_NO_ROWID, self._table.name, self._first_key))
        changes_before = connection.total_changes()
        try:
            if self._many:  # As in sqlite3, its rows are dropped.
                deque(connection.executemany(statement.sql, self._parameter_sets), 0)
            else:
                rows = connection.execute(statement.sql, self._parameter_sets[0]).fetchall()
        except (apsw.BindingsError, KeyError, OverflowError, TypeError):
            for bindings in self._parameter_sets:  # Only now, since it would slow every row of a load.
                statement.parameters.values(bindings)
            raise
        changed = connection.total_changes() - changes_before
        if self._many:
            return _Outcome(changed, None, None, [])
        last_key = connection.last_insert_rowid() if generates_keys else _NO_ROWID
        return _Outcome(changed, None if last_key == _NO_ROWID else last_key, statement.result_names, rows)
