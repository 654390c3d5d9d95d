"""Plans for a SELECT over one table that ship less than its matching rows.

Each applies only if the whole WHERE can run at the data, and only once SQLite has accepted all of its parts. A slice
that leaned on something that it has left behind, such as an alias, fails there, and the gather plan takes over.
"""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from dbops.sql import mirrors
from dbops.sql.analysis import Statement
from dbops.sql.outline import Span, calls, closing, is_enclosed, split, text_of
from dbops.sql.pushdown import Access, Query, accesses, calculator, can_travel, clauses_of, column_at, prepares
from dbops.sql.schema import RANGE, Column, fold, quote

_PARTIALS = "_p2_partials"
_SUMS = {"sum": "sum", "total": "total", "avg": "total"}


class Whole(NamedTuple):
    """Each group of rows gives its own part of the result."""

    access: Access
    query: Query
    names: Sequence[str]
    by_key: str | None  # For one key, if the statement does nothing but look keys up.


class First(NamedTuple):
    """Each group ships only the rows that could be within the LIMIT, and the statement runs on those."""

    access: Access
    query: Query
    size: Query  # How many rows that is, or -1 for all.
    direction: int | None  # 1 or -1 if the fragments, taken in that order, give the rows in the statement's.


class Partial(NamedTuple):
    """Each group ships a row for each of its own GROUP BY groups: partial aggregates, and the columns of one member.

    The member's columns give the same group again wherever partial results meet, and stand for all bare columns.
    """

    access: Access
    query: Query
    create: str  # A table for those rows.
    insert: str
    merge: Query  # From that table, fewer rows of the same kind.
    final: Query  # From that table, the result.
    names: Sequence[str]


def reduction(statement: Statement) -> Whole | First | Partial | None:
    clauses, planned = statement.derived(clauses_of), statement.derived(accesses)
    if len(planned) != 1 or not planned[0].is_exact or not all(can_travel(statement, s) for s in clauses.values()):
        return None
    access, results = planned[0], clauses["SELECT"]
    is_distinct = results[0].word == "DISTINCT"
    items = split(results[1:] if results[0].word in ("DISTINCT", "ALL") else results, ",")
    try:
        names, aggregates = _describe(statement, clauses["FROM"][-1].end)
    except sqlite3.Error:
        return None
    is_grouped = "GROUP BY" in clauses
    if clauses.keys() <= {"SELECT", "FROM", "WHERE"} and not (is_distinct or aggregates):
        return _whole(access, items, names)
    if access.key_choices:
        return None
    if is_grouped or aggregates:
        return _partial(access, clauses, items, [text_of(clauses["GROUP BY"])] if is_grouped else [], names)
    if any(_aggregates_in(span) for span in clauses.values()):  # SQLite drops one from `count(*) AND 0`.
        return None
    if is_distinct:
        return _partial(access, clauses, items, [str(at + 1) for at in range(len(items))], names)
    return _first(access, clauses, items) if "LIMIT" in clauses else None


def _describe(statement: Statement, end: int) -> tuple[list[str], bool]:
    """The names of the result's columns, and whether they aggregate. `end` is that of FROM."""
    sql, nulls = statement.sql[:end], statement.parameters.nulls(end)
    names = [column[0] for column in statement.empty_copy.execute(sql + " LIMIT 0", nulls).description]
    return names, any(row[1] in ("AggFinal", "Count") for row in statement.empty_copy.execute("EXPLAIN " + sql, nulls))


def _whole(access: Access, items: list[Span], names: list[str]) -> Whole | None:
    select = f"SELECT {', '.join(map(text_of, items))} FROM {access.rows}"
    query = Query.of(select + access.where)
    if not access.key_choices:
        return Whole(access, query, names, None) if access.accepts(query) else None
    # A lookup runs within a step, so it evaluates nothing of the user's.
    is_plain = all(text_of(item) == "*" or column_at(access, item) is not None for item in items)
    if is_plain and len(access.conditions) == len(access.table.key):
        return Whole(access, query, names, f"{select} WHERE {access.key_condition}")
    return None


