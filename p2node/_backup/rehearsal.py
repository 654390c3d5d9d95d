"""A restore tried out locally, schema and rows, so that whatever would fail is known before anything is changed."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import apsw

from dbops.ddl import changes as ddl
from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.packing import pack
from dbops.model.schema import LOCAL, Schema, Table, View, fold, quote
from dbops.planner.analysis import Analyst
from dbops.storage.changes import Change, pack_changes
from dbops.storage.layout import layout_of
from dbops.syntax.mirrors import NODE
from dbops.syntax.rowids import rowid_column
from dbops.syntax.statement import parse
from dbops.syntax.text import check_text
from dbops.syntax.words import split_words
from elements.state.sqlite import error_class, is_disk_fault, temporary
from p2node._backup.batches import Batch
from p2node._backup.contents import BackupError, Declaration, timeless
from p2node._backup.source import Source, is_virtual
from p2node._backup.writer import strict_insert
from p2node._terminal import counted

_ORDER = ("table", "index", "view", "trigger")
_SHADOWS = ("config", "content", "data", "docsize", "idx", "node", "parent", "rowid", "segdir", "segments", "stat")


@dataclass
class Load:
    """The rows of one table that go through one node."""

    table: Table
    node: str | None = None  # For a LOCAL table: where they go,
    origins: Sequence[str] = ()  # and where they were.
    refused: "array[int]" = field(default_factory=lambda: array("q"))  # Their numbers in the source's order.

    @property
    def columns(self) -> list[str]:
        """With a hidden key, if it places the row. Otherwise each batch would be compared with the whole table."""
        table = self.table
        keeps_rowid = not (table.key or table.partition or table.placement == LOCAL)
        given = [column.name for column in table.columns if not column.generated]
        return [*given, rowid_column(table)] if keeps_rowid else given

    def batches(self, source: Source) -> Iterator[Batch]:
        return source.batches(self.table.name, self.columns, self.origins, self.refused)


class Rehearsal:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.schema = Schema()
        self.declarations: list[Declaration] = []  # Those that can be made, in the order to make them.
        self.loads: list[Load] = []
        self.obstacles: list[str] = []
        self.notes: list[str] = []
        virtual = [each.name for each in source.declarations if is_virtual(each)]
        shadows = {f"{name}_{suffix}": name for name in virtual for suffix in _SHADOWS}
        declarations = timeless(source.declarations, self.notes, source.is_broken)
        for each in sorted(declarations, key=lambda each: (*_ORDER, each.type).index(each.type)):
            if each.table in shadows:
                self.obstacles.append(f"{each}: it is part of the virtual table {shadows[each.table]}")
            else:
                self._declare(each)
        if not source.is_backup:  # A cluster may have a view that cannot be read, and gets it back.
            self._try_views()

    def _declare(self, declaration: Declaration) -> None:
        sql, before = statement_of(declaration), _names(self.schema)
        try:
            check_text(sql)
            if declaration.type == "index" and not self.schema.table(declaration.table):
                raise SqlError("its table cannot be imported")
            if parse(sql).verb != "CREATE" or parse(sql).table_copy:
                raise SqlError("its text does not declare it")
            schema = ddl.rehearsed(self.schema, sql)
            if _names(schema) - before != {(declaration.type, declaration.name)}:
                raise SqlError("its text does not declare it")
            if declaration.type == "table":
                self._check_columns(schema.declared[-1])
        except SqlError as error:
            self.obstacles.append(f"{declaration}: {error}")
        else:
            self.schema = schema
            self.declarations.append(declaration)

    def _check_columns(self, table: Table) -> None:
        declared = [column.name for column in table.columns] + [NODE] * (table.placement == LOCAL)
        if self._source.columns(table.name) != declared:
            raise SqlError("its columns were changed after the backup was made")

    def _try_views(self) -> None:
        analyst = Analyst()
        for view in [each for each in self.declarations if each.type == "view"]:
            try:
                analyst.analyse(self.schema, f"SELECT * FROM {quote(view.name)}")
            except SqlError as error:
                self.obstacles.append(f"{view}: {error}")
                self.declarations = [each for each in self.declarations if fold(each.table) != fold(view.name)]

    def origins(self) -> dict[str, list[str]]:
        """For each node that had rows of LOCAL tables, those tables."""
        found: dict[str, list[str]] = {}
        for table in self.schema.declared:
            for node in self._source.nodes(table.name) if table.placement == LOCAL else ():
                found.setdefault(node, []).append(table.name)
        return found

    def try_rows(self, homes: Mapping[str, str], progress: Callable[[str, int], None]) -> None:
        """`homes` says where each node's LOCAL rows go. Those of any other node are left out."""
        for table in self.schema.declared:
            loads = [Load(table)]
            if table.placement == LOCAL:
                origins = [node for node in self._source.nodes(table.name) if node in homes]
                targets = dict.fromkeys(homes[node] for node in origins)
                loads = [Load(table, home, [node for node in origins if homes[node] == home]) for home in targets]
            for load in loads:
                where = f"{table.name} on {load.node}" if load.node else table.name
                try:
                    faults = self._try_load(load, progress)
                except apsw.Error as error:
                    advice = "it needs room for a temporary copy, in SQLITE_TMPDIR if that is set"
                    raise BackupError(f"cannot check {table.name}: {error}; {advice}") from None
                self.obstacles += [f"{counted(count, 'row')} of {where}: {fault}" for fault, count in faults.items()]
            self.loads += loads

    def _try_load(self, load: Load, progress: Callable[[str, int], None]) -> Counter[str]:
        table, faults, count = load.table, Counter[str](), 0
        insert = strict_insert(table.name, load.columns)
        key = [load.columns.index(table.columns[position].name) for position in table.key]
        room_bytes = MAX_ROW_BYTES - len(pack_changes([Change(layout_of(table), (), ())]))
        with closing(temporary()) as scratch:
            for sql in table.sql, *(sql for _, sql in table.indexes):
                scratch.execute(sql)
            for batch in self._source.batches(table.name, load.columns, load.origins):
                progress(f"checking {table.name}", count)
                sound = _insert_sound(scratch, insert, key, room_bytes, batch)
                for number, row in enumerate(batch.rows[sound:], count + sound):
                    if fault := _fault(scratch, insert, key, room_bytes, row):
                        faults[fault] += 1
                        load.refused.append(number)
                count += len(batch.rows)
        return faults

    def is_made_last(self, each: Declaration) -> bool:
        """After the rows. With an index that only the whole table can check, each batch would read it all."""
        if each.type != "index":
            return each.type != "table"
        table = self.schema.table(each.table)
        return table is not None and any(index.is_opaque and index.name == each.name for index in table.lookups)

    def renamed(self, declaration: Declaration, name: str) -> str:
        """The statement that makes this table under another name."""
        alone = ddl.rehearsed(Schema(), statement_of(declaration))
        table = ddl.rehearsed(alone, f"ALTER TABLE {quote(declaration.name)} RENAME TO {quote(name)}").tables[0]
        return statement_of(declaration._replace(sql=table.sql))


