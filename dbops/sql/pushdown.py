"""Which rows and columns of each table a statement needs, as queries that run at the data."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from dbops.sql import mirrors
from dbops.sql.ambient import DATE_FUNCTIONS
from dbops.sql.analysis import Statement
from dbops.sql.outline import (
    Source,
    Span,
    calls,
    conjuncts,
    has_subquery,
    is_enclosed,
    outline,
    sources,
    split,
    text_of,
)
from dbops.sql.schema import HIDDEN_KEY, Column, Table, fold, quote
from dbops.sql.text import parameters_in
from dbops.storage.layout import Shape, shape_of
from dbops.storage.scans import ADDRESS, ROWS

_MAX_PLANNED_CHARACTERS = 100_000  # Beyond that, sqlglot would hold up the node for longer than a plan could save.
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_CURRENT = ("CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP")


class Query(NamedTuple):
    """Text made of slices of a statement, with its parameters numbered afresh."""

    sql: str
    numbers: tuple[int, ...] = ()  # The number in the statement of each of its parameters.

    @classmethod
    def of(cls, sql: str) -> "Query":
        pieces, numbers, done = [], dict[int, int](), 0
        for start, (end, number) in parameters_in(sql, 2**31).places.items():
            pieces += [sql[done:start], f"?{numbers.setdefault(number, len(numbers) + 1)}"]
            done = end
        return cls("".join([*pieces, sql[done:]]), tuple(numbers))

    def values(self, values: Sequence[Any]) -> list[Any]:
        """Its own, out of the statement's."""
        return [values[number - 1] for number in self.numbers]


class Constant(NamedTuple):
    number: int  # Of a parameter, or 0.
    literal: Any = None

    def value(self, values: Sequence[Any]) -> Any:
        return values[self.number - 1] if self.number else self.literal


class Bound(NamedTuple):
    """The column at `position` is related by the operator, one of < <= > >=, to the constant."""

    position: int
    operator: str
    constant: Constant


@dataclass(eq=False)
class Access:
    """One table's part in a statement. It may fetch more rows than the statement needs, but never fewer."""

    table: Table
    visible: tuple[Column, ...]
    names: list[str]  # The columns to fetch.
    alias: str = ""
    conditions: Sequence[str] = ()
    is_exact: bool = False  # The table is the only source, and `conditions` are all of WHERE.
    pinned: tuple[tuple[int, tuple[Constant, ...]], ...] = ()  # Positions of columns that equal one of these.
    bounds: tuple[Bound, ...] = ()

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.table)

    @cached_property
    def insert(self) -> str:
        return mirrors.insert_into(self.table.name, self.names)

    @cached_property
    def rows(self) -> str:
        """For FROM: the table as the statement sees it."""
        names = [quote(column.name) for column in self.table.columns]
        names += [f"{ADDRESS} AS {mirrors.NODE}"] if len(self.visible) > len(names) else []
        names += [HIDDEN_KEY] if HIDDEN_KEY in self.names else []
        return f"(SELECT {', '.join(names)} FROM {ROWS}) AS {quote(self.alias or self.table.name)}"

    @cached_property
    def where(self) -> str:
        return " WHERE " + " AND ".join(f"({text})" for text in self.conditions) if self.conditions else ""

    @cached_property
    def unfiltered(self) -> Query:
        return Query(f"SELECT {', '.join(map(quote, self.names))} FROM {self.rows}")

    @cached_property
    def filtered(self) -> Query:
        return Query.of(self.unfiltered.sql + self.where)

    @cached_property
    def key_condition(self) -> str:
        names = [self.table.columns[position].name for position in self.table.key] or [HIDDEN_KEY]
        return " AND ".join(f"{quote(name)} = ?" for name in names)

    @cached_property
    def by_key(self) -> str:
        return f"{self.unfiltered.sql} WHERE {self.key_condition}"

    @cached_property
    def key_choices(self) -> list[tuple[Constant, ...]] | None:
        return self._all_choices(self.table.key)

    @cached_property
    def partition_choices(self) -> list[tuple[Constant, ...]] | None:
        return self._all_choices(self.table.partition)

    @cached_property
    def prefix_choices(self) -> list[tuple[Constant, ...]]:
        """For as many of the first partition columns as are pinned."""
        return self._choices(self.table.partition)

    def _all_choices(self, positions: tuple[int, ...]) -> list[tuple[Constant, ...]] | None:
        choices = self._choices(positions)
        return choices if positions and len(choices) == len(positions) else None

    def _choices(self, positions: tuple[int, ...]) -> list[tuple[Constant, ...]]:
        pinned = dict(sorted(self.pinned, key=lambda pin: -len(pin[1])))
        return [pinned[at] for at in takewhile(pinned.__contains__, positions)]

    def accepts(self, query: Query) -> bool:
        """Whether SQLite can run this over ROWS and nothing else."""
        columns = [*self.table.columns, Column(0, ADDRESS, "TEXT"), Column(0, HIDDEN_KEY, "INTEGER")]
        return prepares([mirrors.create_loose(ROWS, columns)], query)


def whole_rows(table: Table) -> Access:
    """Rows as they are stored."""
    names = [column.name for column in table.columns]
    return Access(table, table.columns, names if table.key else [*names, HIDDEN_KEY])


def prepares(setup: Sequence[str], *queries: Query) -> bool:
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            for statement in setup:
                connection.execute(statement)
            for query in queries:
                connection.execute(f"EXPLAIN SELECT * FROM ({query.sql})", [None] * len(query.numbers))
        except sqlite3.Error:
            return False
    return True


