"""Keeps 'now' out of CHECK constraints, generated columns and indexes, which must give the same each time.

SQLite refuses it as it evaluates them. Here the date functions are `Ambient`'s, which cannot tell who calls them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import apsw

from dbops.model.errors import SqlError
from dbops.model.schema import Table, fold
from dbops.syntax import mirrors
from dbops.syntax.ambient import DATE_FUNCTIONS, SUBSECOND, places_of_time
from dbops.syntax.words import Word, split_words
from elements.state.sqlite import temporary

_CHECK, _GENERATED, _INDEX = "a CHECK constraint", "a generated column", "an index"
_CLOCK_WORDS = "now", *SUBSECOND
_ZONE_WORDS = "localtime", "utc"
_SUSPECT = re.compile("|".join(_CLOCK_WORDS + _ZONE_WORDS), re.IGNORECASE)


class _Call(NamedTuple):
    """Of a date function, in a clause that the statement's words from `first` to `last` make up."""

    function: str
    is_impure: bool
    clause: str
    first: int
    last: int


def _closing(words: Sequence[Word], opening: int) -> int:
    later = range(opening + 1, len(words))
    return next((at for at in later if words[at].depth <= words[opening].depth), len(words) - 1)


def _clauses(words: Sequence[Word]) -> Iterator[tuple[str, int, int]]:
    start = [word.key for word in words[:3]]
    if start[:1] == ["create"] and "index" in start[1 : 2 + (start[1:2] == ["unique"])]:
        yield _INDEX, 0, len(words) - 1
    elif start[:2] == ["create", "table"] and not any(word.key == "as" and not word.depth for word in words):
        for at, word in enumerate(words[:-1]):
            if word.key in ("check", "as") and word.depth == 1 and words[at + 1].key == "(":
                yield _CHECK if word.key == "check" else _GENERATED, at, _closing(words, at + 1)


def _date_calls(words: Sequence[Word]) -> Iterator[_Call]:
    for clause, first, last in _clauses(words):
        for at in range(first + 1, last):
            name = fold(words[at].name)
            if name in DATE_FUNCTIONS and words[at].depth + (words[at - 1].key != "on") and words[at + 1].key == "(":
                yield _Call(name, _is_impure(name, words[at + 2 : _closing(words, at + 1)]), clause, first, last)


def _is_impure(function: str, arguments: Sequence[Word]) -> bool:
    place = 0
    for word in arguments:
        place += word.key == "," and word.depth == arguments[0].depth
        impure = _CLOCK_WORDS if place in places_of_time(function) else _ZONE_WORDS
        if word.key[0] == "'" and word.key[1:-1] in impure:
            return True
    return place + bool(arguments) <= places_of_time(function)[0]


def refuse_clock(words: Sequence[Word]) -> None:
    """For the statement that declares a table or an index."""
    for call in _date_calls(words):
        if call.is_impure:
            raise SqlError(f"non-deterministic use of {call.function}() in {call.clause}", "OperationalError")


def without_clock(sql: str, is_broken: Callable[[str], bool] = lambda _: False) -> tuple[str, list[str]]:
    """A stored declaration as it can be made again, and the clauses that had to go. Of an index, nothing is left.

    Any other CHECK goes only if its condition `is_broken` by stored rows, as one with CURRENT_TIMESTAMP may be.
    """
    words, dropped = split_words(sql), []
    doomed = {call[3:] for call in _date_calls(words) if call.is_impure}
    for clause, first, last in _clauses(words):
        if (
            clause == _CHECK
            and (first, last) not in doomed
            and is_broken(sql[words[first + 1].start : words[last].end])
        ):
            doomed.add((first, last))
    for first, last in sorted(doomed, reverse=True):
        keys = [word.key for word in words[max(first - 2, 0) : first]]
        first -= 2 * (keys == ["generated", "always"] or (keys[:1] == ["constraint"] and words[first].key == "check"))
        last += [word.key for word in words[last + 1 : last + 2]] in (["stored"], ["virtual"])
        dropped.append(sql[words[first].start : words[last].end])
        first -= first and words[first - 1].key == ","
        sql = sql[: words[first].start] + sql[words[last].end :]
    return sql.strip(), dropped[::-1]


@lru_cache(maxsize=256)
def _computes_dates(*declarations: str) -> bool:
    """False for a stored table that reads the clock by design."""
    calls = [call for sql in declarations for call in _date_calls(split_words(sql))]
    return bool(calls) and not any(call.is_impure for call in calls)


def computes_dates(table: Table) -> bool:
    """If not, `refuse_now` passes any row."""
    return _computes_dates(*mirrors.exact(table, names_node=False))


def refuse_now(table: Table, rows: Sequence[Sequence[Any]]) -> None:
    """A row can bring 'now' to a date function too. SQLite's own functions find that out."""
    if not _computes_dates(*(declarations := mirrors.exact(table, names_node=False))):
        return
    given = [at for at, column in enumerate(table.columns) if not column.generated]
    insert = mirrors.insert_into(table.name, [table.columns[at].name for at in given])
    if suspects := [row for row in rows if any(isinstance(value, str) and _SUSPECT.search(value) for value in row)]:
        with closing(temporary()) as connection:
            for sql in declarations:
                connection.execute(sql)
            for row in suspects:
                with suppress(apsw.ConstraintError):
                    connection.execute(insert, [row[at] for at in given])
