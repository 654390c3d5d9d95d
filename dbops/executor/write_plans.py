"""Where a write can run, and how much of its target it must see, beyond the rows that it reads."""

from dataclasses import replace
from functools import cached_property

from dbops.executor.key_makers import setup_for
from dbops.executor.row_images import target_of
from dbops.executor.scratch import Blueprint, blueprint_for
from dbops.model.errors import SqlError
from dbops.model.schema import Table, fold
from dbops.model.system_tables import COLUMNS
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.plans import reads_counts
from dbops.syntax import mirrors, rowids
from dbops.syntax.statement import parse


class WritePlan:
    def __init__(self, statement: Statement) -> None:
        assert statement.target
        self.statement, self.target = statement, target_of(statement.schema, statement.target.name)
        table, mentions, parsed = statement.target, statement.mentions, statement.parsed
        self._blueprint: Blueprint | None = None
        self.is_insert = statement.kind == "INSERT"
        self.lists_rows = self.is_insert and "select" not in mentions
        self.names_rowid = rowids.may_name_rowid(table, mentions)
        returns_hashes = self.names_rowid and rowids.is_hashed(table)
        self.sql = rowids.with_hashes_returned(statement.sql, table) if returns_hashes else statement.sql
        self.sets_hidden_keys = rowids.sets_hidden_keys(statement.sql, table, statement.assigned)

        # Whether a key that is taken may lead to anything but an error.
        self.resolves = self.target.resolves_conflicts or parsed.resolves_conflicts
        # Only an error at the gateway can tell that it ends the transaction.
        self.may_roll_back = parsed.on_conflict == "rollback" or parse(table.sql).has("on conflict rollback")
        if parsed.upsert_has_subquery:
            self.statement = _reading_all_that_it_mentions(statement)

        # What REPLACE does is the same whatever it replaces, so it need not read that first.
        is_replace = parsed.verb in ("INSERT", "REPLACE") and parsed.on_conflict == "replace"
        self.may_write_blind = (
            is_replace and self.lists_rows and not statement.reads and "conflict" not in mentions and bool(table.key)
        )

        self.changed = changed = _changed_positions(table, statement.assigned)
        self._moves_keys = not changed.isdisjoint(table.key)
        # A hidden key that is given can be looked up like any other, if it says where its row lies.
        self.gives_keys = bool(table.key) or (self.sets_hidden_keys and not (table.partition or statement.assigned))
        self._makes_keys = self.gives_keys and (self.is_insert or self._moves_keys)
        moves_rows = self._moves_keys or self.sets_hidden_keys or not changed.isdisjoint(table.partition)
        is_total = statement.kind != "UPDATE" or moves_rows
        self.keeps_rows = not (is_total or self.resolves)  # It only changes their values.
        touched = [each for each in table.lookups if is_total or each.is_opaque or changed & set(table.places(each))]
        self.unique = [index for index in touched if index.is_unique and statement.kind != "DELETE"]
        self.indexes = [index for index in touched if index.entries or index in self.unique]  # Those that cost it work.
        self._assigns_unique = any(changed & set(table.places(index)) for index in self.unique)
        # Whether the rows that are there decide which unique values it writes.
        self.adapts = self.resolves and bool(self.unique) and (parsed.is_upsert or not is_replace)
        self.may_write_blind &= not self.indexes
        self.runs_at_data = not (self.is_insert or moves_rows or self.unique) and _needs_only_each_row(statement)
        self.runs_at_data = self.runs_at_data and not (self.indexes and statement.derived(accesses)[0].is_point)
        self.runs_at_data &= not (statement.derived(reads_counts) or self.may_roll_back)
        self.counts_keys = rowids.is_counted(table) and (self.is_insert or self._moves_keys or self.sets_hidden_keys)

    def needs_whole_table(self, set_count: int, collisions: int) -> bool:
        # A key that a row holds only for a while would be missed by a look at the outcome.
        passes_keys = self._moves_keys and (self.is_insert or self.resolves or set_count > 1)
        is_opaque = any(index.is_opaque for index in self.unique)
        keeps_colliding = (self._makes_keys or bool(self.unique)) and collisions > 1
        return is_opaque or passes_keys or keeps_colliding or (self.sets_hidden_keys and not self.gives_keys)

    def needs_dry_run(self, set_count: int, may_guess: bool) -> bool:
        """Whether to look up the keys and unique values that it writes, rather than guess that they are free."""
        if self.is_insert and self.target.table.name in self.statement.reads:
            return False
        cannot_guess = any(not index.entries for index in self.unique) or (not self.is_insert and set_count > 1)
        is_careful = self.resolves or not may_guess
        return (self._makes_keys and is_careful) or (bool(self.unique) and (is_careful or cannot_guess))

    def may_pass_values(self, set_count: int, is_first_run: bool) -> bool:
        """Whether a row may hold a unique value only for a while, which a look at the outcome would miss."""
        return bool(self.unique) and (self.resolves or set_count > 1) and (is_first_run or self._assigns_unique)

    def is_certain(self, error: SqlError, set_count: int) -> bool:
        """Whether the statement fails, given that a dry run without the rows at its keys did."""
        if not self.resolves:
            return True
        if self.may_roll_back:  # Which constraint fails first decides the fate of the transaction.
            return False
        # A new row's own constraints are checked before its key is, but it may have met an earlier new row.
        is_one_row = self.lists_rows and set_count == 1 and not self.statement.parsed.has(") , (")
        meets_new_rows = (self.statement.parsed.is_upsert or bool(self.unique)) and not is_one_row
        return error.kind == "IntegrityError" and not meets_new_rows

    @cached_property
    def other_inputs(self) -> Statement:
        """The statement as if it did not read its target."""
        reads = {name: columns for name, columns in self.statement.reads.items() if name != self.target.table.name}
        return replace(self.statement, reads=reads, _derived={})

    def blueprint(self, address: str) -> Blueprint:
        if self._blueprint is None:
            table, names_node = self.target.table, self.statement.names_node
            setup = setup_for(table, names_node, address) if self.is_insert and self.counts_keys else ()
            self._blueprint = blueprint_for(self.statement, tuple(setup))
        return self._blueprint


def _needs_only_each_row(statement: Statement) -> bool:
    """Not if a few rows are named by the start of a key: fetching those is quicker than a job."""
    needs_more = {"returning", "limit", "indexed", "_node"} & statement.mentions.keys()
    if needs_more or [len(select.sources) for select in statement.derived(bind).selects] != [1]:
        return False
    (access,) = statement.derived(accesses)
    return access.is_point or not access.is_keyed


def _reading_all_that_it_mentions(statement: Statement) -> Statement:
    """The analysis misses the subqueries of a DO UPDATE without a target: on a table with no key, it is dead code."""
    reads = {
        table.name: frozenset(range(len(mirrors.visible_columns(table, statement.names_node))))
        for table in statement.mentioned
    }
    system_tables = tuple([name for name in COLUMNS if name in statement.mentions])
    reads_schema = "sqlite_master" in statement.mentions or "sqlite_schema" in statement.mentions
    return replace(statement, reads=reads, system_tables=system_tables, reads_schema=reads_schema, _derived={})


def _changed_positions(table: Table, assigned: frozenset[str]) -> set[int]:
    return {
        position
        for position, column in enumerate(table.columns)
        if fold(column.name) in assigned or (column.generated and assigned)
    }