def _insert_sound(scratch: apsw.Connection, insert: str, key: Sequence[int], room_bytes: int, batch: Batch) -> int:
    """Returns how many of its first rows went in. One of the others has a fault."""
    rows, before = batch.rows, scratch.total_changes()
    if None in rows or len(batch.packed) > room_bytes or any(None in map(itemgetter(at), rows) for at in key):
        return 0
    try:
        scratch.executemany(insert, rows)
    except apsw.Error as error:
        if is_disk_fault(error):
            raise
    return scratch.total_changes() - before


def _fault(
    scratch: apsw.Connection, insert: str, key: Sequence[int], room_bytes: int, row: Sequence[Any] | None
) -> str | None:
    if row is None:
        return "text that is not valid UTF-8"
    if any(row[position] is None for position in key):
        return "NULL in the primary key"
    try:
        if len(pack(row)) > room_bytes:
            return f"over the limit of {MAX_ROW_BYTES >> 20} MiB"
        scratch.execute(insert, row)
    except apsw.Error as error:
        if is_disk_fault(error):
            raise
        return str(error) if error_class(error) == "IntegrityError" else "an expression of the table fails on them"
    return None


def statement_of(declaration: Declaration) -> str:
    return f"{declaration.sql[: split_words(declaration.sql)[-1].end]} {declaration.clause}"


def _names(schema: Schema) -> set[tuple[str, str]]:
    tables = {("table", table.name) for table in schema.declared}
    indexes = {("index", name) for table in schema.declared for name, _ in table.indexes}
    owners: list[Table | View] = [*schema.declared, *schema.views]
    triggers = {("trigger", name) for each in owners for name, _ in each.triggers}
    return tables | indexes | triggers | {("view", view.name) for view in schema.views}
