"""Django and Alembic alter a table by copying it. They know only SQLite, so the copy would lose its placement."""

import re

from dbops.model.schema import LOCAL, quote
from p2node import Connection, NotSupportedError

_DEFAULT_OPTIONS = re.compile(r"WITH \(replicas = 3, fragments = \d+\)")


def placement_for_copy(db: Connection, table: str) -> str:
    """The end of the copy's CREATE TABLE. It leaves out the defaults, so that the copy can have another primary key."""
    found = db.execute("SELECT placement, clause FROM p2_tables WHERE name = ? COLLATE NOCASE", (table,)).fetchall()
    if not found:
        return ""
    ((placement, clause),) = found
    if placement == LOCAL:
        raise NotSupportedError(f"a migration cannot rebuild the LOCAL table {table}: its rows would leave their nodes")
    key = db.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", (table,)).fetchall()
    clause = clause.removeprefix(f"PARTITION BY HASH ({', '.join(quote(name) for (name,) in key)})").strip()
    return "" if not clause or _DEFAULT_OPTIONS.fullmatch(clause) else f" {clause}"
