"""EXPLAIN: a statement's distributed plan as a tree, a line to a row. Rows flow from the lower lines to the upper.

Its word for a section is "stage".
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dbops.executor.reads import places_named
from dbops.model.catalog import Catalog
from dbops.model.needs import Attempt, Steps
from dbops.model.schema import LOCAL, REPLICATED
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.costs import choose
from dbops.planner.expressions import Constant, joined, readable
from dbops.planner.itineraries import Itinerary, Stop
from dbops.planner.paths import Route
from dbops.planner.plans import Gather, Plan
from dbops.planner.pruning import groups_of, order_of_visits
from dbops.planner.reach import Reach
from dbops.planner.reader import term_pieces
from dbops.planner.relations import (
    COPY,
    HERE,
    MEMBERS,
    Block,
    Combination,
    Home,
    Result,
    Section,
    Stored,
    blocks_in,
)
from dbops.planner.tops import Top
from dbops.planner.tree import Term
from dbops.planner.wording import Wording, table_and_alias


class Line(NamedTuple):
    text: str
    section: Section | None = None


def lines(catalog: Catalog, statement: Statement, plan: Plan, values: Sequence[Any]) -> Iterator[Line]:
    if isinstance(plan.ending, Gather):
        verb = "fetch" if plan.ending.is_lookup else "gather"
        how = f"{verb} the rows and run the query: {plan.ending.reason}" if statement.reads else "run the query"
        yield Line(f"on this node, {how}")
        return
    words = Wording(statement.derived(bind), plan)
    if not plan.ends_here:
        yield Line("commit, at each fragment's leader")
    elif plan.passed_on:
        yield Line("on this node, merge the sorted rows" if plan.ending.order else "on this node, pass the rows on")
    else:
        yield Line("on this node, finish the query")
        yield from (Line(f"  {text}") for text in _work(plan.ending, words))
    seen: set[Section] = set()
    for section in plan.last_inputs:
        yield from _section(catalog, plan, section, values, words, seen, "  ")


def _section(
    catalog: Catalog,
    plan: Plan,
    section: Section,
    values: Sequence[Any],
    words: Wording,
    seen: set[Section],
    indent: str,
) -> Iterator[Line]:
    name = f"{indent}stage {plan.slots[section] + 1}"
    if section in seen:
        yield Line(f"{name}, as above")
        return
    seen.add(section)
    place = _place(section.home)
    if section.home.table:
        place = f"{len(groups_of(catalog, section, values))} of {place}"
    verb = "sends" if section.to.is_single or section.how != COPY else "broadcasts"
    tree = "" if not section.merge else " up the broadcast tree" if section.home.kind == MEMBERS else " up a tree"
    size_kb = section.rows * plan.estimates.width(section.variables) / 1000
    size = f" (about {_counted(section.rows, 'row')}, {size_kb:,.1f} kB)"
    by = f" by {words.listed((key,) for key in section.keys)}" if section.keys else ""
    target = "this node" if section.to.kind == HERE else _place(section.to)
    yield Line(f"{name} on {place} {verb}{tree} to {target}{by}: {section.why}{size * bool(plan.samples)}", section)
    yield from (Line(f"{indent}  {text}") for text in _work(section.result, words))
    if not plan.needs_execution and len(plan.sections) == 1 and order_of_visits(section, values):
        yield Line(f"{indent}  stop once the fragments so far have enough rows")
    for each in plan.inputs[section]:
        yield from _section(catalog, plan, each, values, words, seen, indent + "  ")


def _place(home: Home) -> str:
    if home.table:
        return f"{_counted(home.size, 'fragment')} of {home.table.name}"
    if home.kind in (HERE, MEMBERS):
        return "the node that was asked" if home.kind == HERE else "every member"
    return _counted(home.size, "borrowed node")


def _counted(count: float, noun: str) -> str:
    return f"{round(count):,} {noun}{'s' * (round(count) != 1)}"


def _work(result: Result, words: Wording) -> Iterator[str]:
    if isinstance(result, Combination):
        yield ", ".join(result.operators)
    for block in blocks_in(result):
        relation = block.relation
        tables = [part.reach for part in relation.all_parts if isinstance(part, Stored)]
        filters = [condition for reach in tables for condition in reach.conditions]
        yield from map(_reading, tables)
        if others := [each for each in relation.conditions if each not in filters]:
            yield f"{'join on' if len(relation.parts) > 1 else 'keep'} {words.all_of(others)}"
        for outer in relation.outer:
            yield f"{outer.join.lower()} join on {words.all_of(each for each in outer.on if each not in filters)}"
        yield from relation.notes
        yield from _clauses(block, words)


def _clauses(block: Block, words: Wording) -> Iterator[str]:
    if group := [term for term in block.group if term != (Constant("NULL"),)]:
        yield f"group by {words.listed(group)}"
    if block.having:
        yield f"having {words.all_of(block.having)}"
    if block.is_distinct:
        yield f"distinct {words.listed(block.items)}"
    if block.order:
        yield f"sort by {', '.join(_term(term, words) for term in block.order)}"
    if block.limit:
        rows, offset = map(words.text, block.limit)
        yield f"limit {rows}" if offset == "0" else f"limit {rows} offset {offset}"


def _term(term: Term, words: Wording) -> str:
    nulls = " NULLS FIRST" if term.has_nulls_first else " NULLS LAST"
    return (
        words.text(term.expression)
        + " DESC" * term.is_descending
        + nulls * (term.is_descending == term.has_nulls_first)
    )


def _reading(reach: Reach) -> str:
    condition = f" where {readable(joined('AND', reach.conditions))}" if reach.conditions else ""
    return f"{'look up' if reach.is_keyed else 'scan'} {table_and_alias(reach.source)}{condition}"


def accessed(attempt: Attempt, statement: Statement, values: Sequence[Any], itinerary: Itinerary) -> Steps[list[Line]]:
    texts = []
    for stop in itinerary.stops:
        texts += yield from _stop(attempt, stop, values, is_target=stop.access.table is statement.target)
    return [Line(f"  {text}") for text in [*texts, *(f"inspect {name}" for name in statement.system_tables)]]


def _stop(attempt: Attempt, stop: Stop, values: Sequence[Any], *, is_target: bool) -> Steps[list[str]]:
    access, lead, catalog, table = stop.access, stop.lead, attempt.catalog, stop.access.table
    if lead and lead.access.search:
        return [f"look up {table.name} {_through(catalog, lead.route)}, by the rows of {lead.table.name}"]
    if lead:
        how = f"scan {table.name} for the values" if lead.is_scan else f"look up {table.name} by the keys"
        return [f"{how} in the rows of {lead.table.name}"]
    if stop.counts:
        texts = []
        for top, count in zip(access.first_rows, stop.counts, strict=True):
            route = (yield from choose(attempt, top.search, [values], access.columns, count)).route
            texts.append(_first_rows(top, count, _through(catalog, route) if route else "from each fragment"))
        return texts
    columns = None if is_target else access.columns
    if access.search and (route := (yield from choose(attempt, access.search, [values], columns)).route):
        if columns and all(path.covers(columns) for path in route):
            return [f"read {table.name} {_through(catalog, route)} alone"]
        return [f"look up {table.name} {_through(catalog, route)}"]
    if table.placement == REPLICATED and not (is_target or access.is_point):
        return [f"read {table.name} from this node's copy, unless that is out of date or too large"]
    count, size = len(places_named(catalog, access, [values])), len(catalog.fragments_of(table))
    place = (
        f"in {count} of {size} fragments" if table.placement != LOCAL else "here" if is_target else "on every member"
    )
    return [
        f"{text}{',' * (' where ' in text)} {place}"
        for text in dict.fromkeys(map(_reading, access.reaches)) or [f"scan {table.name}"]
    ]


def _through(catalog: Catalog, route: Route) -> str:
    by_id = catalog.schema.by_id
    names = [f"the index on {by_id[path.index.entries].name}" if path.index else "its key" for path in route]
    return f"through {' and '.join(dict.fromkeys(names))}"


def _first_rows(top: Top, count: int, how: str) -> str:
    order = ", ".join(readable(term_pieces(term)) for term in top.order)
    more = ", and more if too few of them are kept" * top.is_tentative
    rows = _counted(count, "row").removeprefix("1 ")
    return f"take the first {rows} of {top.reach.table.name}{' by ' * bool(order)}{order} {how}{more}"
