"""A write that fires triggers, or that foreign keys bear on.

SQLite runs it whole, with its triggers, actions and checks, in a scratch database with every table that it can reach.
A run notes the rows that it lacks, and is undone. Those are locked and fetched together, and it runs again, until one
run has lacked nothing. That one is what a single SQLite would have done. So rounds grow with the depth of the
consequences, and not with the number of rows.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from random import Random
from typing import Any

import apsw

from dbops.executor import inputs, views
from dbops.executor.counts import counts_of
from dbops.executor.debts import Debt, debt_of
from dbops.executor.demands import Demands
from dbops.executor.linked_plans import LinkedPlan
from dbops.executor.numbering import Numbering
from dbops.executor.row_images import Fetched, Images, Outcome, Workbench, target_of
from dbops.executor.scratch import Scratch
from dbops.model import positions
from dbops.model.errors import SqlError, as_sql_error
from dbops.model.needs import Attempt, Steps
from dbops.model.packing import pack
from dbops.model.schema import Table, quote
from dbops.planner.analysis import Analyst
from dbops.planner.consequences import HAS
from dbops.planner.function_checks import require_functions
from dbops.planner.preparing import permit_of
from dbops.storage.changes import Row
from dbops.storage.spool import Spool, read_ahead
from dbops.syntax.ambient import Ambient
from dbops.syntax.foreign_keys import VIOLATION
from dbops.syntax.text import Bindings
from dbops.txn.edits import Edit
from dbops.txn.index_entries import edits_for
from dbops.txn.write_set import Patches

_MAX_SMALL_SETS = 100
_MANY_CHILDREN = 200  # From here on, SQLite is better off with an index to find them by.


def switch(scratch: apsw.Connection, *, triggers: bool, keys: bool) -> None:
    """Both are off while stored rows go in. Unlike the PRAGMA, this works within a transaction."""
    scratch.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, int(triggers))
    scratch.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, int(keys))


def _is_of_rows(error: apsw.Error) -> bool:
    """Whether the values that a statement met have caused it, and not a limit, such as the budget of a brief try."""
    kinds = apsw.ConstraintError, apsw.MismatchError, apsw.SQLError
    return isinstance(error, kinds) and not str(error).startswith("LIKE or GLOB")


class LinkedWrite:
    def __init__(self, attempt: Attempt, plan: LinkedPlan, parameter_sets: Sequence[Bindings], many: bool) -> None:
        self._attempt, self._plan, self._parameter_sets, self._many = attempt, plan, parameter_sets, many
        take = partial(LinkedWrite._take, weakref.proxy(self))  # A cycle would keep its rows after the statement.
        self._demands = Demands(take, {table.id for table in plan.written}, len(parameter_sets))
        self._demands.complete.update(table.id for table in plan.surveyed)
        self._fetched = Spool()  # Each table is an origin.
        self._row_count = 0
        self._skipped: set[int] = set()  # The places of sets of parameters.
        self._numbering, is_read = Numbering(attempt), bool(plan.consequences.fired or plan.statement.reads)
        self._makers = [
            self._numbering.maker(table, is_read=is_read, is_exposed=plan.is_exposed(table)) for table in plan.counted
        ]
        self._seed = attempt.random.getrandbits(64)

    def run(self) -> Steps[Outcome]:
        attempt, plan = self._attempt, self._plan
        if attempt.client and plan.statement.parsed.on_conflict == "replace":
            written = [each.name for each in plan.consequences.changes if each.is_replacement]
            permit_of(attempt.client, attempt.catalog.schema, attempt.shared).check_replacing(written)
        yield from require_functions(attempt, plan.consequences.fired, is_local=bool(plan.surveyed))
        try:
            outcome = yield from self._numbering.run(self._run)
        except SqlError:
            if not (attempt.is_cancelled or plan.is_local):
                yield from self._confirm_schema([set(plan.tables), *plan.witnesses])
            raise
        yield from self._confirm_schema(plan.witnesses, outcome.edits)
        return outcome

    def _confirm_schema(self, witnesses: Sequence[set[int]], edits: Sequence[Edit] = ()) -> Steps[None]:
        """A fragment's fence stops a write on an old schema. If it visits no table of some set, it asks the catalog."""
        visited = self._demands.visited | {edit.table.id for edit in edits}
        if any(map(visited.isdisjoint, witnesses)):
            yield from views.ask_catalog(self._attempt)

    def _run(self) -> Steps[Outcome]:
        attempt, plan = self._attempt, self._plan
        for bindings in self._parameter_sets if plan.first else ():
            self._demands.has(plan.first, plan.statement.parameters.values(bindings))
        while True:  # A ROLLBACK in a run takes the stored rows with it.
            with Scratch.borrow(attempt, plan.blueprint(attempt.address)) as scratch:
                yield from self._fill(scratch)
                while scratch.connection.in_transaction:
                    yield from self._demands.fetch(attempt)
                    is_small = len(self._parameter_sets) <= _MAX_SMALL_SETS
                    if outcome := (yield from scratch.evaluate(self._try, is_small=is_small)):
                        return outcome
                    # Another transaction may hold the keys that it only expects, so it takes its own before it looks.
                    if not plan.resolves and (yield from self._numbering.settle_all()):
                        self._demands.lacking = {}

    def _fill(self, scratch: Scratch) -> Steps[None]:
        attempt, plan, catalog = self._attempt, self._plan, self._attempt.catalog
        self._scratch, self._connection = scratch, scratch.connection
        self._ambient = Ambient(scratch.connection, plan.blueprint(attempt.address).reads_clock)
        # The collector cannot see through SQLite, so a strong reference would keep a crashed simulated node for ever.
        demands, gates = weakref.proxy(self._demands), plan.gates.probes
        scratch.connection.create_scalar_function(HAS, lambda gate, *values: demands.has(gates[gate], values))
        switch(scratch.connection, triggers=False, keys=False)
        self._benches = {
            table.id: Workbench(target_of(catalog.schema, table.name), scratch, names_rowid=plan.names_rowid)
            for table in plan.tables.values()
        }
        for table_id in self._fetched.origins:
            for batch in self._fetched.batches([table_id]):
                self._benches[table_id].load(batch)
        for sql in plan.inputs:
            yield from inputs.fill(attempt, attempt.shared(Analyst).analyse(catalog.schema, sql), [()], scratch)

    def _take(self, table: Table, rows: Sequence[Row]) -> None:
        self._fetched.add(batch := pack(rows), table.id)
        self._benches[table.id].load(batch)
        self._row_count += len(rows)

    def _try(self) -> Outcome | None:
        """None if it has lacked rows."""
        connection, demands = self._connection, self._demands
        demands.lacking = {}
        if self._row_count > _MANY_CHILDREN:
            self._index_children()
        connection.execute("SAVEPOINT run")
        with self._running():
            outcome, error = self._execute()
        if demands.lacking or (self._skipped and not (error or connection.in_transaction)):
            if connection.in_transaction:
                connection.execute("ROLLBACK TO run")
            return None
        failure = self._failure(error) if error else None
        if failure and not failure.keeps_changes:
            raise failure
        return self._with_changes(outcome)._replace(debt=self._debt(), failure=failure)

    def _index_children(self) -> None:
        for key in self._plan.consequences.as_parent.values():
            assert key.parent
            pairs = zip(key.places, key.parent_places, strict=False)
            columns = [
                f"{quote(key.child.columns[own].name)} COLLATE {key.parent.columns[at].collation}" for own, at in pairs
            ]
            if columns:
                name = f"_p2_children_{key.child.id}_{key.declared.number}"
                self._connection.execute(
                    f"CREATE INDEX IF NOT EXISTS {name} ON {quote(key.child.name)} ({', '.join(columns)})"
                )

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Each run starts from the same state, or it might never ask for the same rows twice."""
        connection, options = self._connection, self._attempt.options
        self._ambient.reset(self._attempt.now, partial(Random, self._seed))
        counts_of(connection).begin(options)
        connection.pragma("recursive_triggers", options.recursive_triggers)
        connection.pragma("defer_foreign_keys", options.defer_foreign_keys)
        switch(connection, triggers=True, keys=self._plan.consequences.policy.enforces_keys)
        try:
            with ExitStack() as stack:
                for maker in self._makers:
                    stack.enter_context(maker.making(connection))
                yield
        finally:
            switch(connection, triggers=False, keys=False)

    def _execute(self) -> tuple[Outcome, apsw.Error | None]:
        """While rows are lacking, an error means nothing, and later sets of parameters still tell what they need."""
        connection, statement = self._connection, self._plan.statement
        assert statement.target
        sql, changed, last_changed, first_error = self._plan.sql, 0, 0, None
        rows: Iterable[Sequence[Any]] = ()
        if self._plan.consequences.policy.drops_target:
            sql = f"DROP TABLE {quote(statement.target.name)}; {statement.target.sql}"
        for at, bindings in enumerate(self._parameter_sets):
            try:
                if self._plan.consequences.policy.skips_failures:
                    self._execute_or_skip(at)
                    continue
                with closing(connection.execute(sql, bindings)) as cursor:
                    rows = read_ahead(cursor)
                changed += (last_changed := connection.changes())
            except (apsw.BindingsError, KeyError, OverflowError, TypeError):
                statement.parameters.values(bindings)
                raise
            except apsw.Error as error:
                if not (isinstance(error, apsw.ConstraintError) or (self._demands.lacking and _is_of_rows(error))):
                    raise
                first_error = first_error or error.with_traceback(None)  # That holds this frame.
                if not (self._demands.lacking and connection.in_transaction):
                    break
        bench = self._benches.get(statement.target.id) if connection.in_transaction else None
        last_key, total = bench.last_rowid() if bench else None, counts_of(connection).changed
        return Outcome(changed, last_key, rows, last_changed=last_changed, total=total), first_error

    def _execute_or_skip(self, at: int) -> None:
        connection = self._connection
        if at in self._skipped or not connection.in_transaction:
            return
        connection.execute("SAVEPOINT one")
        try:
            connection.execute(self._plan.statement.sql, self._parameter_sets[at])
            has_failed = bool(connection.status(apsw.SQLITE_DBSTATUS_DEFERRED_FKS)[0])
        except apsw.Error as error:
            if not _is_of_rows(error):
                raise
            has_failed = True
        if has_failed and not self._demands.lacking:
            self._skipped.add(at)
        if connection.in_transaction:
            connection.execute("ROLLBACK TO one; " * has_failed + "RELEASE one")

    def _failure(self, error: apsw.Error) -> SqlError:
        failure = as_sql_error(error)
        failure.ends_transaction = not self._connection.in_transaction
        # After RAISE(ABORT), SQLite has left nothing to keep.
        is_raised = getattr(error, "extendedresult", None) == apsw.SQLITE_CONSTRAINT_TRIGGER
        failure.keeps_changes = is_raised and self._plan.may_fail and not (failure.ends_transaction or self._many)
        return failure

    def _with_changes(self, outcome: Outcome) -> Outcome:
        plan, catalog = self._plan, self._attempt.catalog
        edits, runs, patches = list[Edit](), [], list[Patches]()
        for table in plan.written:
            if plan.consequences.policy.drops_target and table == plan.statement.target:
                continue
            bench, fetched = self._benches[table.id], Fetched(target_groups=set(positions.groups_of(catalog, table)))
            if isinstance(images := bench.checked_runs(), Images):
                edits += bench.edits(catalog, images, fetched) + edits_for(catalog, table, *images)
            else:
                more_edits, own = bench.in_bulk(catalog, images, fetched, table.global_indexes)
                runs.append(more_edits)
                patches += own
        return outcome._replace(edits=edits, more_edits=chain.from_iterable(runs) if runs else (), at_leaders=patches)

    def _debt(self) -> Debt | None:
        """It undoes the run."""
        attempt, connection, debt = self._attempt, self._connection, debt_of(self._attempt)
        is_violated = connection.status(apsw.SQLITE_DBSTATUS_DEFERRED_FKS)[0]
        if is_violated and not attempt.written:
            raise SqlError(VIOLATION, "IntegrityError")
        owed, defers_all = self._plan.consequences.policy.owed, attempt.options.defer_foreign_keys
        may_owe = is_violated or owed  # SQLite's one count hides a new violation if an earlier one is mended.
        keys = [
            key for key in self._plan.keys if key.id in owed or (may_owe and (defers_all or key.declared.is_deferred))
        ]
        return debt.after(connection, keys, "ROLLBACK TO run") if keys else None
