"""Why a statement failed."""

import sqlite3
from contextlib import closing

from elements.errors import Error
from elements.state.store import is_fatal

MAX_ROW_BYTES = 24 * 2**20  # And of anything else that must travel in one frame.

# SQLite's words for its limits, and what they leave out.
_LIMITS = {
    "string or blob too big": f"a value or a row is over the limit of {MAX_ROW_BYTES >> 20} MiB",
    "parser stack overflow": "the statement is nested beyond the limit of about 100 levels",
    "Recursion limit": "the statement is nested beyond the limit of about 1,000 levels",
    "Expression tree is too large": "that is the limit on nesting",
    "too many terms in compound SELECT": "the limit is 500",
    "too many columns": "the limit is 2,000",
    "at most 64 tables in a join": "that is the limit",
}


class SqlError(Error):
    """The statement is at fault, and nothing changed.

    `kind` is the name of the PEP 249 class that a client raises: ProgrammingError, IntegrityError, DataError,
    NotSupportedError or OperationalError.
    """

    def __init__(self, message: str, kind: str = "ProgrammingError") -> None:
        super().__init__(message)
        self.kind = kind


def as_sql_error(error: sqlite3.Error | sqlite3.Warning | OverflowError) -> SqlError:
    """SQLite's own words, under the class that PEP 249 gives to that kind of fault."""
    if isinstance(error, sqlite3.IntegrityError):
        return SqlError(str(error), "IntegrityError")
    if isinstance(error, sqlite3.DataError | OverflowError):
        return SqlError(_in_words(error), "DataError")
    return SqlError(
        _in_words(error), "OperationalError" if isinstance(error, sqlite3.OperationalError) else "ProgrammingError"
    )


def _in_words(error: Exception) -> str:
    message = str(error)
    limits = [limit for words, limit in _LIMITS.items() if message.startswith(words) and limit not in message]
    return ": ".join([message, *limits])


def described(error: Exception) -> tuple[str, str]:
    """Its kind and its message, to send back. Only a fault of the store itself is the node's, and is raised."""
    if is_fatal(error):
        raise error
    if isinstance(error, MemoryError):
        return "OperationalError", out_of_memory()
    return error.kind if isinstance(error, SqlError) else "OperationalError", _in_words(error)


def out_of_memory() -> str:
    with closing(sqlite3.connect(":memory:")) as connection:
        ((heap_bytes,),) = connection.execute("PRAGMA hard_heap_limit")
    limit = f"the limit of {heap_bytes >> 20:,} MiB for SQL, half of --memory-limit" if heap_bytes else "there is"
    return f"the statement needs more memory than {limit}"
