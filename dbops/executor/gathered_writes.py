"""A write at the gateway, on the rows that were locked and fetched for it.

A key that it writes without having looked is sent as a guess, so a plain INSERT takes one round trip. After a wrong
guess, a dry run tells which keys to look up. The last resort is to lock and fetch the whole table.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import apsw

from dbops.executor import inputs, reads, searches
from dbops.executor.fresh_keys import FreshKeys
from dbops.executor.row_images import Fetched, Images, Outcome, Workbench
from dbops.executor.scratch import Scratch
from dbops.executor.write_plans import WritePlan
from dbops.model import positions
from dbops.model.errors import SqlError
from dbops.model.needs import EXCLUSIVE, Attempt, Fetch, Steps
from dbops.model.packing import pack
from dbops.syntax.text import Bindings
from dbops.txn.index_entries import edits_for, locators_of

_MAX_SMALL_SETS = 100  # More parameter sets than this are not worth a try within the step.
_MAX_DRY_RUNS = 4


class _NeedsWholeTable(Exception):
    """A dry run failed, and might not have with the rows that it lacked."""


class GatheredWrite:
    def __init__(self, attempt: Attempt, plan: WritePlan, parameter_sets: Sequence[Bindings], many: bool) -> None:
        self._attempt, self._plan, self._parameter_sets, self._many = attempt, plan, parameter_sets, many
        self._target, self._table = plan.target, plan.target.table
        self._is_small = len(parameter_sets) <= _MAX_SMALL_SETS
        self._is_shown = bool(attempt.written and attempt.written.is_shown)
        self._group_count = len(positions.groups_of(attempt.catalog, self._table))
        self._fetched = Fetched()

    def run(self) -> Steps[Outcome]:
        sees_whole_table = self._plan.needs_whole_table(len(self._parameter_sets), self._attempt.collisions)
        try:
            return (yield from self._try(sees_whole_table))
        except _NeedsWholeTable:
            return (yield from self._try(sees_whole_table=True))

    def _try(self, sees_whole_table: bool) -> Steps[Outcome]:
        attempt, plan, fresh_keys = self._attempt, self._plan, self._attempt.shared(FreshKeys)
        may_guess = not (attempt.collisions or self._is_shown)
        is_blind = plan.may_write_blind and self._is_small and may_guess and not (attempt.written or sees_whole_table)
        with Scratch.borrow(attempt, plan.blueprint(attempt.address)) as scratch:
            self._bench = Workbench(self._target, scratch, self._group_count)
            yield from self._fill(sees_whole_table)
            reserved, used = self._reserve_keys(fresh_keys) if plan.needs_fresh_keys else None, 0
            try:
                if plan.needs_dry_run(len(self._parameter_sets), may_guess) and not (sees_whole_table or is_blind):
                    yield from self._fetch_written_keys()
                outcome, used = yield from scratch.evaluate(partial(self._change, is_blind), is_small=self._is_small)
            finally:
                if reserved is not None:
                    fresh_keys.settle(reserved, used)
        return outcome

    def _fill(self, sees_whole_table: bool) -> Steps[None]:
        attempt, bench = self._attempt, self._bench
        statement = self._plan.other_inputs if sees_whole_table else self._plan.statement
        if statement.reads or statement.system_tables or statement.reads_schema:
            self._fetched = yield from inputs.fill(attempt, statement, self._parameter_sets, bench.scratch, bench.load)
        if sees_whole_table:
            scans = reads.scans(attempt, self._target.access, (), bench.load, EXCLUSIVE)
            yield Fetch(scans, is_last=False)
            self._fetched = Fetched(target_groups={read.group for read in scans})

    def _reserve_keys(self, fresh_keys: FreshKeys) -> range:
        attempt = self._attempt
        reserved = fresh_keys.reserve(attempt, min(self._plan.rows_per_set * len(self._parameter_sets), 2**24))
        is_spread = not self._table.key and self._group_count > 1
        first_key = reserved.start + (fresh_keys.scatter(attempt) if is_spread else 0)
        self._bench.first_key = attempt.first_key or first_key
        if self._is_shown:
            attempt.first_key = self._bench.first_key
        return reserved

    def _change(self, is_blind: bool) -> tuple[Outcome, int]:
        """Constraints, then index upkeep. It also returns the number of new rows."""
        outcome, catalog = self._execute(), self._attempt.catalog
        images = self._bench.checked_images(lists_rows=self._plan.lists_rows)
        edits = self._bench.edits(catalog, images, self._fetched)
        # A key that may have been generated must not replace anything, so it stays a guess.
        first_key, key = self._bench.first_key, self._target.key[0]
        if is_blind and not (first_key and any(row[key] >= first_key for row in images.new_rows)):
            edits = [edit._replace(is_blind=True) for edit in edits]
        if self._plan.indexes:
            edits += edits_for(catalog, self._table, *images)
        return outcome._replace(edits=edits), len(images.new_rows)

    def _execute(self) -> Outcome:
        statement = self._plan.statement
        try:
            return self._bench.execute(statement.sql, self._parameter_sets, many=self._many)
        except (apsw.BindingsError, KeyError, OverflowError, TypeError):
            for bindings in self._parameter_sets:  # Only now, since it would slow every row of a load.
                statement.parameters.values(bindings)
            raise

    def _fetch_written_keys(self) -> Steps[None]:
        """The rows that it finds may change what the statement writes, so it looks until there is nothing new."""
        checked: set[bytes] = set()
        for number in range(_MAX_DRY_RUNS):
            try:
                dry_run = partial(self._dry_run, is_first=not number)
                rows, unseen = yield from self._bench.scratch.evaluate(dry_run, is_small=self._is_small)
            except SqlError as error:
                if self._attempt.is_cancelled or self._plan.is_certain(error, len(self._parameter_sets)):
                    raise
                raise _NeedsWholeTable from None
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
            self._fetched.target_keys.update(key for place in places.values() for key in place.prefixes or ())
        return bench.batch_count > batches_before

    def _dry_run(self, *, is_first: bool) -> tuple[Sequence[Any], list[Any]]:
        """The rows that the statement would write, and those of them at keys that have not been looked at."""
        self._bench.scratch.connection.execute("SAVEPOINT dry_run")
        changed, images = self._execute().changed, self._bench.images(lists_rows=self._plan.lists_rows)
        self._bench.scratch.connection.execute("ROLLBACK TO dry_run")
        if changed > max(len(images.new_rows), 1) and self._plan.may_pass_values(len(self._parameter_sets), is_first):
            raise _NeedsWholeTable
        old, new = (positions.rows_by_group(self._attempt.catalog, self._table, rows) for rows in images)
        return images.new_rows, [
            row
            for group, rows in new.items()
            for row in self._bench.unseen(group, Images(old.get(group, ()), rows), self._fetched)
            if self._table.key and None not in self._target.key_of(row)
        ]
