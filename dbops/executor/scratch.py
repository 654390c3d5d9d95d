"""Private databases in which statements run, on the rows that were fetched for them.

A scratch database holds the part of the schema that a statement involves, in loose tables. It is used inside one
transaction, whose rollback makes it ready for the next statement.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from random import Random
from typing import Any, NamedTuple, Self, TypeVar

import apsw

from dbops.model.brief import TIGHTEST, Budget, briefly, budget_for
from dbops.model.errors import MAX_ROW_BYTES, SqlError, as_sql_error
from dbops.model.needs import Attempt, Columns, Rows, Sink, Steps, Work
from dbops.model.packing import length, unpack
from dbops.model.schema import Schema
from dbops.planner.analysis import Statement
from dbops.planner.preparing import visible_schema
from dbops.storage.batches import Batcher, execute_rows
from dbops.storage.room import Room
from dbops.storage.spool import Spool
from dbops.syntax import listing, mirrors, pragma_functions, pragmas
from dbops.syntax.ambient import Ambient
from dbops.syntax.statement import Pragma
from dbops.syntax.text import Bindings
from elements.state.sql_functions import stop_if_asked, stopping
from elements.state.sqlite import ERRORS, rollback

_Result = TypeVar("_Result")

_MAX_IDLE, _MAX_IDLE_BYTES = 128, 16 * 2**20
_SMALL_BYTES = 64 * 2**10  # More input than this is not worth a try within the step.
_REUSABLE_BYTES = 2**20  # A database that held more would keep its pages.
_CHECK_EVERY = 500_000  # Each check takes the interpreter's lock.
_INSTRUCTIONS_PER_S = 100_000_000
_NO_TABLES = Schema()
_SCHEMA_READERS = pragma_functions.NAMES | {"sqlite_master", "sqlite_schema"}


class Blueprint(NamedTuple):
    """What a scratch database is made of. Those with equal blueprints stand in for each other."""

    schema: Schema
    setup: tuple[str, ...] = ()  # Run last.
    exact: frozenset[int] = frozenset()  # The ids of the tables that have their constraints.
    names_node: bool = False
    names_indexes: bool = False
    reads_clock: bool = False
    budget: Budget = TIGHTEST  # For a try within the step.
    pragma_functions: tuple[str, ...] = ()
    system_tables: tuple[str, ...] = mirrors.SYSTEM_NAMES
    shows_all: bool = False  # Even to a restricted client, since only a view that it was granted reads the schema.

    def statements(self, address: str) -> list[str]:
        statements = []
        for table in self.schema.declared:
            if table.id in self.exact:
                statements += mirrors.exact(table, self.names_node, address)
            else:
                statements += mirrors.loose(table, self.names_node) + mirrors.key_index(table)
                statements += mirrors.named_indexes(table) if self.names_indexes else []
        return [*statements, *mirrors.views_and_system_tables(self.schema, self.system_tables), *self.setup]


def blueprint_for(statement: Statement, setup: tuple[str, ...] = ()) -> Blueprint:
    """The statement's target is exact, with its indexes."""
    if statement.kind == "PRAGMA":
        raise SqlError("a PRAGMA must be a statement by itself", "NotSupportedError")
    return Blueprint(
        statement.schema,
        setup,
        frozenset([statement.target.id] if statement.target else []),
        statement.names_node,
        "indexed" in statement.mentions,
        statement.reads_clock,
        min(map(budget_for, statement.texts)),
        pragma_functions.among(statement.mentions),
        tuple([name for name in mirrors.SYSTEM_NAMES if name in statement.mentions]),
        (statement.reads_schema or statement.reads_pragma) and _SCHEMA_READERS.isdisjoint(statement.parsed.mentions),
    )


class _Idle(deque["Scratch"]):
    """A node's pool, the most recently used first."""

    size_bytes = 0  # The sum of the most that each has held.