def _first(access: Access, clauses: dict[str, Span], items: list[Span]) -> First | None:
    if len(parts := split(clauses["LIMIT"], ",")[::-1]) == 1:
        parts = split(clauses["LIMIT"], "OFFSET")
    limit, offset, *_ = [*(f"(({text_of(part)}) + 0)" for part in parts), "0"]
    order = f" ORDER BY {text_of(clauses['ORDER BY'])}" if "ORDER BY" in clauses else ""
    count = f"iif({limit} < 0, -1, min({limit} + max({offset}, 0), {2**63 - 1}))"
    rest = f"{access.rows}{access.where}{order} LIMIT {count}"
    query = _beside(list(map(text_of, items)), list(map(quote, access.names)), rest)
    direction = _direction(access, split(clauses["ORDER BY"], ","), items) if order else 1
    return First(access, query, Query.of(f"SELECT {count}"), direction) if access.accepts(query) else None


def _direction(access: Access, terms: list[Span], items: list[Span]) -> int | None:
    """Partition columns that are pinned to one value can be left out of the order."""
    if access.table.placement != RANGE:
        return None
    fixed = len(list(takewhile(lambda choices: len(choices) == 1, access.prefix_choices)))
    ordering = [(_ordered_column(access, term, items), -1 if term[-1].word == "DESC" else 1) for term in terms]
    ordering = [term for term in ordering if term[0] not in access.table.partition[:fixed]]
    pairs = list(zip(ordering, access.table.partition[fixed:], strict=False))
    if not all(column == wanted and direction == ordering[0][1] for (column, direction), wanted in pairs):
        return None
    return ordering[0][1] if pairs else 1


def _ordered_column(access: Access, term: Span, items: list[Span]) -> int | None:
    term = term[:-1] if term[-1].word in ("ASC", "DESC") else term
    if len(term) == 1 and term[0].text.isdecimal():
        has_star = any(item[-1].word == "*" for item in items)
        return None if has_star else column_at(access, items[int(term[0].text) - 1])
    aliases = [item[-1].name for item in items if len(item) > 1 and column_at(access, item) is None]
    has_quoted_alias = any(len(item) > 1 and item[-1].text.startswith("'") for item in items)
    return None if has_quoted_alias or (len(term) == 1 and term[0].name in aliases) else column_at(access, term)


def _beside(items: Sequence[str], wanted: Sequence[str], rest: str) -> Query:
    """Select `wanted`, with the statement's own results in place for the numbers and aliases in `rest`."""
    names = [f"_p2_result_{at}" for at in range(len(wanted))]
    results = [*items, *(f"{text} AS {name}" for text, name in zip(wanted, names, strict=True))]
    return Query.of(f"SELECT {', '.join(names)} FROM (SELECT {', '.join(results)} FROM {rest})")


class _Call(NamedTuple):
    name: str
    start: int
    end: int  # After its FILTER, if it has one.
    argument: Span
    is_filtered: bool


@cache
def _aggregate_names() -> frozenset[str]:
    return frozenset(
        name for (name,) in calculator().execute("SELECT name FROM pragma_function_list WHERE type != 's'")
    )


def _aggregates_in(span: Span) -> list[_Call]:
    found = []
    for start, name in calls(span):
        end = closing(span, start + 1) + 1
        argument = span[start + 2 : end - 1]
        if name in _aggregate_names() and not (name in ("min", "max") and len(split(argument, ",")) > 1):
            is_filtered = [token.word for token in span[end : end + 2]] == ["FILTER", "("]
            found.append(_Call(name, start, closing(span, end + 1) + 1 if is_filtered else end, argument, is_filtered))
    return found


class _CannotSplit(Exception):
    pass


