"""Eager aggregation (Yan and Larson): if all the aggregates of a join read one source, that can be grouped first.

A partial row then joins just as each of the rows behind it would have, so the partial aggregates merge as usual.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dbops.planner.aggregates import Partials
from dbops.planner.exchange import SORT_BYTES, Exchange
from dbops.planner.expressions import Call, as_variable, calls_in, ordered, subqueries_in, variables_in, walk
from dbops.planner.relations import Relation, as_relation, cost_of
from dbops.planner.rewrites import filters_of
from dbops.planner.tree import Select, Source

_MAX_SOURCES = 4  # The joins are planned a second time.
_LEAST_GAIN, _LEAST_ROWS = 3, 2000  # Fewer move in less time than that takes.


class Eager(NamedTuple):
    source: Source
    partials: Partials

    def grouped(self, relations: Sequence[Relation]) -> list[Relation]:
        """Those that shrink enough."""
        blocks = [self.partials.first(each) for each in relations if each.rows >= _LEAST_ROWS]
        blocks = [each for each in blocks if each.rows * _LEAST_GAIN <= each.relation.rows]
        return [replace(as_relation(each), cost=cost_of(each) + each.relation.rows * SORT_BYTES) for each in blocks]


def eager_for(exchange: Exchange, select: Select) -> Eager | None:
    if not 1 < len(select.sources) <= _MAX_SOURCES or select.is_rigid or select.has_window:
        return None
    calls = [call for call in calls_in(*select.after_where) if call.is_aggregate]
    read = variables_in(tuple(calls))
    source = next((each for each in select.sources if read and read <= each.own), None)
    if not source or subqueries_in(*select.after_where) or not all(_can_go_first(call, source) for call in calls):
        return None
    filters = filters_of(select, source)
    later = [each for each in select.where if each not in filters or source.join != "INNER"]
    later += [each for other in select.sources for each in other.on if each not in filters or other is not source]
    keys = ordered(variables_in(*later, *select.after_where, enters_aggregates=False) & source.own)
    # Values that compare equal must be the same.
    if not keys or any(each.collation != "BINARY" or each.affinity in (None, "BLOB") for each in keys):
        return None
    partials = Partials.of(exchange, [(key,) for key in keys], select.after_where, source.own)
    return Eager(source, partials) if partials else None


def _can_go_first(call: Call, source: Source) -> bool:
    """A function could fail on a row that joins nothing. After an outer join, a row of NULLs must count for nothing."""
    if (
        call.arguments[:1] == ("DISTINCT",)
        or call.condition
        or calls_in(call.arguments)
        or {"->", "->>"} & {*walk(call.arguments)}
    ):
        return False
    if any(each.collation != "BINARY" for each in variables_in(call.arguments)):  # A partial min() would lose it.
        return False
    return source.join == "INNER" or bool(call.arguments and as_variable(call.arguments))
