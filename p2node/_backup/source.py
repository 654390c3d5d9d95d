"""The SQLite file that is to be restored. It is only read, at one instant, and nothing in it is trusted."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import apsw

from dbops.model.schema import PRIVILEGES, fold, quote
from dbops.syntax.mirrors import NODE
from dbops.syntax.statement import Kind, parse
from elements.state.sqlite import ERRORS, readable_rows
from p2node._backup import rules
from p2node._backup.batches import Batch, batches_of
from p2node._backup.contents import (
    ABOUT,
    CLASHES,
    FORMAT_VERSION,
    INSTALLED,
    OWN_TABLES,
    SCHEMA,
    Access,
    BackupError,
    Declaration,
    Header,
)
from p2node._disk import APPLICATION_ID

_HEADER = b"SQLite format 3\0"


class Source:
    def __init__(self, path: Path, file: apsw.Connection) -> None:
        self._path, self._file = path, file
        self._widths: dict[str, int] = {}
        self.gaps: list[str] = []
        self.access = Access()
        self.installed: dict[str, bytes] = {}
        file.execute("PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON; PRAGMA query_only = ON; BEGIN")
        listed = self._read("SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql != '' ORDER BY rowid")
        self.declarations = [each for each in map(self._declaration, listed) if fold(each.name)[:7] != "sqlite_"]
        tables = {each.name for each in self.declarations if each.type == "table" and not is_virtual(each)}
        self.is_backup = ABOUT in tables
        if not self.is_backup and self._read("PRAGMA application_id") == [(APPLICATION_ID,)]:
            raise BackupError(f"{path} is a node's own store; make a backup of it with p2node backup --from-data")
        self.header = Header.read(self._read, self.declarations)
        if self.is_backup:
            self._read_backup(is_whole=tables >= set(OWN_TABLES))
            if INSTALLED in tables:
                self._read_installed()

    def _declaration(self, row: Sequence[Any]) -> Declaration:
        if not all(isinstance(field, str) for field in row) or parse(row[3]).kind is Kind.EMPTY:
            raise BackupError(f"cannot read {self._path}: its schema is damaged")
        return Declaration(*row)

    def _read_backup(self, *, is_whole: bool) -> None:
        about = self._read(f"SELECT name, value FROM {ABOUT}")
        version = dict(about).get("format")
        if isinstance(version, int) and version > FORMAT_VERSION:
            limit = f"this p2node reads up to {FORMAT_VERSION}; upgrade it"
            raise BackupError(f"{self._path} is a backup of format version {version}, and {limit}")
        if version != FORMAT_VERSION or not is_whole:
            raise BackupError(f"{self._path} is a damaged backup: it lacks its version or one of its p2_ tables")
        grants, revoked = self.access = Access.read(self._read)
        names = [*revoked, *(name for grant in grants for name in grant)]
        if not all(name and isinstance(name, str) for name in names) or {each[2] for each in grants} - {*PRIVILEGES}:
            raise BackupError(f"{self._path} is a damaged backup: its grants or revoked keys make no sense")
        self.gaps = [str(value) for name, value in about if name == "gap"]
        listed = map(self._declaration, self._read(f"SELECT type, name, tbl_name, sql, clause FROM {SCHEMA}"))
        kept = {(each.type, each.name): each for each in listed}
        local = {each.name for each in kept.values() if each.is_local}
        # The file's own schema leads, so that what was dropped from it or added to it with SQLite counts.
        declarations = []
        for each in self.declarations:
            original = kept.get((each.type, each.name), each)
            if each.name not in (*OWN_TABLES, INSTALLED) and not each.name.startswith(CLASHES):
                declarations.append(original if each.table in local else each._replace(clause=original.clause))
        self.declarations = declarations

    def _read_installed(self) -> None:
        for row in self._read(f"SELECT name, file, text, includes, defines FROM {INSTALLED} ORDER BY rowid"):
            if not (file := rules.from_row(row)) or file[0] in self.installed:
                raise BackupError(f"{self._path} is a damaged backup: its installed rules make no sense")
            self.installed[file[0]] = file[1]

    def _read(self, query: str) -> list[Any]:
        if None in (rows := list(self._rows(query))):
            raise BackupError(f"cannot read {self._path}: its schema has text that is not valid UTF-8")
        return rows

    def _rows(self, query: str, parameters: Sequence[str] = ()) -> Iterator[Any]:
        with self._reading():
            yield from readable_rows(self._file.execute(query, parameters))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ERRORS as error:
            raise BackupError(f"cannot read {self._path}: {error}") from None

    def is_broken(self, table: str, condition: str) -> bool:
        """Whether rows that once passed it fail it now, with time or with a newer SQLite."""
        once_held = self.is_backup or "current_" in fold(condition)
        return once_held and bool(self._read(f"SELECT 1 FROM {quote(table)} WHERE NOT {condition} LIMIT 1"))

    def columns(self, table: str) -> list[str]:
        return [name for (name,) in self._rows("SELECT name FROM pragma_table_xinfo(?)", [table])]

    def nodes(self, table: str) -> list[str]:
        """Those that had rows of a LOCAL table."""
        return [node for (node,) in self._read(f"SELECT DISTINCT {_NODE_TEXT} FROM {quote(table)} ORDER BY 1")]

    def batches(
        self, table: str, columns: Sequence[str], nodes: Sequence[str] = (), skipped: Iterable[int] = ()
    ) -> Iterator[Batch]:
        """In the same order each time, with None for a row whose text is not valid UTF-8."""
        where = f" WHERE {_NODE_TEXT} IN ({', '.join('?' * len(nodes))})" if nodes else ""
        query = f"SELECT {', '.join(map(quote, columns))} FROM {quote(table)} NOT INDEXED{where}"
        with self._reading():
            rows = readable_rows(self._file.execute(query, nodes))
            yield from batches_of(chain.from_iterable(_around(rows, skipped)), self._widest_bytes(table, columns))

    def _widest_bytes(self, table: str, columns: Sequence[str]) -> int:
        """SQLite tells the size of a text or a blob without reading it."""
        if table not in self._widths:
            sizes = [
                f"max(CASE typeof({each}) WHEN 'real' THEN 0 WHEN 'integer' THEN 0 ELSE octet_length({each}) END)"
                for each in map(quote, columns)
            ]
            (longest,) = self._read(f"SELECT {', '.join(sizes)} FROM {quote(table)} NOT INDEXED")
            self._widths[table] = sum(filter(None, longest))
        return self._widths[table]


def _around(rows: Iterator[Any], skipped: Iterable[int]) -> Iterator[Iterator[Any]]:
    for before, place in pairwise(chain([-1], skipped)):
        yield islice(rows, place - before - 1)
        next(rows, None)
    yield rows


_NODE_TEXT = f"CAST(ifnull({NODE}, 'NULL') AS TEXT)"


def is_virtual(declaration: Declaration) -> bool:
    return parse(declaration.sql).creates == "virtual"


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    try:
        if path.exists() and not path.is_file():
            raise BackupError(f"{path} is not a plain file")
        with path.open("rb") as start:
            if start.read(len(_HEADER)) != _HEADER:
                raise BackupError(f"{path} is not a SQLite database; p2node load reads CSV, and p2node sql a dump")
        file = apsw.Connection(str(path.resolve()), apsw.SQLITE_OPEN_READONLY, vfs="unix")  # Without checksums.
    except (OSError, apsw.Error) as error:
        raise BackupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    with closing(file):
        try:
            source = Source(path, file)
        except ERRORS as error:
            raise BackupError(f"cannot read {path}: {error}") from None
        yield source
