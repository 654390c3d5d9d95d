"""The errors that clients see. They follow PEP 249."""

import builtins

from elements.errors import Error


class Warning(builtins.Warning):
    """Something to know about a statement that succeeded. Cursors list these in `messages`.

    One for a partial result is also raised through `warnings`.
    """


class InterfaceError(Error):
    """The connection was misused, or the node's answer made no sense."""


class DatabaseError(Error):
    """A node could not do what was asked."""


class DataError(DatabaseError):
    """A value or a request is too large, or cannot be stored."""


class IntegrityError(DatabaseError):
    """A constraint failed, and nothing changed."""


class InternalError(DatabaseError):
    """A fault in p2node itself."""


class NotSupportedError(DatabaseError):
    """SQLite could do it, but p2node cannot."""


class ProgrammingError(DatabaseError):
    """The request itself is wrong."""


class OperationalError(DatabaseError):
    """The request could not be carried out."""


class Conflict(OperationalError):
    """Other transactions were in the way. It was rolled back: try again."""


class Unavailable(OperationalError):
    """Nothing changed."""


class NotAdmitted(Unavailable):
    """The node answered, but the two ends' keys or versions do not fit. Waiting will not help."""


class OutcomeUnknown(OperationalError):
    """It may have committed."""


class Closed(InterfaceError, ProgrammingError):
    """Use after close. sqlite3 calls that a ProgrammingError, and most other drivers an InterfaceError."""


class IntegerOverflow(DataError, OverflowError):
    """sqlite3 raises OverflowError, where PEP 249 asks for a DataError."""


_KINDS = {
    kind.__name__: kind
    for kind in (
        *(DataError, IntegrityError, InternalError, NotSupportedError, ProgrammingError),
        *(OperationalError, Conflict, Unavailable, OutcomeUnknown),
    )
}


def error_named(kind: str, message: str) -> DatabaseError:
    """The error that a node reports by the name of its class."""
    return _KINDS.get(kind, DatabaseError)(message)
