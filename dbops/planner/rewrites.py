"""Adds conditions that the written ones imply, where they can be tested sooner. None is ever removed."""

from dbops.planner.expressions import (
    Constant,
    Expression,
    Nest,
    Variable,
    as_link,
    as_variable,
    classes_of,
    conjuncts,
    disjuncts,
    joined,
    ordered,
    split,
    subqueries_in,
    substitute,
    variables_in,
)
from dbops.planner.reader import is_stable
from dbops.planner.tree import Bound, Select, Source

_MAX_CROSSED = 256  # Combinations of the fields of listed rows, each of which may be looked up.


def rewrite(bound: Bound) -> None:
    for select in bound.selects:  # Each comes after the queries in its FROM.
        select.where = _with_implied(select)
    for select in reversed(bound.selects):
        for source in select.sources:
            if isinstance(source.query, Select) and source.query.is_plain and not source.query.free:
                _push_into(source, source.query, filters_of(select, source))


def filters_of(select: Select, source: Source) -> list[Expression]:
    """Conditions on this source alone. A row of it that fails one has no part in the result."""
    conditions = [] if select.is_rigid else select.where if source.join == "INNER" else source.on
    # In a join of many tables, the first piece rules out most.
    conditions = [each for each in conditions if not isinstance(each[0], Variable) or each[0] in source.own]
    return [each for each in conditions if frozenset() < variables_in(each) <= source.own and _is_simple(each)]


def _is_simple(condition: Expression) -> bool:
    return is_stable(condition) and not subqueries_in(condition)


def _with_implied(select: Select) -> list[Expression]:
    where = list(select.where)
    for condition in select.where:
        if len(disjuncts(condition)) > 1:
            where += _from_branches(select, condition)
        where += _from_rows(condition)
    for variables in classes_of(filter(None, map(as_link, where))):
        for condition in list(where):
            match condition:
                case (Variable() as one, "=", Constant() as value) | (Constant() as value, "=", Variable() as one):
                    where += [(other, "=", value) for other in ordered(variables & select.own) if one in variables]
    return list(dict.fromkeys(where)) if is_stable(*where) else select.where


def _from_branches(select: Select, condition: Expression) -> list[Expression]:
    """What all the branches of an OR say, and what each says about one source."""
    branches = [[each for each in conjuncts(branch) if _is_simple(each)] for branch in disjuncts(condition)]
    found = [each for each in branches[0] if all(each in branch for branch in branches)]
    for source in select.sources:
        parts = [
            [each for each in branch if each not in found and frozenset() < variables_in(each) <= source.own]
            for branch in branches
        ]
        if all(parts) and not variables_in(condition) <= source.own:
            found.append(joined("OR", [joined("AND", part) for part in parts]))
    return found


def _from_rows(condition: Expression) -> list[Expression]:
    """What `(a, b) IN ((1, 2), (3, 4))` says about each column, or about the first if the rows are many."""
    match condition:
        case (Nest(tested), "IN", Nest(listed)) if "," in tested:
            columns, rows = list(map(as_variable, split(tested, ","))), list(map(_constants, split(listed, ",")))
            if any(len(row) != len(columns) for row in rows):
                return []
            count = len(columns) if len(rows) ** len(columns) <= _MAX_CROSSED else 1
            return [
                (column, "IN", Nest(joined(",", dict.fromkeys(row[at] for row in rows))))
                for at, column in enumerate(columns[:count])
                if column and column.affinity != "REAL"  # In a row, SQLite may round a large integer for that.
            ]
    return []


def _constants(row: Expression) -> list[Expression]:
    match row:
        case (Nest(fields),) if all(piece == "," or isinstance(piece, Constant) for piece in fields):
            return split(fields, ",")
    return []


def _push_into(source: Source, inner: Select, conditions: list[Expression]) -> None:
    columns = {outer: as_variable(item) for outer, item in zip(source.variables, inner.items, strict=True)}
    for condition in conditions:
        if all(columns[variable] for variable in variables_in(condition)):
            inner.where.append(substitute(condition, columns.get))
    inner.where = _with_implied(inner)
