"""An APSW connection with the methods, adapters and errors of `sqlite3`, which is what plugins are promised."""

import re
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from importlib import import_module
from itertools import islice
from typing import Any, Self

import apsw

from elements.state.sqlite import Bindings, error_class, prepare, rollback

_CHANGES_ROWS = re.compile(r"(?:\s|--[^\n]*|/\*.*?\*/)*+(INSERT|UPDATE|DELETE|REPLACE)\b", re.IGNORECASE | re.DOTALL)
_SAME = ("create_collation", "enable_load_extension", "in_transaction", "interrupt", "load_extension", "set_authorizer")


def counts_rows(sql: str) -> bool:
    """Whether `sqlite3` gives the statement a `rowcount`."""
    return _CHANGES_ROWS.match(sql) is not None


def adapt(value: Any) -> Any:
    """Through `sqlite3.register_adapter` or `__conform__`."""
    return sqlite3.adapt(value, sqlite3.PrepareProtocol, value)


def _adapted(bindings: Bindings) -> Bindings:
    if isinstance(bindings, Mapping):
        return bindings if hasattr(bindings, "__missing__") else {name: adapt(each) for name, each in bindings.items()}
    return list(map(adapt, bindings))


@contextmanager
def _as_sqlite3() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise sqlite3.OperationalError(f"Could not decode to UTF-8: {error}") from error
    except apsw.Error as error:
        known = getattr(sqlite3, error_class(error))(str(error))
        known.sqlite_errorcode = code = getattr(error, "extendedresult", apsw.SQLITE_MISUSE)
        known.sqlite_errorname = apsw.mapping_extended_result_codes.get(code) or apsw.mapping_result_codes.get(code)
        raise known from error
    except (KeyError, TypeError) as error:
        raise sqlite3.ProgrammingError(f"Error binding a parameter: {error}") from error


def _statements(script: str) -> Iterator[str]:
    start = 0
    for semicolon in re.finditer(";", script):
        if apsw.complete(statement := script[start : semicolon.end()]):
            yield statement
            start = semicolon.end()
    yield script[start:]


def _one_ahead(rows: Iterator[Any]) -> Iterator[Any]:
    """So that fetching the last row ends the statement. One that is still open keeps the node from dropping tables."""
    row = next(rows, None)
    while row is not None:
        row, current = next(rows, None), row
        yield current


def _names_of(native: apsw.Connection, sql: str, bindings: Bindings) -> tuple[str, ...]:
    try:
        return tuple(prepare(native, sql, bindings).names)
    except apsw.SQLError:  # It has changed the schema, and so cannot be prepared again.
        return ()


@lru_cache(maxsize=64)
def _described(names: tuple[str, ...]) -> sqlite3.Cursor:
    """A `sqlite3.Row` takes its names only from a real cursor."""
    columns = ", ".join('NULL AS "' + name.replace('"', '""') + '"' for name in names)
    with closing(sqlite3.connect(":memory:")) as connection:
        return connection.execute(f"SELECT {columns} LIMIT 0")


class Cursor:
    def __init__(self, connection: "Connection") -> None:
        self.connection, self.row_factory, self.arraysize = connection, connection.row_factory, 1
        self.rowcount = -1
        self.lastrowid: int | None = None
        self._rows: Iterator[Any] = iter(())
        self._find_names: Callable[[], tuple[str, ...]] = tuple

    @property
    def description(self) -> tuple[Any, ...] | None:
        return tuple([(name, *[None] * 6) for name in self._find_names()]) or None

    def execute(self, sql: str, parameters: Bindings = (), /) -> Self:
        self.close()
        self.connection.check(sql)
        native, bindings = self.connection.native(), _adapted(parameters)
        with _as_sqlite3():
            sql = prepare(native, sql, bindings).sql if ";" in sql or "\0" in sql else sql
            cursor = native.execute(sql, bindings)
            try:
                names = tuple([name for name, _ in cursor.get_description()])
                self._find_names = lambda: names
            except apsw.ExecutionCompleteError:  # It has no rows.
                self._find_names = partial(_names_of, native, sql, bindings)
            self._rows, self.rowcount = (
                (iter(list(cursor)), native.changes()) if counts_rows(sql) else (_one_ahead(cursor), -1)
            )
        self.lastrowid = native.last_insert_rowid()
        return self

    def executemany(self, sql: str, parameter_sets: Iterable[Bindings], /) -> Self:
        lastrowid, rowcount = self.lastrowid, sum(self.execute(sql, each).rowcount for each in parameter_sets)
        self.close()
        self.lastrowid, self.rowcount = lastrowid, rowcount if counts_rows(sql) else -1
        return self

    def executescript(self, script: str, /) -> Self:
        """Unlike that of `sqlite3`, it commits nothing."""
        for statement in _statements(script):
            deque(self.execute(statement), 0)
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            row = next(self._rows)
        except (apsw.Error, UnicodeDecodeError):
            with _as_sqlite3():
                raise
        if (decode := self.connection.text_factory) is not str:
            row = tuple([decode(value.encode()) if isinstance(value, str) else value for value in row])
        if self.row_factory is None:
            return row
        is_row = isinstance(self.row_factory, type) and issubclass(self.row_factory, sqlite3.Row)
        return self.row_factory(_described(self._find_names()) if is_row else self, row)

    def fetchone(self) -> Any:
        return next(self, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self, self.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self)

    def close(self) -> None:
        self._rows = iter(())


