"""Why a statement failed."""

from collections.abc import Iterator
from contextlib import contextmanager

import apsw

from elements.errors import Error
from elements.state.sqlite import ERRORS, HEAP, error_class, is_damage, is_disk_fault

MAX_ROW_BYTES = 24 * 2**20  # And of anything else that must travel in one frame.
_INVALID_TEXT = "text is not valid Unicode"
NOT_DML = "executemany() can only execute DML statements."

_NO_TEMPORARY_FILE = (
    "a node cannot write the statement's temporary files; "
    "its temporary folder (SQLITE_TMPDIR, or else TMPDIR) may be full, or it may be out of file descriptors"
)
# SQLite's words for its limits, and what they leave out.
_LIMITS = {
    "string or blob too big": f"a value or a row is over the limit of {MAX_ROW_BYTES >> 20} MiB",
    "Recursion limit": "the statement is nested beyond the limit of about 1,000 levels",
    "Expression tree is too large": "that is the limit on nesting",
    "too many terms in compound SELECT": "the limit is 500",
    "too many SQL variables": "the limit is 32,766",
    "too many columns": "the limit is 2,000",
    "at most 64 tables in a join": "that is the limit",
}


class SqlError(Error):
    """The statement is at fault, and nothing changed.

    `kind` is the name of the PEP 249 class that a client raises: ProgrammingError, IntegrityError, DataError,
    NotSupportedError or OperationalError.
    """

    ends_transaction = False  # As RAISE(ROLLBACK) does.
    keeps_changes = False  # The one exception: after RAISE(FAIL), what the statement did before it stays.

    def __init__(self, message: str, kind: str = "ProgrammingError") -> None:
        super().__init__(message)
        self.kind = kind

    @property
    def is_denial(self) -> bool:
        return self.kind == "ProgrammingError" and str(self).startswith("permission denied")

    @property
    def is_of_invalid_text(self) -> bool:
        """Such text can be computed within SQLite, but can neither enter nor leave it."""
        return self.kind == "DataError" and str(self).startswith(_INVALID_TEXT)


def as_sql_error(error: Exception) -> SqlError:
    """SQLite's own words for one of its ERRORS, under the class that PEP 249 gives to that kind of fault."""
    if isinstance(error, apsw.NoMemError | MemoryError):
        return SqlError(_out_of_memory(), "OperationalError")
    if isinstance(error, UnicodeError):
        return SqlError(f"{_INVALID_TEXT}: {getattr(error, 'reason', error)}", "DataError")
    if is_disk_fault(error):  # A statement writes only to temporary files.
        return SqlError(f"{error}: {_NO_TEMPORARY_FILE}", "OperationalError")
    return SqlError(_in_words(error), error_class(error).replace("DatabaseError", "ProgrammingError"))


@contextmanager
def as_sql_errors() -> Iterator[None]:
    try:
        yield
    except ERRORS as error:
        raise as_sql_error(error) from None


def _in_words(error: Exception) -> str:
    message = str(error)
    limits = [limit for words, limit in _LIMITS.items() if message.startswith(words) and limit not in message]
    return ": ".join([message, *limits])


def described(error: Exception) -> tuple[str, str]:
    """Its kind and its message, to send back. Only damage to the store is the node's fault, and is raised."""
    if is_damage(error):
        raise error
    if isinstance(error, (*ERRORS, MemoryError)):
        error = as_sql_error(error)
    if isinstance(error, SqlError):
        return error.kind, str(error)
    return "InternalError", f"{type(error).__name__}: {error}"


def _out_of_memory() -> str:
    heap_bytes = HEAP.limit_bytes
    limit = f"the limit of {heap_bytes >> 20:,} MiB for SQL, half of --memory-limit" if heap_bytes else "there is"
    return f"the statement needs more memory than {limit}"
