"""The nodes' SQLite. It comes with APSW, so that every node has the same one, whatever its Python has.

Unlike `sqlite3`, APSW begins no transaction by itself, and runs every statement of a text that has several.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

import apsw

from elements.state.soundex import soundex

Bindings: TypeAlias = Sequence[Any] | Mapping[str, Any]

SERIES = apsw.sqlite_lib_version().rpartition(".")[0]  # The releases of one series differ only by fixes.
ERRORS = apsw.Error, OverflowError, UnicodeError  # The last two come from binding a value, or reading one.

_BLANK = re.compile(r"(?:[\s;]|--[^\n]*|/\*.*?(?:\*/|\Z))*+", re.DOTALL)
_DISK_FAULTS = apsw.FullError, apsw.IOError, apsw.CantOpenError, apsw.ReadOnlyError
_ERROR_CLASSES: dict[str, tuple[type[BaseException], ...]] = {
    "IntegrityError": (apsw.ConstraintError, apsw.MismatchError),
    "DataError": (apsw.TooBigError, OverflowError, UnicodeError),
    "ProgrammingError": (apsw.BindingsError, apsw.MisuseError, apsw.RangeError, apsw.CursorClosedError),
    "DatabaseError": (apsw.AuthError, apsw.CorruptError, apsw.NotADBError),
}


class Prepared(NamedTuple):
    sql: str  # Without what follows its semicolon, which APSW would take for work that is left to do.
    names: list[str]  # Of its result's columns.
    types: list[str | None]  # As they were declared.


class _Heap:
    """SQLite has one limit on memory for the whole process. It is meant for statements, so the store is exempt."""

    limit_bytes = 0

    def enforce(self) -> None:
        if self.limit_bytes:
            apsw.hard_heap_limit(self.limit_bytes)

    def lift(self) -> None:
        if self.limit_bytes:
            apsw.hard_heap_limit(0)

    @contextmanager
    def allowing(self, room_bytes: int) -> Iterator[None]:
        """Only so much more than is in use. For a step's own thread, since another could starve the store."""
        wanted = apsw.memory_used() + room_bytes
        usual = apsw.hard_heap_limit(min(wanted, self.limit_bytes or wanted))
        try:
            yield
        finally:
            apsw.hard_heap_limit(0)  # Or the soft limit would stay as low.
            apsw.hard_heap_limit(usual)


HEAP = _Heap()
apsw.connection_hooks.append(
    lambda each: each.create_scalar_function("soundex", soundex, 1, deterministic=True, flags=apsw.SQLITE_INNOCUOUS)
)


def temporary() -> apsw.Connection:
    """A private database that spills to a temporary file. It never commits, which would only cost time."""
    connection = apsw.Connection("")
    connection.execute("BEGIN")
    return connection


def rollback(connection: apsw.Connection) -> None:
    """Some errors have ended the transaction already."""
    if connection.in_transaction:
        connection.execute("ROLLBACK")


def prepare(connection: apsw.Connection, sql: str, bindings: Bindings = ()) -> Prepared:
    """Compile one statement without running it. Refuses a text in which another follows."""
    if "\0" in sql:
        raise apsw.MisuseError("the query contains a null character")
    found: list[Prepared] = []

    def note(cursor: apsw.Cursor, text: str, _: object) -> bool:
        columns = cursor.get_description()
        found.append(Prepared(text, [name for name, _ in columns], [kind for _, kind in columns]))
        return False

    cursor = connection.cursor()
    cursor.exec_trace = note
    with suppress(apsw.ExecTraceAbort):
        cursor.execute(sql, bindings, can_cache=False)  # One from the cache may know an older schema.
    if not _BLANK.fullmatch(sql, len(found[0].sql)):
        raise apsw.MisuseError("You can only execute one statement at a time.")
    return found[0]


def readable_rows(cursor: apsw.Cursor) -> Iterator[Any]:
    """With None in place of a row whose text is not valid UTF-8."""
    while True:
        try:
            yield from cursor
        except UnicodeDecodeError:
            yield None
        else:
            return


def error_class(error: BaseException) -> str:
    """The name of the class that PEP 249 gives to one of ERRORS."""
    return next((name for name, kinds in _ERROR_CLASSES.items() if isinstance(error, kinds)), "OperationalError")


def _origin(error: BaseException) -> BaseException:
    return error if isinstance(error, apsw.Error) or error.__cause__ is None else _origin(error.__cause__)


def is_damage(error: BaseException) -> bool:
    """Whether a page fails its checksum, or makes no sense."""
    error = _origin(error)
    is_mismatch = getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_DATA
    return is_mismatch or isinstance(error, apsw.CorruptError | apsw.NotADBError)


def is_disk_fault(error: BaseException) -> bool:
    """Whether a file could not be opened, read or written. It may be a temporary one."""
    return isinstance(_origin(error), _DISK_FAULTS) or is_damage(error)
