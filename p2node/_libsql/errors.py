"""Errors as Hrana has them: a message and a code."""

from typing import Any

from dbops.model.errors import SqlError
from elements.errors import Error

OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"  # None of SQLite's codes says that, and a client may try again after several.

_STATUSES = {"SQLITE_AUTH": 403, "UNAVAILABLE": 503, "SQLITE_BUSY": 503, "SQLITE_INTERNAL": 500}
# By kind and the start of the message. The first that fits applies, and SQLITE_ERROR if none does.
_CODES = (
    ("OutcomeUnknown", "", OUTCOME_UNKNOWN),
    ("Conflict", "", "SQLITE_BUSY"),
    ("Unavailable", "", "UNAVAILABLE"),
    ("ResponseTooLarge", "", "RESPONSE_TOO_LARGE"),
    ("IntegrityError", "datatype mismatch", "SQLITE_MISMATCH"),
    ("IntegrityError", "", "SQLITE_CONSTRAINT"),
    ("DataError", "text is not valid", "SQLITE_MISMATCH"),
    ("DataError", "", "SQLITE_TOOBIG"),
    ("InternalError", "", "SQLITE_INTERNAL"),
    ("ProgrammingError", "permission denied", "SQLITE_AUTH"),
    ("ProgrammingError", "Incorrect number of bindings", "ARGS_INVALID"),
    ("OperationalError", "the watch fell behind", "WATCH_TOO_SLOW"),
    ("OperationalError", "attempt to write", "SQLITE_READONLY"),
    ("OperationalError", "the statement needs more memory", "SQLITE_NOMEM"),
)


class HranaError(Error):
    """One of the protocol itself. `status` is for when it ends a whole HTTP request."""

    def __init__(self, message: str, code: str, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class ResponseTooLarge(Error):
    """It may end a transaction, whose errors are made of a message alone."""


def code_of(error: Error) -> str:
    if isinstance(error, HranaError):
        return error.code
    kind, message = error.kind if isinstance(error, SqlError) else type(error).__name__, str(error)
    return next((code for each, start, code in _CODES if each == kind and message.startswith(start)), "SQLITE_ERROR")


def status_of(error: Error) -> int:
    return error.status if isinstance(error, HranaError) else _STATUSES.get(code_of(error), 400)


def described(error: Error, most_characters: int | None = None) -> dict[str, Any]:
    return {"message": str(error)[:most_characters], "code": code_of(error)}
