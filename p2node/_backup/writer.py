"""Writes a backup into an empty file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import apsw

from dbops.model.schema import Column, quote
from dbops.syntax import mirrors
from dbops.syntax.definitions import describe
from dbops.syntax.rowids import rowid_column
from dbops.syntax.statement import parse
from p2node._backup import rules
from p2node._backup.contents import (
    ABOUT,
    CLASHES,
    FORMAT_VERSION,
    GRANTS,
    HEADER_PRAGMAS,
    INSTALLED,
    REVOKED,
    SCHEMA,
    Access,
    Declaration,
    Header,
    timeless,
)

Row = Sequence[Any]


class Writer:
    """All of it is one transaction, so a file that is cut short has no header and passes for no database."""

    def __init__(self, path: Path, declarations: Sequence[Declaration]) -> None:
        self.tables = [each for each in declarations if each.type == "table"]
        self.counts: Counter[str] = Counter()
        self.clashes: Counter[str] = Counter()
        self.gaps: list[str] = []
        self.notes: list[str] = []
        self._declarations = declarations = list(timeless(declarations, self.notes))
        self._columns: dict[str, list[Column]] = {}
        self._inserts: dict[str, str] = {}
        self._later: list[str] = []  # An index is built faster once the rows are there, and no trigger may fire.
        self._file = apsw.Connection(str(path))
        self._file.pragma("journal_mode", "OFF")
        self._file.execute("PRAGMA synchronous = OFF; PRAGMA ignore_check_constraints = ON; BEGIN")
        local = {table.name for table in self.tables if table.is_local}
        for each in declarations:
            if each.type == "table":
                self._create(each)
            elif each.table not in local and each.sql.startswith("CREATE UNIQUE "):
                self._file.execute(each.sql)
            else:
                self._later.append(re.sub("^CREATE UNIQUE ", "CREATE ", each.sql))

    def _create(self, table: Declaration) -> None:
        described = describe(0, table.name, table.sql)
        columns = described.columns
        if table.is_local:
            self._columns[table.name] = [*columns, Column(-1, mirrors.NODE, "TEXT")]
            self._file.execute(mirrors.create_loose(table.name, self._columns[table.name]))
        else:
            self._columns[table.name] = [column for column in columns if not column.generated]
            self._file.execute(table.sql)
        self._inserts[table.name] = strict_insert(table.name, self.columns(table.name))
        if not (table.is_local or described.key):
            self._columns[table.name].append(Column(-1, rowid_column(described), "INTEGER"))
            self._inserts[table.name] = _insert_with_rowid(table.name, self.columns(table.name))

    def columns(self, table: str) -> list[str]:
        """Those that a row must be given. The last is its rowid if that is a hidden key."""
        return [column.name for column in self._columns[table]]

    def clear(self, table: str) -> None:
        self._file.execute(f"DELETE FROM {quote(table)}")
        self.counts[table] = 0

    def add(self, table: str, rows: Sequence[Row]) -> None:
        self._file.executemany(self._inserts[table], rows)
        self.counts[table] += len(rows)

    def add_or_set_aside(self, table: str, rows: Sequence[Row]) -> None:
        """For rows that are not of one instant, and so may clash."""
        for row in rows:
            try:
                self._file.execute(self._inserts[table], row)
                self.counts[table] += 1
            except (apsw.ConstraintError, apsw.MismatchError):
                if not self.clashes[table]:
                    self._file.execute(mirrors.create_loose(CLASHES + table, self._columns[table]))
                self._file.execute(strict_insert(CLASHES + table, self.columns(table)), row)
                self.clashes[table] += 1

    def finish(self, access: Access, installed: Mapping[str, bytes], header: Header) -> None:
        for sql in sorted(self._later, key=lambda sql: parse(sql).creates == "trigger"):
            self._file.execute(sql)
        for pragma in HEADER_PRAGMAS:
            self._file.pragma(pragma, getattr(header, pragma))
        for name in [each.name for each in self.tables if each.name in header.sequences and not each.is_local]:
            stored = self._file.execute("DELETE FROM sqlite_sequence WHERE name = ? RETURNING seq", (name,)).get
            last = max(stored or 0, header.sequences[name])
            self._file.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (name, last))
        files = {name: rules.as_row(name, packed) for name, packed in installed.items()}
        self.gaps += [f"the installed rules {name} are left out: they are no text" for name in files if not files[name]]
        if rows := [row for row in files.values() if row]:
            self._keep(INSTALLED, "name, file, text, includes, defines", rows)
        about = [("format", FORMAT_VERSION), ("taken", f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}")]
        self._keep(ABOUT, "name, value", [*about, *(("gap", gap) for gap in self.gaps)])
        self._keep(SCHEMA, "type, name, tbl_name, sql, clause", self._declarations)
        self._keep(GRANTS, "table_name, client, privilege", access.grants)
        self._keep(REVOKED, "name", [(name,) for name in access.revoked])
        self._file.execute("COMMIT")

    def _keep(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        self._file.execute(f"CREATE TABLE {table} ({columns})")
        self._file.executemany(strict_insert(table, columns.split(", ")), rows)

    def close(self) -> None:
        self._file.close()


def strict_insert(table: str, columns: Sequence[str]) -> str:
    """It overrules a table's ON CONFLICT clauses, which would drop rows in silence."""
    return mirrors.insert_into(table, columns).replace("INSERT", "INSERT OR ABORT", 1)


def _insert_with_rowid(table: str, columns: Sequence[str]) -> str:
    """A rowid that is taken gives way to a new one. Format 1 kept them apart only within a fragment."""
    last = f"?{len(columns)}"
    free = f"(SELECT {last} WHERE NOT EXISTS (SELECT 1 FROM {quote(table)} WHERE {columns[-1]} = {last}))"
    return f"{strict_insert(table, columns).removesuffix('?)')}{free})"
