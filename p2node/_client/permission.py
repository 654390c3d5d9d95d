"""Refusing a command at its start, in its own words. The node would refuse some later step, which says less."""

from p2node._client.connection import Connection
from p2node._errors import ProgrammingError


def restricted_name(db: Connection) -> str | None:
    """None for an admin. `dbops.model.clients` puts it into the address, but is too slow for a client to import."""
    return db.address.partition("/as/")[2] or None


def require_admin(db: Connection, action: str) -> None:
    if name := restricted_name(db):
        raise ProgrammingError(f"permission denied: {action} needs an admin key, and this is the key of {name}")
