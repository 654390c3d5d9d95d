"""A write at the gateway, on the rows that were locked and fetched for it.

A key that it writes without having looked is sent as a guess, so a plain INSERT takes one round trip. After a wrong
guess, a dry run tells which keys to look up. The last resort is to lock and fetch the whole table.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import apsw

from dbops.executor import inputs, reads, searches
from dbops.executor.key_makers import KeyMaker
from dbops.executor.numbering import Numbering
from dbops.executor.plain_rows import plain_insert
from dbops.executor.row_images import Fetched, Images, Outcome, Workbench
from dbops.executor.scratch import Scratch
from dbops.executor.write_plans import WritePlan
from dbops.model import positions
from dbops.model.errors import SqlError
from dbops.model.needs import EXCLUSIVE, Attempt, Fetch, Steps
from dbops.model.packing import pack
from dbops.syntax.text import Bindings
from dbops.txn.edits import Edit, TooLarge
from dbops.txn.index_entries import edits_for, locators_of

_MAX_SMALL_SETS = 100  # More parameter sets than this are not worth a try within the step.
_MAX_DRY_RUNS = 4
_MAX_DRY_ROWS = 50_000  # Besides those of the request. To look up more would take too much memory.


class _NeedsWholeTable(Exception):
    """A dry run failed, and might not have with the rows that it lacked."""


class GatheredWrite:
    def __init__(self, attempt: Attempt, plan: WritePlan, parameter_sets: Sequence[Bindings], many: bool) -> None:
        self._attempt, self._plan, self._parameter_sets, self._many = attempt, plan, parameter_sets, many
        self._target, self._table = plan.target, plan.target.table
        self._is_small = len(parameter_sets) <= _MAX_SMALL_SETS
        self._is_shown = bool(attempt.written and attempt.written.is_shown)
        self._maker: KeyMaker | None = None

    def run(self) -> Steps[Outcome]:
        if not self._plan.counts_keys:
            return (yield from self._run())
        self._numbering = Numbering(self._attempt)
        self._maker = self._numbering.maker(self._table, is_read=self._table.name in self._plan.statement.reads)
        return (yield from self._numbering.run(self._run))

    def _run(self) -> Steps[Outcome]:
        self._fetched = Fetched()
        sees_whole_table = self._plan.needs_whole_table(len(self._parameter_sets), self._attempt.collisions)
        try:
            return (yield from self._try(sees_whole_table))
        except _NeedsWholeTable:
            return (yield from self._try(sees_whole_table=True))

    def _try(self, sees_whole_table: bool) -> Steps[Outcome]:
        attempt, plan = self._attempt, self._plan
        may_guess = not (attempt.collisions or self._is_shown)
        is_blind = plan.may_write_blind and self._is_small and may_guess and not (attempt.written or sees_whole_table)
        with Scratch.borrow(attempt, plan.blueprint(attempt.address)) as scratch:
            self._bench = Workbench(self._target, scratch, names_rowid=plan.names_rowid)
            self._bench.maker = self._maker
            yield from self._fill(sees_whole_table)
            if plan.needs_dry_run(len(self._parameter_sets), may_guess) and not (sees_whole_table or is_blind):
                yield from self._fetch_written_keys(may_guess)
            return (yield from scratch.evaluate(partial(self._change, is_blind), is_small=self._is_small))

    def _fill(self, sees_whole_table: bool) -> Steps[None]:
        attempt, bench = self._attempt, self._bench
        statement = self._plan.other_inputs if sees_whole_table else self._plan.statement
        if statement.reads or statement.system_tables or statement.reads_schema:
            self._fetched = yield from inputs.fill(attempt, statement, self._parameter_sets, bench.scratch, bench.load)
        if sees_whole_table:
            scans = reads.scans(attempt, self._target.access, (), bench.load, EXCLUSIVE)
            yield Fetch(scans, is_last=False)
            self._fetched = Fetched(target_groups={read.group for read in scans})

    def _change(self, is_blind: bool) -> Outcome:
        """Constraints, then index upkeep."""
        lists_rows = self._plan.lists_rows
        outcome, images = self._as_given() or (self._execute(), self._bench.checked_runs(lists_rows=lists_rows))
        if not isinstance(images, Images):
            touched = [each for each in self._table.global_indexes if self._plan.resolves or each in self._plan.indexes]
            assigned = sorted(self._plan.changed) if self._plan.keeps_rows else ()
            more_edits, patches = self._bench.in_bulk(self._attempt.catalog, images, self._fetched, touched, assigned)
            return outcome._replace(more_edits=more_edits, at_leaders=patches)
        edits = self._edits(images)
        if is_blind and not (self._maker and self._maker.first):  # A generated key must not replace anything.
            edits = [edit._replace(is_blind=True) for edit in edits]
        return outcome._replace(edits=edits)

    def _edits(self, images: Images) -> list[Edit]:
        catalog = self._attempt.catalog
        edits = self._bench.edits(catalog, images, self._fetched)
        return edits + edits_for(catalog, self._table, *images) if self._plan.indexes else edits

    def _as_given(self) -> tuple[Outcome, Images] | None:
        if self._is_small or self._bench.batch_count or not self._plan.lists_rows:
            return None
        plain = self._plan.statement.derived(plain_insert)
        return plain.outcome(self._parameter_sets, self._maker) if plain else None

    def _execute(self) -> Outcome:
        statement = self._plan.statement
        try:
            return self._bench.execute(self._plan.sql, self._parameter_sets, self._attempt.options, many=self._many)
        except (apsw.BindingsError, KeyError, OverflowError, TypeError):
            for bindings in self._parameter_sets:  # Only now, since it would slow every row of a load.
                statement.parameters.values(bindings)
            raise

    def _fetch_written_keys(self, may_guess: bool) -> Steps[None]:
        """The rows that it finds may change what the statement writes, so it looks until there is nothing new.

        It looks at a generated key only once that is its own, since another transaction may hold the expected one.
        """
        checked: set[bytes] = set()
        number, maker = 0, self._maker
        while number < _MAX_DRY_RUNS:
            try:
                dry_run = partial(self._dry_run, is_first=not number)
                rows, unseen = yield from self._bench.scratch.evaluate(dry_run, is_small=self._is_small)
            except TooLarge:
                raise _NeedsWholeTable from None
            except SqlError as error:
                if self._attempt.is_cancelled or self._plan.is_certain(error, len(self._parameter_sets)):
                    raise
                raise _NeedsWholeTable from None
            if maker and not (maker.is_settled or self._plan.resolves):
                yield from self._numbering.settle(maker)
                continue
            rows = rows if self._plan.unique else ()
            has_found = yield from self._fetch_rivals([row for row in rows if pack(row) not in checked], unseen)
            checked.update(map(pack, rows))
            if has_found and self._plan.adapts:
                number += 1
            elif maker and not (maker.is_settled or may_guess):
                yield from self._numbering.settle(maker)
            else:
                return
        raise _NeedsWholeTable

    def _fetch_rivals(self, rows: Sequence[Any], unseen: Sequence[Any]) -> Steps[bool]:
        """Loads what has the unique values of `rows`, or the keys of `unseen`. Returns whether there was any."""
        attempt, table, bench = self._attempt, self._table, self._bench
        batches_before = bench.batch_count
        locators = yield from searches.sized(len(unseen), partial(locators_of, table, unseen))
        for index in self._plan.unique:
            locators += yield from searches.holders(attempt, table, index, rows)
        if self._plan.unique:
            loaded = {pack(locator) for locator in locators_of(table, list(bench.loaded_rows()))}
            locators = [locator for locator in locators if pack(locator) not in loaded]
        if places := (
            yield from searches.sized(len(locators), partial(searches.located, attempt.catalog, table, locators))
        ):
            yield Fetch(reads.lookups(attempt, self._target.access, places, bench.load, EXCLUSIVE), is_last=False)
            self._fetched.target_keys.update(key for place in places.values() for key in place.prefixes or ())
        return bench.batch_count > batches_before

    def _dry_run(self, *, is_first: bool) -> tuple[Sequence[Any], list[Any]]:
        """The rows that the statement would write, and those of them at keys that have not been looked at."""
        self._bench.scratch.connection.execute("SAVEPOINT dry_run")
        lists_rows, most_rows = self._plan.lists_rows, _MAX_DRY_ROWS + len(self._parameter_sets)
        outcome, images = self._as_given() or (
            self._execute(),
            self._bench.images(lists_rows=lists_rows, most_rows=most_rows),
        )
        self._bench.scratch.connection.execute("ROLLBACK TO dry_run")
        has_overwritten = outcome.changed > max(len(images.new_rows), 1)
        if has_overwritten and self._plan.may_pass_values(len(self._parameter_sets), is_first):
            raise _NeedsWholeTable
        old, new = (positions.rows_by_group(self._attempt.catalog, self._table, rows) for rows in images)
        return images.new_rows, [
            row
            for group, rows in new.items()
            for row in self._bench.unseen(group, Images(old.get(group, ()), rows), self._fetched)
            if self._plan.gives_keys and None not in self._target.key_of(row)
            if not (self._maker and self._maker.is_tentative(row[self._target.key[0]]))
        ]
