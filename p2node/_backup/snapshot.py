"""A backup of a running cluster: one read-only transaction on an ordinary connection."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from dbops.model.schema import quote
from p2node._backup.contents import DECLARED, Access, BackupError, Declaration, Header
from p2node._backup.rules import installed_on
from p2node._backup.writer import Row, Writer
from p2node._client.connection import Connection
from p2node._client.download import Download
from p2node._client.loop import finish
from p2node._client.transaction import ROLLED_BACK
from p2node._errors import Conflict

_TRIES = 3
_PAUSE_S = 1  # While a node empties its write-ahead log, every new snapshot is lost too.
_CHANGED = "the schema has changed"


def back_up(
    db: Connection, path: Path, allows_missing: bool, note: Callable[[str], None], progress: Callable[[str, int], None]
) -> Writer:
    """`path` is an empty file. Returns the writer, for its counts and gaps."""
    for left in reversed(range(_TRIES)):
        try:
            return _copy(db, path, allows_missing, progress)
        except Conflict as conflict:
            db.rollback()
            path.write_bytes(b"")
            cause = str(conflict).removesuffix(f"; {ROLLED_BACK}")
            if left:
                note(f"{cause}; starting again")
                time.sleep(_PAUSE_S)
    raise BackupError(f"{_TRIES} tries failed, the last because {cause}")


def _copy(db: Connection, path: Path, allows_missing: bool, progress: Callable[[str, int], None]) -> Writer:
    db.execute("BEGIN READ ONLY")
    schema = _schema(db)
    with closing(Writer(path, list(schema))) as writer:
        if local := [table for table in writer.tables if table.is_local]:
            for table in local:
                for member in _download(db, table.name, writer, progress):
                    gap = f"{table.name} lacks the rows of {member}, which did not answer"
                    if not allows_missing:
                        raise BackupError(f"{gap}; bring that node back, forget it, or say --allow-missing")
                    writer.gaps.append(gap)
            # These are no part of a snapshot, so one that was dropped reads as empty. A later snapshot would tell.
            db.commit()
            db.execute("BEGIN READ ONLY")
            _confirm(db, schema)
        installed = installed_on(db)  # The node has just renewed its catalog for the snapshot.
        for table in writer.tables:
            if not table.is_local:
                _download(db, table.name, writer, progress)
        access, header = Access.read(db.execute), Header.read(db.execute, schema)
        _confirm(db, schema)  # A node that loses its snapshot takes another, and checks the rows but not the schema.
        db.commit()
        writer.finish(access, installed, header)
    return writer


def _schema(db: Connection) -> dict[Declaration, int]:
    """With each table's id, which tells it from an earlier one of the same text."""
    objects = db.execute(DECLARED).fetchall()
    tables = {name: (clause, number) for name, clause, number in db.execute("SELECT name, clause, id FROM p2_tables")}
    if tables.keys() != {name for kind, name, _, _ in objects if kind == "table"}:
        raise Conflict(_CHANGED)
    schema = {}
    for kind, name, table, sql in objects:
        clause, number = tables[name] if kind == "table" else ("", 0)
        schema[Declaration(kind, name, table, sql, clause)] = number
    return schema


def _confirm(db: Connection, schema: dict[Declaration, int]) -> None:
    if _schema(db) != schema:
        raise Conflict(_CHANGED)


def _download(db: Connection, table: str, writer: Writer, progress: Callable[[str, int], None]) -> Sequence[str]:
    """Returns the members that did not answer."""

    def take(rows: Sequence[Row]) -> None:
        writer.add(table, rows)
        progress(table, writer.counts[table])

    query = f"SELECT {', '.join(map(quote, writer.columns(table)))} FROM {quote(table)}"
    download = Download(query, lambda: writer.clear(table), take)
    if error := finish(db._execute(download)).error:
        raise error
    return download.missed