class Connection:
    def __init__(self, native: Callable[[], apsw.Connection]) -> None:
        """`native` is called for each use, so an element may keep this object from one event to the next."""
        self.native = native
        self.row_factory: Any = None
        self.text_factory: Callable[[bytes], Any] = str

    def check(self, sql: str) -> None:
        """May refuse the statement."""

    def __getattr__(self, name: str) -> Any:
        if name.endswith(("Error", "Warning")):
            return getattr(sqlite3, name)
        if name not in _SAME:
            raise AttributeError(f"the store has no {name}")
        return getattr(self.native(), name)

    def cursor(self) -> Cursor:
        return Cursor(self)

    def execute(self, sql: str, parameters: Bindings = (), /) -> Cursor:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameter_sets: Iterable[Bindings], /) -> Cursor:
        return self.cursor().executemany(sql, parameter_sets)

    def executescript(self, script: str, /) -> Cursor:
        return self.cursor().executescript(script)

    def commit(self) -> None:
        if self.native().in_transaction:
            self.execute("COMMIT")

    def rollback(self) -> None:
        rollback(self.native())

    def close(self) -> None:
        self.native().close(force=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """The node owns the transaction."""

    @property
    def total_changes(self) -> int:
        return self.native().total_changes()

    def create_function(self, name: str, narg: int, func: Any, *, deterministic: bool = False) -> None:
        self.native().create_scalar_function(name, func, narg, deterministic=deterministic)

    def create_aggregate(self, name: str, n_arg: int, aggregate_class: Any) -> None:
        def start() -> Any:
            return aggregate_class(), aggregate_class.step, aggregate_class.finalize

        self.native().create_aggregate_function(name, start, n_arg)

    def create_window_function(self, name: str, num_params: int, window_class: Any, /) -> None:
        def start() -> Any:
            return window_class(), window_class.step, window_class.finalize, window_class.value, window_class.inverse

        self.native().create_window_function(name, start, num_params)

    def set_progress_handler(self, progress_handler: Callable[[], Any] | None, n: int) -> None:
        self.native().set_progress_handler(progress_handler and (lambda: bool(progress_handler())), n, id=Connection)

    def set_trace_callback(self, callback: Callable[[str], Any] | None) -> None:
        def trace(event: dict[str, Any]) -> None:
            if callback:
                callback(event["sql"])

        self.native().trace_v2(apsw.SQLITE_TRACE_STMT, trace, id=Connection)

    def getlimit(self, category: int, /) -> int:
        return self.native().limit(category)

    def setlimit(self, category: int, limit: int, /) -> int:
        return self.native().limit(category, limit)

    def blobopen(self, table: str, column: str, row: int, /, *, readonly: bool = False, name: str = "main") -> Any:
        with _as_sqlite3():
            return self.native().blob_open(name, table, column, row, not readonly)

    def iterdump(self) -> Iterator[str]:
        lines: Iterator[str] = import_module("sqlite3.dump")._iterdump(Connection(self.native))
        return lines

    def serialize(self, *, name: str = "main") -> bytes:
        data = self.native().serialize(name) or b""
        return data and data[:18] + b"\1\1" + data[20:]  # In memory, it cannot be in write-ahead mode.

    def backup(self, target: sqlite3.Connection, *, name: str = "main", **options: Any) -> None:
        with closing(sqlite3.connect(":memory:")) as copy:
            copy.deserialize(self.serialize(name=name))
            copy.backup(target, **options)