@dataclass
class _Splitter:
    """Rewrites the clauses to read partial aggregates, and collects what the data must give for that."""

    access: Access
    terms: list[str]  # Of GROUP BY.
    mentioned: set[str | None] = field(default_factory=set)  # Names that the rewritten clauses still hold.
    partials: dict[str, tuple[Column, str]] = field(default_factory=dict)  # By aggregate: its column, how it merges.

    def rewrite(self, span: Span) -> str:
        pieces, done = [], 0
        for call in _aggregates_in(span):
            pieces += [self._keep(span[done : call.start]), self._final(call, span[call.start : call.end])]
            done = call.end
        return " ".join([*pieces, self._keep(span[done:])])

    def _keep(self, span: Span) -> str:
        self.mentioned.update(token.name for token in span)
        return text_of(span)

    def _final(self, call: _Call, span: Span) -> str:
        if any(token.word == "COLLATE" for token in span):  # It would reach out of the call.
            raise _CannotSplit
        if call.argument and call.argument[0].word == "DISTINCT":
            if call.is_filtered or call.name not in ("count", "min", "max", *_SUMS):
                raise _CannotSplit
            # Each distinct value gets a row of its own, and the call stays as it is.
            term = text_of(call.argument[1:])
            if any(token.name for token in call.argument[1:]) and term not in self.terms:
                self.terms.append(term)
            return self._keep(span)
        rest = text_of(span[1:])
        if call.name in ("min", "max"):
            return self._partial(call.name + rest, call.name + "({})", self._collation(call.argument))[1]
        count, merged_count = self._partial("count" + rest, "coalesce(sum({}), 0)")
        if call.name == "count":
            return merged_count
        if call.name not in _SUMS:
            raise _CannotSplit
        # A sum of both infinities is NULL too, and unlike a sum of nothing it must spoil the total.
        function = _SUMS[call.name]
        merged = self._partial(function + rest, f"iif(total({{0}} IS NULL AND {count}), NULL, {function}({{0}}))")[1]
        return f"({merged} / {merged_count})" if call.name == "avg" else merged

    def _partial(self, aggregate: str, merge: str, collation: str = "BINARY") -> tuple[str, str]:
        name = f"_p2_partial_{len(self.partials)}"
        column, merged = self.partials.setdefault(aggregate, (Column(0, name, "BLOB", collation), merge.format(name)))
        return column.name, merged

    def _collation(self, argument: Span) -> str:
        if (position := column_at(self.access, argument)) is not None:
            return self.access.visible[position].collation
        if argument[0].name not in (None, "cast", "all") and is_enclosed(argument[1:]):  # A call hides collations.
            return "BINARY"
        names = {token.name for token in argument}
        if any(column.collation != "BINARY" and fold(column.name) in names for column in self.access.visible):
            raise _CannotSplit
        return "BINARY"


def _partial(
    access: Access, clauses: dict[str, Span], items: list[Span], terms: list[str], names: list[str]
) -> Partial | None:
    if any(item[-1].word == "*" for item in items):
        return None
    splitter = _Splitter(access, terms)
    source = f"{_PARTIALS} AS {quote(access.alias)}"
    try:
        final = f"SELECT {splitter.rewrite(clauses['SELECT'])} FROM {source}"
        for keyword in ("GROUP BY", "HAVING", "ORDER BY", "LIMIT"):
            final += f" {keyword} {splitter.rewrite(clauses[keyword])}" if keyword in clauses else ""
    except _CannotSplit:
        return None
    members = [column for column in access.visible if fold(column.name) in splitter.mentioned]
    columns = [*members, *(column for column, _ in splitter.partials.values())]
    if not columns:
        return None
    # Without GROUP BY, no rows would still give one, which bare columns and DISTINCT would take for a member.
    needs_member = members or "distinct" in splitter.mentioned
    grouping = f" GROUP BY {', '.join(terms)}" if terms else " HAVING count(*) > 0" if needs_member else ""
    plain = ["NULL" if _aggregates_in(item) else text_of(item) for item in items] if terms else []
    bare = [quote(column.name) for column in members]
    plan = Partial(
        access,
        _beside(plain, [*bare, *splitter.partials], access.rows + access.where + grouping),
        mirrors.create_loose(_PARTIALS, columns),
        mirrors.insert_into(_PARTIALS, [column.name for column in columns]),
        _beside(plain, [*bare, *(merged for _, merged in splitter.partials.values())], source + grouping),
        Query.of(final),
        names,
    )
    return plan if access.accepts(plan.query) and prepares([plan.create], plan.merge, plan.final) else None
