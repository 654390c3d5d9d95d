"""What a statement reads and writes, as SQLite finds by preparing it against empty copies of its tables."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar
from weakref import ReferenceType, ref

import apsw

from dbops.model.caches import MAX_CACHED, MAX_CACHED_CHARACTERS
from dbops.model.errors import SqlError, as_sql_error
from dbops.model.schema import NEVER, Schema, Table, fold
from dbops.planner.guard import SCHEMA_TABLE, Guard
from dbops.syntax import listing, mirrors, pragma_functions, pragmas
from dbops.syntax.parts import involved
from dbops.syntax.statement import Parsed, parse
from dbops.syntax.text import Bindings, Parameters, check_text, numbered, read, with_views
from elements.state.sqlite import HEAP, readable_rows

_Derived = TypeVar("_Derived")

_EXPANSION_BYTES, _BYTES_PER_CHARACTER = 16 * 2**20, 500
_MAX_COPIES = 32


@dataclass(eq=False)
class Statement:
    schema: Schema  # Only the part that it involves.
    parsed: Parsed
    sql: str  # Without what follows its semicolon.
    kind: str  # SELECT, PRAGMA, INSERT, UPDATE or DELETE
    parameters: Parameters
    target: Table | None  # The table that it writes.
    assigned: frozenset[str]  # The target's columns that an UPDATE or an upsert sets, folded.
    reads: dict[str, frozenset[int]]  # By table name, positions among its visible columns. With any UPDATE or DELETE
    # target; with an INSERT's only if the statement selects from it.
    system_tables: tuple[str, ...]
    reads_schema: bool  # It reads sqlite_master.
    reads_pragma: bool  # It is a PRAGMA, or names the function of one.
    mentions: Counter[str]  # How often each name occurs, in the text and in the views that it may use.
    texts: tuple[str, ...]  # Its own, and those of the views and the target that it uses.
    names_node: bool
    reads_clock: bool
    result_names: list[str]
    result_types: list[str | None]  # As they were declared.
    views: tuple[str, ...] = ()  # The names of those that it reads.
    _derived: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def tables(self) -> list[Table]:
        """Those in `reads`."""
        return [table for table in self.schema.declared if table.name in self.reads]

    @cached_property
    def mentioned(self) -> list[Table]:
        """All that it could read."""
        return [table for table in self.schema.declared if fold(table.name) in self.mentions]

    @cached_property
    def _private_tables(self) -> list[Table]:
        return [table for table in [*self.tables, self.target] if table and table.lapses_at == NEVER]

    def refuse_private_tables(self) -> None:
        if self._private_tables:
            raise SqlError(f"the table {self._private_tables[0].name} is private", "NotSupportedError")

    def derived(self, make: Callable[["Statement"], _Derived]) -> _Derived:
        """make(self), kept for as long as the statement is: a place for plans."""
        if make not in self._derived:
            self._derived[make] = make(self)
        result: _Derived = self._derived[make]
        return result


class _Copy:
    """An empty database that statements are prepared against."""

    def __init__(self, statements: list[str]) -> None:
        self.connection = apsw.Connection(":memory:", statementcachesize=0)
        for statement in statements:
            listing.declare(self.connection, statement)
        self.roots = dict(self.connection.execute("SELECT rootpage, tbl_name FROM sqlite_master"))

    def columns_read(self, sql: str, bindings: Bindings) -> dict[str, set[int]]:
        """An authorizer would miss those of USING and NATURAL, and tables that are copied whole."""
        cursors: dict[int, set[int]] = {}
        found: dict[str, set[int]] = {}
        # EXPLAIN shows a blob as text, in an instruction that does not matter here.
        program = [row for row in readable_rows(self.connection.execute("EXPLAIN " + sql, bindings)) if row]
        for _, opcode, cursor, root, database, *_ in program:
            if opcode in ("OpenRead", "ReopenIdx") and database == 0:
                cursors[cursor] = found.setdefault(self.roots.get(root, SCHEMA_TABLE), set())
        for _, opcode, cursor, column, *_ in program:
            if opcode == "Column" and cursor in cursors:
                cursors[cursor].add(column)
            elif opcode == "RowData" and cursor in cursors:
                cursors[cursor].add(-1)
        return found


class _Copies:
    def __init__(self, schema: Schema, names_node: bool, system_tables: tuple[str, ...]) -> None:
        self.schema, self.names_node, self._system_tables = schema, names_node, system_tables
        self.exact = self._copy(mirrors.exact)
        self.guard = Guard(schema, self.exact.connection)

    @cached_property
    def bare(self) -> _Copy:
        """Without keys or indexes, a program reads every column that it needs from the table, by position."""
        return self._copy(mirrors.loose)

    def _copy(self, create: Callable[[Table, bool], list[str]]) -> _Copy:
        tables = [sql for table in self.schema.declared for sql in create(table, self.names_node)]
        return _Copy([*tables, *mirrors.views_and_system_tables(self.schema, self._system_tables)])

    def reads(self, sql: str, bindings: Bindings) -> dict[str, set[int]]:
        """Column -1 stands for all."""
        try:
            return self.bare.columns_read(sql, bindings)
        except apsw.Error:  # It names a key or an index.
            return {name: {-1} for name in self.exact.columns_read(sql, bindings)}


@contextmanager
def _within_limit(texts: list[str]) -> Iterator[None]:
    """SQLite copies a subquery to each place that uses it, so a short text can double in size at each level."""
    try:
        with HEAP.allowing(_EXPANSION_BYTES + _BYTES_PER_CHARACTER * sum(map(len, texts))):
            yield
    except (apsw.NoMemError, MemoryError):
        limit = f"the limit of {_EXPANSION_BYTES >> 20} MiB, or the node is out of memory"
        raise SqlError(f"the statement's subqueries and views expand beyond {limit}", "OperationalError") from None


def _pragma(schema: Schema, parsed: Parsed) -> Statement:
    pragmas.checked(parsed)
    return Statement(
        *(schema, parsed, parsed.sql, "PRAGMA", Parameters((), {}), None, frozenset(), {}, ()),
        reads_schema=False,
        reads_pragma=True,
        mentions=Counter(),
        texts=(parsed.sql,),
        names_node=False,
        reads_clock=False,
        result_names=[],
        result_types=[],
    )


class Analyst:
    """A node's statements. Each stays for as long as the part of the schema that it involves stays the same."""

    def __init__(self, *, is_in_step: bool = True) -> None:
        self._is_in_step = is_in_step
        self._copies: OrderedDict[tuple[Any, ...], _Copies] = OrderedDict()
        # Each is with the last schema that it was found to fit.
        self._statements: OrderedDict[str, tuple[Statement, ReferenceType[Schema]]] = OrderedDict()
        self._long = ""  # The last of those that are too long to keep many of.

    def analyse(self, schema: Schema, text: Parsed | str) -> Statement:
        sql = (parse(text) if isinstance(text, str) else text).sql
        if known := self._statements.get(sql):
            self._statements.move_to_end(sql)
            if known[1]() is schema:
                return known[0]
        check_text(sql)
        parsed = known[0].parsed if known else read(text)
        part = involved(schema, () if parsed.verb == "PRAGMA" else parsed.mentions)
        statement = known[0] if known and known[0].schema is part else self._prepare(part, parsed)
        if len(sql) > MAX_CACHED_CHARACTERS:
            self._statements.pop(self._long, None)
            self._long = sql
        self._statements[sql] = statement, ref(schema)
        if len(self._statements) > MAX_CACHED:
            self._statements.popitem(last=False)
        return statement

    def _copies_of(self, schema: Schema, mentions: Counter[str]) -> _Copies:
        key = schema, mirrors.NODE in mentions, tuple([name for name in mirrors.SYSTEM_NAMES if name in mentions])
        if key not in self._copies:
            self._copies[key] = _Copies(*key)
        self._copies.move_to_end(key)
        if len(self._copies) > _MAX_COPIES:
            self._copies.popitem(last=False)
        return self._copies[key]

    def _prepare(self, schema: Schema, parsed: Parsed) -> Statement:
        if parsed.verb == "PRAGMA":
            return _pragma(schema, parsed)
        texts, mentions = with_views(schema, parsed)
        names_node = mirrors.NODE in mentions
        copies = self._copies_of(schema, mentions)
        parameters = numbered(parsed.markers, copies.exact.connection.limit(apsw.SQLITE_LIMIT_VARIABLE_NUMBER))
        parameters.refuse_slow_lookups()
        nulls = parameters.nulls()
        with _within_limit(texts) if self._is_in_step else nullcontext():
            (sql, result_names, result_types), kind, target, assigned = copies.guard.check(parsed, nulls, mentions)
        only_writes = kind == "INSERT" and "from" not in mentions and "in" not in mentions
        try:
            found = {} if only_writes else copies.reads(sql, nulls)
        except apsw.Error as error:
            raise as_sql_error(error) from None
        if parsed.sets_sequence:
            found[mirrors.SEQUENCES] = {-1}
        if target and kind != "INSERT":
            found[target.name] = {-1}
        reads = {
            name: frozenset(range(len(mirrors.visible_columns(table, names_node))) if -1 in columns else columns)
            for name, columns in found.items()
            if (table := schema.table(name))
        }
        if target:
            texts += [target.sql, *(sql for _, sql in target.indexes)]
        return Statement(
            *(schema, parsed, sql, kind, parameters, target, assigned, reads),
            system_tables=tuple([name for name in mirrors.SYSTEM_NAMES if name in found]),
            reads_schema=SCHEMA_TABLE in found,
            reads_pragma=bool(pragma_functions.among(mentions)),
            mentions=mentions,
            texts=tuple(texts),
            names_node=names_node,
            reads_clock=parsed.reads_clock or any(parse(text).reads_clock for text in texts[1:]),
            result_names=result_names,
            result_types=result_types,
            views=tuple(copies.guard.views),
        )
