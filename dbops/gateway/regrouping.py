"""Brings together the like statements of a script that inserts into several tables in turn.

An INSERT that lists one row, and sets nothing off, may pass one into another table. Only a foreign key can tell their
order, and only if one row may be the other's parent.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dbops.executor.write_plans import WritePlan
from dbops.model.keys import with_affinity
from dbops.model.schema import Schema, fold
from dbops.planner.analysis import Statement
from dbops.planner.phrases import Parentheses, clauses, listed, nested
from dbops.planner.plans import reads_counts
from dbops.syntax import rowids
from dbops.syntax.foreign_keys import KeyId, keys_from, keys_to
from dbops.syntax.words import Word

_MAX_WRITES = 16  # Of one window, which is never broken off.
_ANY = object()


class Series(NamedTuple):
    """Statements that differ only in their literals."""

    sql: str
    parameter_sets: Sequence[Sequence[Any]]


class Window(NamedTuple):
    """Neighbours in a script, and fewer writes that come to the same if all succeed."""

    written: Sequence[Series]
    regrouped: Sequence[Series]


class _End(NamedTuple):
    """A table's end of a foreign key."""

    key: KeyId
    numbers: Sequence[int | None]  # For each column, which parameter gives it, if any.
    may_be_null: bool  # A NULL is no request for a generated key.

    def mark(self, values: Sequence[Any]) -> Any:
        """A parent and its child have the same, unless one has _ANY. None if it has no partner."""
        if self.may_be_null and any(at is not None and values[at] is None for at in self.numbers):
            return None
        marks = [_ANY if at is None else _blurred(values[at]) for at in self.numbers]
        return _ANY if _ANY in marks else tuple(marks)


class Insert(NamedTuple):
    table_id: int
    ends: Sequence[_End]


def _blurred(value: Any) -> Any:
    """The same for values that are equal under any affinity and collation."""
    value = with_affinity(value, "NUMERIC")
    if isinstance(value, str):
        return value.lower().rstrip(" ") if value.isascii() else value.encode().lower().rstrip(b" ")
    return value if isinstance(value, bytes) or (isinstance(value, int) and abs(value) < 10**15) else _ANY


def as_insert(schema: Schema, statement: Statement, *, enforces_keys: bool) -> Insert | None:
    """If it may pass others."""
    table, plan = statement.target, statement.derived(WritePlan)
    if not (table and plan.lists_rows and rowids.rowid_names(table)) or plan.resolves or plan.names_rowid:
        return None
    if not schema.table(table.name) or table.triggers or statement.derived(reads_counts):
        return None
    (_, head), *tails = clauses(nested(statement.parsed.words), "values")
    if len(tails) != 1 or len(tails[0][1]) != 1 or not isinstance(row := tails[0][1][0], Parentheses):
        return None
    names = [fold(column.name) for column in table.columns if not column.generated]
    if isinstance(head[-1], Parentheses):
        names = [fold(word.name) for word in head[-1].inner[::2] if isinstance(word, Word)]
    given = {
        name: statement.parameters.places[item.start][1] - 1
        for name, (item, *rest) in zip(names, listed(row.inner), strict=True)
        if isinstance(item, Word) and item.kind == "parameter" and not rest and names.count(name) == 1
    }
    ends = [(key, key.places) for key in keys_from(schema, table)]
    ends += [(key, key.parent_places) for key in keys_to(schema, table)]
    counted = set(table.key if table.has_integer_key else ())
    return Insert(
        table.id,
        [
            _End(key.id, [given.get(fold(table.columns[at].name)) for at in places], counted.isdisjoint(places))
            for key, places in ends
            if enforces_keys and not key.is_to_itself
        ],
    )


class _Write:
    def __init__(self, sql: str, table_id: int) -> None:
        self.sql, self.table_id = sql, table_id
        self.parameter_sets: list[Sequence[Any]] = []
        self.marks: dict[KeyId, set[Any]] = {}

    def holds_back(self, table_id: int, marks: Sequence[tuple[KeyId, Any]]) -> bool:
        return table_id == self.table_id or any(
            mark is _ANY or not self.marks[key].isdisjoint((mark, _ANY)) for key, mark in marks if key in self.marks
        )


def windows(script: Sequence[Series], inserts: Mapping[str, Insert]) -> Iterator[Window]:
    """`inserts` has, by their texts, those that may move."""
    written, writes = list[Series](), list[_Write]()
    for series in script:
        if written and (series.sql not in inserts or len(writes) == _MAX_WRITES):
            yield _window(written, writes)
            written, writes = [], []
        if series.sql in inserts:
            written.append(series)
            _place(series, inserts[series.sql], writes)
        else:
            yield Window([series], [series])
    if written:
        yield _window(written, writes)


def _place(series: Series, insert: Insert, writes: list[_Write]) -> None:
    marks = [(end.key, end.mark(values)) for values in series.parameter_sets for end in insert.ends]
    marks = [each for each in marks if each[1] is not None]
    write = next((each for each in reversed(writes) if each.holds_back(insert.table_id, marks)), None)
    if not write or write.sql != series.sql:
        writes.append(write := _Write(series.sql, insert.table_id))
    write.parameter_sets += series.parameter_sets
    for key, mark in marks:
        write.marks.setdefault(key, set()).add(mark)


def _window(written: list[Series], writes: list[_Write]) -> Window:
    """The last statement stays last, since it sets last_insert_rowid()."""
    last = written[-1]
    own = next(each for each in reversed(writes) if each.sql == last.sql)
    if own is not writes[-1]:
        writes.append(_Write(own.sql, own.table_id))
        writes[-1].parameter_sets.append(own.parameter_sets.pop())
    return Window(written, [Series(each.sql, each.parameter_sets) for each in writes])
