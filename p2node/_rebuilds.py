"""Django and Alembic alter a table by copying it. They know only SQLite, so the copy would lose what is ours."""

import re

from dbops.model.schema import LOCAL, quote
from dbops.syntax.statement import parse
from dbops.syntax.table_options import cut_placement
from p2node import Connection, NotSupportedError

_DEFAULT_OPTIONS = re.compile(r"WITH \(replicas = 3, fragments = \d+\)")


def placement_for_copy(db: Connection, table: str) -> str:
    """The end of the copy's CREATE TABLE. It leaves out the defaults, so that the copy can have another primary key."""
    ask = "SELECT name, placement, clause FROM p2_tables WHERE name = ? COLLATE NOCASE"
    if not (found := db.execute(ask, (table,)).fetchall()):
        return ""
    ((table, placement, clause),) = found
    if placement == LOCAL:
        raise NotSupportedError(f"a migration cannot rebuild the LOCAL table {table}: its rows would leave their nodes")
    if _has_companions(db, table):
        clause = f"{clause.removesuffix(')')}, colocate = {quote(table)})"
    key = db.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", (table,)).fetchall()
    clause = clause.removeprefix(f"PARTITION BY HASH ({', '.join(quote(name) for (name,) in key)})").strip()
    return "" if not clause or _DEFAULT_OPTIONS.fullmatch(clause) else f" {clause}"


def _has_companions(db: Connection, table: str) -> bool:
    """Whether others are colocated with it. Only their clauses say so."""
    texts = db.execute("SELECT 'CREATE TABLE t (c) ' || clause FROM p2_tables WHERE clause LIKE '%colocate%'")
    return any(cut_placement(sql, parse(sql).words)[1].options.get("colocate") == table for (sql,) in texts.fetchall())


def grants_for_copy(db: Connection, table: str, copy: str) -> tuple[str, ...]:
    """The statements to run once the copy is created."""
    ask = "SELECT privilege, client FROM p2_grants WHERE table_name = ? COLLATE NOCASE ORDER BY 1, 2"
    grants = db.execute(ask, (table,)).fetchall()
    return tuple([f"GRANT {privilege} ON {quote(copy)} TO {quote(client)}" for privilege, client in grants])
