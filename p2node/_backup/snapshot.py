"""A backup of a running cluster: one read-only transaction on an ordinary connection."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from dbops.sql.schema import quote
from p2node._backup.contents import Access, BackupError, Declaration
from p2node._backup.writer import Row, Writer
from p2node._client.connection import Connection
from p2node._client.download import Download
from p2node._errors import Conflict

_TRIES = 3


def back_up(
    db: Connection, path: Path, allows_missing: bool, note: Callable[[str], None], progress: Callable[[str, int], None]
) -> Writer:
    """`path` is an empty file. Returns the writer, for its counts and gaps."""
    for left in reversed(range(_TRIES)):
        try:
            return _copy(db, path, allows_missing, progress)
        except Conflict:
            db.rollback()
            path.write_bytes(b"")
            if left:
                note("the snapshot was lost, as when a node goes away; starting again")
    raise BackupError(f"the snapshot was lost {_TRIES} times; try again once p2node status says settled")


def _copy(db: Connection, path: Path, allows_missing: bool, progress: Callable[[str, int], None]) -> Writer:
    db.execute("BEGIN READ ONLY")
    declarations = _declarations(db)
    with closing(Writer(path, declarations)) as writer:
        # LOCAL tables are no part of the snapshot, so they are read as close to its instant as can be.
        for table in sorted(writer.tables, key=lambda table: not table.is_local):
            for member in _download(db, table.name, writer, progress):
                gap = f"{table.name} lacks the rows of {member}, which did not answer"
                if not allows_missing:
                    raise BackupError(f"{gap}; bring that node back, forget it, or say --allow-missing")
                writer.gaps.append(gap)
        # A node that loses its snapshot takes another, and checks the rows that it has sent, but not the schema.
        access = Access.read(db.execute)
        if _declarations(db) != declarations:
            raise Conflict("the schema has changed")
        db.commit()
        writer.finish(access)
    return writer


def _declarations(db: Connection) -> list[Declaration]:
    objects = db.execute("SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql NOT NULL").fetchall()
    clauses: dict[str, str] = dict(db.execute("SELECT name, clause FROM p2_tables").fetchall())
    if clauses.keys() != {name for kind, name, _, _ in objects if kind == "table"}:
        raise Conflict("the schema has changed")
    return [Declaration(kind, name, table, sql, clauses.get(name, "")) for kind, name, table, sql in objects]


def _download(db: Connection, table: str, writer: Writer, progress: Callable[[str, int], None]) -> Sequence[str]:
    """Returns the members that did not answer."""

    def take(rows: Sequence[Row]) -> None:
        writer.add(table, rows)
        progress(table, writer.counts[table])

    query = f"SELECT {', '.join(map(quote, writer.columns(table)))} FROM {quote(table)}"
    download = Download(query, lambda: writer.clear(table), take)
    if error := db._execute(download).error:
        raise error
    return download.missed
