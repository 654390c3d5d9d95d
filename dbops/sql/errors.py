"""Why a statement failed."""

import sqlite3
from contextlib import closing

from elements.errors import Error
from elements.state.store import is_fatal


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
        return SqlError(str(error), "DataError")
    return SqlError(
        str(error), "OperationalError" if isinstance(error, sqlite3.OperationalError) else "ProgrammingError"
    )


def described(error: Exception) -> tuple[str, str]:
    """Its kind and its message, to send back. Only a fault of the store itself is the node's, and is raised."""
    if is_fatal(error):
        raise error
    if isinstance(error, MemoryError):
        return "OperationalError", out_of_memory()
    return error.kind if isinstance(error, SqlError) else "OperationalError", str(error)


def out_of_memory() -> str:
    with closing(sqlite3.connect(":memory:")) as connection:
        ((heap_bytes,),) = connection.execute("PRAGMA hard_heap_limit")
    limit = f"the limit of {heap_bytes >> 20:,} MiB for SQL, half of --memory-limit" if heap_bytes else "there is"
    return f"the statement needs more memory than {limit}"
