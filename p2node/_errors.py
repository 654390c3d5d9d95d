"""The errors that clients see. They follow PEP 249."""

from elements.errors import Error


class InterfaceError(Error):
    """The connection was misused, for example after it was closed."""


class DatabaseError(Error):
    """A node could not do what was asked."""


class ProgrammingError(DatabaseError):
    """The request itself is wrong."""


class OperationalError(DatabaseError):
    """The request is fine, but could not be carried out."""


class Unavailable(OperationalError):
    """Nothing changed."""