class Scratch:
    """Use as `with Scratch.borrow(attempt, blueprint) as scratch`."""

    def __init__(self, attempt: Attempt, blueprint: Blueprint, *, is_reusable: bool = True) -> None:
        self.connection = apsw.Connection("")
        self.connection.limit(apsw.SQLITE_LIMIT_LENGTH, MAX_ROW_BYTES)
        self.connection.execute("PRAGMA secure_delete = OFF")
        self.connection.execute("PRAGMA cache_size = -16000")
        self._ambient = Ambient(self.connection, blueprint.reads_clock)
        for statement in blueprint.statements(attempt.address):
            self.connection.execute(statement)
        for function in blueprint.pragma_functions:
            pragma_functions.install(self.connection, function, self._pragma_rows)
        self._attempt, self._blueprint = attempt, blueprint
        self._visible = _NO_TABLES
        self._peak_bytes = 0
        self._loads: list[tuple[str, Sequence[Sequence[Any]]]] = []
        self._later: list[Callable[[], object]] = []
        self._waiting: Spool | None = None  # What sinks were given for later. Each batch is an origin.
        self._loaded_bytes = self._checks = self._later_done = 0
        self._is_reusable = is_reusable

    @classmethod
    def borrow(cls, attempt: Attempt, blueprint: Blueprint) -> "Scratch":
        idle: _Idle = attempt.shared(_Idle)
        for scratch in idle:
            if scratch._blueprint == blueprint:
                idle.remove(scratch)
                idle.size_bytes -= scratch._peak_bytes
                scratch._attempt = attempt
                return scratch
        return cls(attempt, blueprint)

    def __enter__(self) -> Self:
        self._loaded_bytes = self._checks = self._later_done = 0
        self.loaded = 0, 0, 0  # Rows, batches and bytes.
        self._ambient.reset(self._attempt.now, partial(Random, self._attempt.random.getrandbits(64)))
        if self._blueprint.pragma_functions:
            self._visible = self._schema_to_show()
        self.connection.execute("BEGIN")
        return self

    def __exit__(self, *_: object) -> None:
        self._loads, self._later, self._waiting, self._visible = [], [], None, _NO_TABLES
        if not self._is_reusable or self._loaded_bytes > _REUSABLE_BYTES or self._checks:
            self.connection.close()
            return
        rollback(self.connection)
        idle: _Idle = self._attempt.shared(_Idle)
        idle.appendleft(self)
        self._peak_bytes = max(self._peak_bytes, self._loaded_bytes)
        idle.size_bytes += self._peak_bytes
        del self._attempt  # It would keep an old catalog alive.
        while len(idle) > _MAX_IDLE or idle.size_bytes > _MAX_IDLE_BYTES:
            oldest = idle.pop()
            idle.size_bytes -= oldest._peak_bytes
            oldest.connection.close()

    def load(self, insert: str, rows: Sequence[Sequence[Any]], size_bytes: int = 0) -> None:
        """Run `insert` for each row of the statement's input."""
        self._count(len(rows), size_bytes)
        if self._loaded_bytes <= _SMALL_BYTES:
            self._loads.append((insert, rows))
        try:
            execute_rows(self.connection, insert, rows)
        except ERRORS as error:
            raise as_sql_error(error) from None

    def load_later(self, put: Callable[[], None], row_count: int, size_bytes: int) -> None:
        """`put` is called as part of `evaluate`, as it must be for an exact table, whose expressions run on rows."""
        self._count(row_count, size_bytes)
        self._later.append(put)

    def prepare_later(self, sql: str) -> None:
        """Run this on the loaded rows, as part of `evaluate`."""
        self._later.append(partial(self.connection.execute, sql))

    def _count(self, row_count: int, size_bytes: int) -> None:
        self._loaded_bytes += size_bytes
        self.loaded = self.loaded[0] + row_count, self.loaded[1] + 1, self._loaded_bytes

    def load_batches(self, insert: str, batches: Iterable[bytes], row_count: int, size_bytes: int) -> None:
        """At once while the input is small, and from then on as part of `evaluate`, which is then Work."""
        if self._stays_small(size_bytes):
            for batch in batches:
                self.load(insert, unpack(batch), len(batch))
        else:
            self.load_later(partial(self._put, insert, batches), row_count, size_bytes)

    def sink(self, insert: str) -> Sink:
        return partial(self._take, insert)

    def _take(self, insert: str, batch: bytes) -> None:
        batches: Iterable[bytes] = [batch]
        if not self._stays_small(len(batch)):
            self._waiting = self._waiting or Spool()
            self._waiting.add(batch, origin := len(self._later))
            batches = self._waiting.batches([origin])
        self.load_batches(insert, batches, length(batch), len(batch))

    def _stays_small(self, more_bytes: int) -> bool:
        return self._loaded_bytes + more_bytes <= _SMALL_BYTES

    def _put(self, insert: str, batches: Iterable[bytes]) -> None:
        for batch in batches:
            if self._attempt.is_cancelled:
                raise apsw.InterruptError
            execute_rows(self.connection, insert, unpack(batch))

    def finish_loading(self) -> Steps[None]:
        """For a caller that uses `connection` without `evaluate`."""
        if self._later_done < len(self._later):
            yield from self.evaluate(lambda: None)

    def show_schema(self) -> None:
        """Make sqlite_master list the user's tables as declared. SQLite goes by the schema that it has in memory."""
        self._is_reusable &= not self._blueprint.exact  # A write may lead SQLite to read its schema again.
        rows = listing.master_rows(self._schema_to_show())
        self.connection.execute("PRAGMA writable_schema = ON")
        self.load("DELETE FROM sqlite_master", [()])
        self.load("INSERT INTO sqlite_master VALUES (?, ?, ?, ?, ?)", rows)

    def _schema_to_show(self) -> Schema:
        return self._attempt.catalog.schema if self._blueprint.shows_all else visible_schema(self._attempt)

    def _pragma_rows(self, pragma: Pragma) -> Iterable[Sequence[Any]]:
        """Describing a table takes about as long as a whole try may."""
        stop_if_asked()
        return pragmas.rows(self._attempt, self._visible, pragma)

    def evaluate(self, call: Callable[[], _Result], *, is_small: bool = True, is_query: bool = False) -> Steps[_Result]:
        """Call this, which uses `connection`, within the step if it is quick, and otherwise again as Work.

        The second call finds the database as `load` left it, and must not depend on the first.
        `is_query`: it changes nothing, so there is nothing to undo between them.
        """
        if is_small and self._loaded_bytes <= _SMALL_BYTES:
            try:
                with self.briefly():
                    return self._call(call)
            except apsw.ConstraintError as error:
                raise as_sql_error(error) from None
            except ERRORS:
                pass
            if not (is_query and self.connection.in_transaction and self._later_done == len(self._later)):
                self._load_again()
        result: _Result = yield Work(partial(self._work, call))
        return result

    def set_time(self, now: float) -> None:
        self._ambient.now = now

    def briefly(self) -> AbstractContextManager[None]:
        return briefly(self.connection, self._blueprint.budget)

    def _load_again(self) -> None:
        rollback(self.connection)
        self._later_done = 0
        self.connection.execute("BEGIN")
        for insert, rows in self._loads:
            execute_rows(self.connection, insert, rows)

    def _work(self, call: Callable[[], _Result]) -> _Result:
        last_check = self._checks + self._attempt.timeout_s * _INSTRUCTIONS_PER_S / _CHECK_EVERY
        self.connection.set_progress_handler(partial(self._must_stop, last_check, Room()), _CHECK_EVERY)
        self._attempt.interrupt = self.connection.interrupt  # A few instructions can take long, and much memory.
        try:
            with stopping(lambda: self._attempt.is_cancelled):
                return self._call(call)
        except apsw.InterruptError:
            timeout = f"the statement needs more than its timeout of {self._attempt.timeout_s:g} s, or is endless"
            raise SqlError("interrupted" if self._attempt.is_cancelled else timeout, "OperationalError") from None
        except ERRORS as error:
            raise as_sql_error(error) from None
        finally:
            self._attempt.interrupt = None
            self.connection.set_progress_handler(None)

    def _must_stop(self, last_check: float, room: Room) -> bool:
        """The budget is what ends an endless write that is patient, and anything endless in a simulation."""
        self._checks += 1
        self._attempt.has_computed = True
        room.require()
        return self._attempt.is_cancelled or self._checks > last_check

    def _call(self, call: Callable[[], _Result]) -> _Result:
        for put in self._later[self._later_done :]:
            put()
        self._later_done, self._waiting = len(self._later), None
        return call()

    def stream(self, sql: str, bindings: Bindings, names: Sequence[str]) -> Steps[None]:
        """Run a query, and send its result a batch at a time."""
        cursor = self.connection.cursor()

        def start() -> tuple[Batcher, list[Any]]:
            batcher = Batcher(cursor.execute(sql, bindings))
            return batcher, batcher.take()

        try:
            batcher, rows = yield from self.evaluate(start, is_query=True)
            yield Columns(names)
            while rows:
                yield Rows(rows)
                rows = [] if batcher.is_done else (yield from self.evaluate(batcher.take, is_small=False))
        finally:
            cursor.close()
