"""Which uses of tables can lead to others: once the rows of one are known, they name all that matter of the other."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile
from typing import NamedTuple

from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.expressions import Call, Expression, Subquery, Variable, are_alike, as_variable
from dbops.planner.tree import Select, Source


class Tie(NamedTuple):
    led: Source
    leading: Source
    columns: dict[Variable, Variable]  # For some of the first's, the second's that it must equal.


def ties(statement: Statement) -> list[Tie]:
    selects = statement.derived(bind).selects
    owners = {variable: source for select in selects for source in select.sources for variable in source.variables}
    found: dict[tuple[Source, Source], dict[Variable, Variable]] = {}
    for select in selects:
        for pair in _pairs(select, owners):
            ours, theirs = _origin(pair[0], owners, is_narrowed=True), _origin(pair[1], owners, is_narrowed=False)
            if ours and theirs and owners[ours] is not owners[theirs] and _compares_as_parameter(ours, theirs):
                found.setdefault((owners[ours], owners[theirs]), {}).setdefault(ours, theirs)
    return [Tie(*sources, columns) for sources, columns in found.items() if _is_steady(statement, sources[1])]


def _pairs(select: Select, owners: dict[Variable, Source]) -> Iterator[tuple[Variable, Variable]]:
    """A row of the select's own matters only if the first variable equals some row's second."""
    if select.is_rigid:
        return
    own = select.own
    yield from (pair for pair in _equalities(select.where) if pair[0] in own and owners[pair[0]].join == "INNER")
    for source in select.sources:
        yield from (pair for pair in _equalities(source.on) if pair[0] in source.own)
    for condition in select.where:
        match condition:
            case (Variable() as tested, "IN", Subquery(query=Select(items=[item]))) if tested in own:
                if member := as_variable(item):
                    yield tested, member
            case (Variable() as tested, "=", Subquery(query=Select(items=[item]))) if tested in own:
                yield from ((tested, member) for member in _picked_by(item) if are_alike(tested, member))
            case ("EXISTS", Subquery(query=Select() as inner)) if inner.group or not inner.is_grouped:
                yield from ((one, other) for one, other in _equalities(inner.where) if one in own and other not in own)


def _picked_by(item: Expression) -> list[Variable]:
    """The column that has this result's value in some row."""
    match item:
        case (Variable() as member,) | (Call("min" | "max", (Variable() as member,)),):
            return [member]
    return []


def _equalities(conditions: Sequence[Expression]) -> Iterator[tuple[Variable, Variable]]:
    for condition in conditions:
        match condition:
            case (Variable() as one, "=", Variable() as other):
                yield from ((one, other), (other, one))


def _origin(variable: Variable | None, owners: dict[Variable, Source], *, is_narrowed: bool) -> Variable | None:
    """The table's column behind views and subqueries. Only of a plain one can rows be left out."""
    while variable in owners and not (source := owners[variable]).table:
        query = source.query
        if not isinstance(query, Select) or query.free or (is_narrowed and (query.is_rigid or not query.is_plain)):
            return None
        variable = as_variable(query.items[source.variables.index(variable)])
    return variable if variable in owners else None


def _compares_as_parameter(ours: Variable, theirs: Variable) -> bool:
    """Whether `ours = ?` finds at least the rows that `ours = theirs` does."""
    return ours.collation == theirs.collation and (ours.family[0] == "NUMERIC" or theirs.family[0] != "NUMERIC")


def _is_steady(statement: Statement, source: Source) -> bool:
    """An UPDATE's subqueries may see rows that it has changed already."""
    if source.table is not statement.target or statement.kind != "UPDATE":
        return True
    bound = statement.derived(bind)
    return (source is bound.target or bound.precedes_changes(source)) and not _returns_subquery(statement)


def _returns_subquery(statement: Statement) -> bool:
    return not {"select", "values"}.isdisjoint(dropwhile("returning".__ne__, (w.key for w in statement.parsed.words)))
