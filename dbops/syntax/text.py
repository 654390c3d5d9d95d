"""A statement at the node: the limits on its text, its parameters' values, and the views that it brings in."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dbops.model.errors import SqlError
from dbops.model.schema import Schema
from dbops.syntax.parts import involved
from dbops.syntax.pragmas import is_setting
from dbops.syntax.statement import Kind, Parsed, parse
from dbops.syntax.words import markers_in
from elements.state import sqlite

Bindings: TypeAlias = sqlite.Bindings

MAX_STATEMENT_CHARACTERS = 4 * 2**20
_MAX_NAME_COMPARISONS = 100_000_000

_PLAIN = frozenset([type(None), int, float, str, bytes])


class Parameters(NamedTuple):
    names: tuple[str | None, ...]  # By number, from 1, as written. A bare ? has none.
    places: dict[int, tuple[int, int]]  # From where each one starts in the text to where it ends and its number.

    def values(self, bindings: Bindings, adapt: Callable[[Any], Any] | None = None) -> Sequence[Any]:
        """By number, with sqlite3's errors."""
        if isinstance(bindings, Mapping):
            bindings = [_named(bindings, number, name) for number, name in enumerate(self.names, 1)]
        elif len(bindings) != len(self.names):
            raise SqlError(
                "Incorrect number of bindings supplied. "
                f"The current statement uses {len(self.names)}, and there are {len(bindings)} supplied."
            )
        if adapt and not _PLAIN.issuperset(map(type, bindings)):
            bindings = list(map(adapt, bindings))
        for number, value in enumerate(bindings, 1):
            if isinstance(value, int):
                if not -(2**63) <= value < 2**63:
                    raise SqlError("Python int too large to convert to SQLite INTEGER", "DataError")
            elif isinstance(value, str):
                if not value.isascii():
                    check_text(value)
            elif value is not None and not isinstance(value, float | bytes | bytearray | memoryview):
                raise SqlError(f"Error binding parameter {number}: type '{type(value).__name__}' is not supported")
        return bindings

    def refuse_slow_lookups(self) -> None:
        """SQLite searches all the names for each `:name` and each repeated `?7`, and cannot be interrupted there."""
        names = [name for name in self.names if name]
        uses = sum(self.names[number - 1] is not None for _, number in self.places.values())
        searches = uses - sum(name[0] == "?" for name in names)
        if searches * len(names) > _MAX_NAME_COMPARISONS:
            raise SqlError(
                f"the statement uses {len(names):,} named parameters {uses:,} times, and the product is over the "
                f"limit of {_MAX_NAME_COMPARISONS:,}; write ? for each, or pass rows with executemany",
                "DataError",
            )

    def nulls(self) -> Bindings:
        """Bindings with which the text can be prepared."""
        return [None] * len(self.names)


def _named(bindings: Mapping[str, Any], number: int, name: str | None) -> Any:
    if name is None:
        raise SqlError(f"Binding {number} has no name, but you supplied a dictionary (which has only names).")
    if name[1:] not in bindings:
        raise SqlError(f"You did not supply a value for binding parameter :{name[1:]}.")
    return bindings[name[1:]]


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SqlError(f"text is not valid Unicode: {error.reason}", "DataError") from None


def read(sql: Parsed | str) -> Parsed:
    """Cutting a statement into words holds up the node, while a long string is one word."""
    if isinstance(sql, Parsed):
        return sql
    if len(sql) > MAX_STATEMENT_CHARACTERS and len(re.sub("'[^']+'", "''", sql)) > MAX_STATEMENT_CHARACTERS:
        limit = f"the limit of {MAX_STATEMENT_CHARACTERS >> 20} MiB outside its strings"
        raise SqlError(f"the statement is over {limit}; pass rows as parameters, with executemany", "DataError")
    return parse(sql)


def refuse_unless_rows(sql: Parsed | str, place: str) -> None:
    if (parsed := read(sql)).pragma and is_setting(parsed.pragma):
        raise SqlError(f"setting PRAGMA {parsed.pragma.name} is not supported in {place}", "NotSupportedError")
    if parsed.kind not in (Kind.QUERY, Kind.WRITE, Kind.PRAGMA, Kind.UNKNOWN):
        raise SqlError(f"{parsed.verb or 'an empty statement'} is not supported in {place}", "NotSupportedError")


def numbered(markers: Sequence[tuple[int, str]], limit: int) -> Parameters:
    """As SQLite numbers them."""
    names: list[str | None] = []
    numbers: dict[str, int] = {}
    places = {}
    for start, name in markers:
        if name == "?":
            number = len(names) + 1
        elif name[0] == "?":
            if not 1 <= (number := int(name[1:].lstrip("0")[:12] or 0)) <= limit:
                raise SqlError(f"variable number must be between ?1 and ?{limit}", "OperationalError")
        else:
            number = numbers.setdefault(name, len(names) + 1)
        names += [None] * (number - len(names))
        if name != "?" and names[number - 1] is None:
            names[number - 1] = name
        places[start] = start + len(name), number
    return Parameters(tuple(names), places)


class Query(NamedTuple):
    """Text made of parts of a statement, with its parameters numbered afresh."""

    sql: str
    numbers: tuple[int, ...] = ()  # The number in the statement of each of its parameters.

    @classmethod
    def of(cls, sql: str) -> "Query":
        pieces, numbers, done = [], dict[int, int](), 0
        for start, (end, number) in numbered(markers_in(sql), 2**31).places.items():
            pieces += [sql[done:start], f"?{numbers.setdefault(number, len(numbers) + 1)}"]
            done = end
        return cls("".join([*pieces, sql[done:]]), tuple(numbers))

    def values(self, values: Sequence[Any]) -> list[Any]:
        """Its own, out of the statement's."""
        return [values[number - 1] for number in self.numbers]


def with_views(schema: Schema, sql: Parsed | str) -> tuple[list[str], Counter[str]]:
    """The text and those of the views that it may use, and how often each name occurs in them."""
    parsed = read(sql)
    views = [view.sql for view in involved(schema, parsed.mentions).views]
    return [parsed.sql, *views], sum([parse(sql).mentions for sql in views], parsed.mentions)
