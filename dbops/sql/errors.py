"""Why a statement failed."""

import sqlite3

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
    return error.kind if isinstance(error, SqlError) else "OperationalError", str(error)