def is_outlined(statement: Statement) -> bool:
    """Whether planning it takes sqlglot."""
    return bool(statement.reads) and statement.kind != "INSERT" and len(statement.sql) <= _MAX_PLANNED_CHARACTERS


def clauses_of(statement: Statement) -> dict[str, Span]:
    return outline(statement) if is_outlined(statement) else {}


def accesses(statement: Statement) -> list[Access]:
    """One for each table that the statement reads."""
    clauses = statement.derived(clauses_of)
    named = sources(clauses)
    found = []
    for table in statement.tables:
        visible = mirrors.visible_columns(table, statement.names_node)
        if table is statement.target:
            access = whole_rows(table)
        else:
            positions = sorted(statement.reads[table.name]) or [table.key[0] if table.key else 0]
            access = Access(table, visible, [visible[position].name for position in positions])
        access.visible = visible
        for source in named:
            if source.name == fold(table.name) and not source.is_optional and _is_only_use(statement, source):
                _narrow(statement, access, source, clauses.get("WHERE", ()))
        found.append(access)
    return found


def _is_only_use(statement: Statement, source: Source) -> bool:
    """Every other mention of the name must qualify a column, or be a column's name at the outermost level."""
    harmless = 0
    for keyword, span in statement.derived(clauses_of).items():
        for at, token in enumerate(span):
            if token.name == source.name:
                qualifies = at + 1 < len(span) and span[at + 1].word == "."
                harmless += qualifies or (keyword not in ("FROM", "UPDATE") and not has_subquery(span))
    return statement.mentions[source.name] - harmless == 1


def can_travel(statement: Statement, span: Span) -> bool:
    """Whether it gives the same on any node, and each time."""
    unstable = {"random", "randomblob", *(DATE_FUNCTIONS if statement.reads_clock else ())}
    if has_subquery(span) or any(token.word in _CURRENT or token.word == "OVER" for token in span):
        return False
    return not any(name in unstable or name.startswith("sqlite_") for _, name in calls(span))


def _narrow(statement: Statement, access: Access, source: Source, where: Span) -> None:
    access.alias = source.alias
    every = conjuncts(where) if where else []
    kept = [span for span in every if can_travel(statement, span)]

    def accepts(spans: list[Span]) -> bool:
        condition = " AND ".join(f"({text_of(span)})" for span in spans)
        return access.accepts(Query.of(f"SELECT 1 FROM {access.rows} WHERE {condition}"))

    pins = [_pin(access, span) for span in kept]
    if not all(pins) and not accepts(kept):
        kept = [span for span in kept if accepts([span])]
    access.conditions = [text_of(span) for span in kept]
    access.is_exact = source.is_alone and len(kept) == len(every)
    access.pinned = tuple(filter(None, pins))
    access.bounds = tuple([bound for span in kept for bound in _bounds(access, span)])


def _bounds(access: Access, condition: Span) -> list[Bound]:
    """For a comparison of a column with a constant, or of rows that start so, and for BETWEEN."""
    tests: list[tuple[Span, str, Span]] = []
    if len(sides := split(condition, "BETWEEN")) == 2 and len(ends := split(sides[1], "AND")) == 2:
        tests += [(sides[0], ">=", ends[0]), (sides[0], "<=", ends[1])] if all(map(_is_constant, ends)) else []
    for operator, mirrored in _MIRRORED.items():
        if len(sides := split(condition, operator)) == 2:
            if all(map(is_enclosed, sides)):  # Of a row, the first values may be equal.
                sides, operator, mirrored = (
                    [split(side[1:-1], ",")[0] for side in sides],
                    operator[0] + "=",
                    mirrored[0] + "=",
                )
            tests += [(sides[0], operator, sides[1]), (sides[1], mirrored, sides[0])]
    found = [(column_at(access, column), operator, value) for column, operator, value in tests if _is_constant(value)]
    return [Bound(position, operator, _constant(value)) for position, operator, value in found if position is not None]


def _pin(access: Access, condition: Span) -> tuple[int, tuple[Constant, ...]] | None:
    """For `column = constant` and `column IN (constants)`, in which the column's affinity and collation decide."""
    sides = split(condition, "=", "==")
    choices = [(sides[0], [sides[1]]), (sides[1], [sides[0]])] if len(sides) == 2 else []
    if len(sides := split(condition, "IN")) == 2 and is_enclosed(sides[1]):
        choices.append((sides[0], split(sides[1][1:-1], ",")))
    for column, spans in choices:
        position = column_at(access, column)
        if position is not None and all(map(_is_constant, spans)):
            return position, tuple(map(_constant, spans))
    return None


def column_at(access: Access, span: Span) -> int | None:
    """The position of the column that this names, and nothing more."""
    if len(span) == 3 and span[0].name == access.alias and span[1].word == ".":
        span = span[2:]
    if len(span) != 1 or span[0].is_constant or span[0].word in _CURRENT:
        return None
    return next((at for at, column in enumerate(access.visible) if fold(column.name) == span[0].name), None)


def _is_constant(span: Span) -> bool:
    is_signed = len(span) == 2 and span[0].word == "-" and span[1].text[0].isdigit()
    return (len(span) == 1 or is_signed) and span[-1].is_constant


def _constant(span: Span) -> Constant:
    text = text_of(span)
    if text[0] == "?":
        return Constant(int(text[1:]))
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return Constant(0, int(text))
    return Constant(0, calculator().execute(f"SELECT {text}").fetchone()[0])


@cache
def calculator() -> sqlite3.Connection:
    """For questions that involve no table."""
    return sqlite3.connect(":memory:", cached_statements=0, check_same_thread=False)
