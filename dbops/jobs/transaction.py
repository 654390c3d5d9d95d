"""The `tx` of a step: SQL at the speed of SQLite, on a private copy of the rows that it asks for.

It runs on a background thread at the fragment's leader, which holds the locks, so the snapshot is current.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import apsw

from dbops.executor.linked_writes import switch
from dbops.jobs.confinement import OUTSIDE, Confined, Statements, combinations
from dbops.jobs.holdings import Broken, Holding
from dbops.jobs.inboxes import Item
from dbops.jobs.links import Outside
from dbops.model import keys
from dbops.model.errors import SqlError, as_sql_error
from dbops.model.needs import Attempt
from dbops.model.schema import Table
from dbops.planner.analysis import Analyst
from dbops.planner.plans import values_of
from dbops.syntax.foreign_keys import VIOLATION
from dbops.syntax.text import Bindings
from elements.state.dbapi import adapt
from elements.state.sqlite import ERRORS, is_disk_fault

_SINGLE_LOADS = 3  # After so many rows in its way, a statement gets all those of the chunk's keys.


class LacksTable(BaseException):
    """A REPLICATED one. The chunk fetches it, and starts again."""


def is_broken(error: BaseException) -> bool:
    return isinstance(error, MemoryError | apsw.NoMemError | apsw.InterruptError) or is_disk_fault(error)


class Setting(NamedTuple):
    attempt: Attempt
    family: int
    scratch: apsw.Connection
    holdings: Mapping[int, Holding]  # By table id.
    replicated: Collection[int]  # The ids of those that are in scratch.
    statements: Statements
    make_error: Callable[[str, str], Exception]
    outside: Outside | None = None  # If its tables have triggers or foreign keys.


class Result:
    """Like a cursor, but it has all its rows, and gives no way round the checks of `tx`."""

    __slots__ = "_rows", "description", "rowcount"

    def __init__(self, rows: list[Any], names: Sequence[str], rowcount: int = -1) -> None:
        self._rows, self.rowcount = iter(rows), rowcount
        self.description = tuple([(name, *[None] * 6) for name in names]) or None

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def __next__(self) -> Any:
        return next(self._rows)

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)


class Transaction:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._scratch, self._holdings = setting, setting.scratch, setting.holdings
        self._analyst = Analyst(is_in_step=False)
        self._ready: dict[str, Confined] = {}
        self._keys: set[bytes] = set()
        self._values: set[tuple[Any, ...]] = set()  # The same keys, for a quicker test.
        self._obstacle: BaseException | tuple[Holding, Sequence[Any]] | None = None  # Why a trigger has refused a row.
        self._fatal: BaseException | None = None
        self._is_recursive = True
        self._scratch.create_scalar_function("_p2_admits", self._admits)

    def execute(self, sql: str, parameters: Bindings = ()) -> Result:
        return self._run(sql, [parameters], is_many=False)

    def executemany(self, sql: str, parameter_sets: Iterable[Bindings]) -> Result:
        return self._run(sql, list(parameter_sets), is_many=True)

    def _run(self, sql: str, parameter_sets: Sequence[Bindings], is_many: bool) -> Result:
        try:
            confined = (self._ready.get(sql) if isinstance(sql, str) else None) or self._prepare(sql)
            statement = confined.statement
            parameter_sets = [statement.parameters.values(each, adapt) for each in parameter_sets]
            for bindings in parameter_sets if confined.uses else ():
                self._load(confined, bindings)
            if statement.target is None and is_many:
                raise SqlError("executemany() can only execute DML statements.")
            if statement.target is None:
                return Result(self._scratch.execute(sql, parameter_sets[0]).fetchall(), statement.result_names)
            write = partial(self._write_linked, confined) if self._setting.outside else self._write
            rows, changed = write(sql, parameter_sets, is_many)
            return Result(rows, statement.result_names, changed if statement.parsed.counts_rows else -1)
        except (Broken, LacksTable) as error:
            self._fatal = error
            raise
        except (*ERRORS, SqlError) as error:
            if is_broken(error):
                self._fatal = Broken(str(error))
                raise self._fatal from None
            described = error if isinstance(error, SqlError) else as_sql_error(error)
            raise self._setting.make_error(described.kind, str(described)) from None

    def _prepare(self, sql: str) -> Confined:
        setting = self._setting
        confined = setting.statements.confined(self._analyst, setting.attempt.catalog.schema, setting.family, sql)
        if lacking := [table.id for table in confined.replicated if table.id not in setting.replicated]:
            raise LacksTable(*lacking)
        if target := confined.statement.target:
            self._holdings[target.id].is_written = True
            if any(index.is_unique for index in target.lookups) or len(target.key) == len(target.partition):
                self._holdings[target.id].load_all()
        for table in confined.linked.tables.values() if confined.linked else ():
            if holding := self._holdings.get(table.id):
                holding.is_written |= bool(confined.linked and table in confined.linked.written)
                holding.load_all()
        self._ready[sql] = confined
        return confined

    def _load(self, confined: Confined, bindings: Bindings) -> None:
        values = values_of(self._setting.attempt, confined.statement, bindings)
        for table, partition, prefix in confined.uses:
            for key in combinations(partition, values):
                if key not in self._values:
                    self._check(table, key)
            if not (holding := self._holdings[table.id]).is_complete:
                if not prefix:
                    holding.load_all()
                for each in combinations(prefix, values) if prefix else ():
                    holding.load_prefix(each)

    def _check(self, table: Table, key: Sequence[Any]) -> None:
        if keys.partition_key(table, key) not in self._keys:
            named = " and ".join(
                f"{table.columns[at].name} = {each!r}" for at, each in zip(table.partition, key, strict=True)
            )
            advice = "; a step cannot leave that key to be generated" * (table.has_integer_key and key[0] == -1)
            raise SqlError(f"the statement touches {OUTSIDE}: one of {table.name} with {named}{advice}")

    def _write_linked(
        self, confined: Confined, sql: str, parameter_sets: Sequence[Bindings], is_many: bool
    ) -> tuple[list[Any], int]:
        outside, scratch = self._setting.outside, self._scratch
        assert outside
        outside.is_asking = bool(confined.linked or self.owes)
        if (is_recursive := not (confined.linked and confined.linked.consequences.fired)) != self._is_recursive:
            scratch.pragma("recursive_triggers", is_recursive)
            self._is_recursive = is_recursive
        try:
            return self._write(sql, parameter_sets, is_many)
        except apsw.ConstraintError:
            if not outside.demands.lacking:
                raise
        switch(scratch, triggers=True, keys=False)  # This try is lost, but it can still find what else it lacks.
        try:
            return self._write(sql, parameter_sets, is_many)
        finally:
            switch(scratch, triggers=True, keys=True)

    @property
    def owes(self) -> bool:
        """Whether a deferred foreign key is violated."""
        return bool(self._scratch.status(apsw.SQLITE_DBSTATUS_DEFERRED_FKS)[0])

    def _write(self, sql: str, parameter_sets: Sequence[Bindings], is_many: bool) -> tuple[list[Any], int]:
        """Its rows and its count. If a new row lands on a stored one, that is loaded, and the statement runs again."""
        tries = 0
        while True:
            self._obstacle, tries = None, tries + 1
            try:
                run = self._all_or_none if is_many else self._once
                return run(sql, parameter_sets)
            except apsw.ConstraintError:
                if self._obstacle is None:
                    raise
            if isinstance(self._obstacle, BaseException):
                raise self._obstacle
            holding, key = self._obstacle
            holding.load_prefix(key) if tries <= _SINGLE_LOADS else holding.load_all()

    def _once(self, sql: str, parameter_sets: Sequence[Bindings]) -> tuple[list[Any], int]:
        return self._scratch.execute(sql, parameter_sets[0]).fetchall(), self._scratch.changes()

    def _all_or_none(self, sql: str, parameter_sets: Sequence[Bindings]) -> tuple[list[Any], int]:
        scratch, before = self._scratch, self._scratch.total_changes()
        scratch.execute("SAVEPOINT many")
        try:
            if self._setting.outside:  # The total would include what triggers and actions change.
                return [], sum(self._once(sql, [each])[1] for each in parameter_sets)
            deque(scratch.executemany(sql, parameter_sets), 0)
            return [], scratch.total_changes() - before
        except BaseException:
            self._scratch.execute("ROLLBACK TO many")
            raise
        finally:
            self._scratch.execute("RELEASE many")

    def _admits(self, *arguments: Any) -> bool:
        """Is given a table's id, a row's partition key, and then its primary key."""
        holding, values = self._holdings[arguments[0]], arguments[1:]
        if holding.is_loading:
            return True
        table, width = holding.table, len(holding.table.partition)
        try:
            if None in (key := values[width:]):
                name = f"{table.name}.{table.columns[table.key[key.index(None)]].name}"
                raise SqlError(f"NOT NULL constraint failed: {name}, which is in the primary key", "IntegrityError")
            if values[:width] not in self._values:
                self._check(table, values[:width])
            self._obstacle = (holding, key) if holding.lacks(key) else None
        except (SqlError, Broken) as error:
            self._obstacle = error
        return self._obstacle is None


@contextmanager
def one_call(transaction: Transaction, items: Sequence[Item]) -> Iterator[None]:
    """Confines the transaction to these records' keys, and undoes what it did if that ends with an error."""
    scratch, holdings = transaction._scratch, transaction._holdings.values()
    transaction._keys, transaction._values = {item.key for item in items}, {item.values for item in items}
    scratch.execute("SAVEPOINT call")
    try:
        try:
            yield
        finally:
            if transaction._fatal:  # Whatever the step has made of it.
                raise transaction._fatal
        if (outside := transaction._setting.outside) and transaction.owes and not outside.demands.lacking:
            raise transaction._setting.make_error("IntegrityError", VIOLATION)
        scratch.execute("RELEASE call")
    except (Broken, LacksTable):
        raise
    except BaseException:
        scratch.execute("ROLLBACK TO call")
        for holding in holdings:
            holding.restore()
        scratch.execute("RELEASE call")
        raise
    finally:
        for holding in holdings:
            holding.keep()
