"""A query's plan, which is kept with its statement until the statistics change.

A plan is a tree of sections, and an ending that the gateway runs on what they send it. The plan that is always right
has no sections: its ending is the statement as it was written, run on rows that are looked up or gathered for it.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from math import log
from typing import Any, NamedTuple

import apsw

from dbops.cluster.placer import hosts
from dbops.model.catalog import Catalog
from dbops.model.connection_state import COUNTS
from dbops.model.needs import Attempt, Steps
from dbops.model.schema import LOCAL, Table
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.costs import choose
from dbops.planner.estimates import Estimates
from dbops.planner.exchange import Exchange
from dbops.planner.expressions import Constant, Expression, Piece, Unplannable, walk
from dbops.planner.itineraries import Itinerary, itinerary_for
from dbops.planner.planner import Planner, home_of
from dbops.planner.reach import Reach
from dbops.planner.relations import (
    FRAGMENTS,
    GATEWAY,
    HERE,
    MEMBERS,
    ROUTE,
    Block,
    Received,
    Relation,
    Result,
    Section,
    inputs_of,
    projection,
)
from dbops.planner.rendering import Rendering
from dbops.planner.rewrites import filters_of
from dbops.planner.statistics import Sample, Statistics
from dbops.planner.tree import Bound, Select
from dbops.storage.scans import Input, Scan, loaded, sql_of
from dbops.syntax.ambient import as_text
from dbops.syntax.text import Bindings
from elements.state.sqlite import prepare

_MAGNITUDE, _MAX_PLANS = 8, 16
_CALLS_COUNT = re.compile(r"""(?:last_insert_rowid|changes)["`\]]?\s*(?:\(|/\*|--)""", re.IGNORECASE)


class Gather(NamedTuple):
    """An ending that runs the statement itself, on the rows of its `accesses`."""

    reason: str  # For EXPLAIN.
    is_lookup: bool = False  # Keys and indexes lead to all its rows.
    itinerary: Itinerary | None = None  # If it has been chosen already.


@dataclass(eq=False)
class Plan:
    ending: Result | Gather
    estimates: Estimates = field(default_factory=lambda: Estimates({}, ()))
    samples: Sequence[Sample] = ()
    originals: Mapping[Piece, Piece] = field(default_factory=dict)  # For EXPLAIN.

    def __post_init__(self) -> None:
        self.sections: list[Section] = []  # Each after its inputs. Its place here is its slot.
        self.gathers = isinstance(self.ending, Gather)
        self.last_inputs = [] if isinstance(self.ending, Gather) else inputs_of(self.ending)
        self._add(self.last_inputs)
        self.slots = {section: slot for slot, section in enumerate(self.sections)}
        self.inputs = {section: inputs_of(section.result) for section in self.sections}
        self.texts = {section: self.rendering(section.result) for section in self.sections}
        self.merges = {section: self.rendering(section.merge) for section in self.sections if section.merge}

    def _add(self, sections: Sequence[Section]) -> None:
        for section in sections:
            if section not in self.sections:
                self._add(inputs_of(section.result))
                self.sections.append(section)

    def rendering(self, result: Result) -> Rendering:
        return Rendering(result, self.slots, self.estimates)

    def scan_of(self, section: Section, values: Sequence[Any], inputs: Sequence[Input] = ()) -> Scan:
        text = self.texts[section]
        return Scan(text.shapes, text.query.sql, [text.query.values(values)], inputs or text.inputs)

    @property
    def result(self) -> Result:
        """The ending of a plan that does not gather."""
        assert not isinstance(self.ending, Gather)
        return self.ending

    @cached_property
    def last_text(self) -> Rendering:
        return self.rendering(self.result)

    @property
    def ends_here(self) -> bool:
        return self.gathers or self.result.relations[0].home.kind == HERE

    @cached_property
    def needs_execution(self) -> bool:
        """Or else each section only reads stored rows and sends them to the gateway, which an ordinary read can do."""
        return any(
            section.to != GATEWAY
            or self.inputs[section]
            or (section.home.kind != MEMBERS and (section.merge or section.home.kind != FRAGMENTS))
            for section in self.sections
        )

    def delivered_to(self, catalog: Catalog, table: Table, least_rows: int) -> "Plan":
        """With its result going to the table's fragments, if so many rows are made away from the gateway, unsorted."""
        section = None if catalog.is_imaginary(table) else self.passed_on
        if not section or self.result.order or section.home.kind == HERE or section.rows < least_rows:
            return self
        last = Section(section.result, section.variables, home_of(catalog, table), ROUTE, "new rows to their fragments")
        return Plan(
            projection(Relation(last.to, (Received(last),)), last.variables),
            self.estimates,
            self.samples,
            self.originals,
        )

    @cached_property
    def passed_on(self) -> Section | None:
        """The one section whose rows are the result, if the ending at most sorts them and drops last columns."""
        block = self.ending
        if not isinstance(block, Block) or block.is_distinct or block.group or block.having or block.limit:
            return None
        match block.relation.all_parts:
            case (Received(section=section),) if not block.relation.conditions:
                columns = [(variable,) for variable in section.variables]
                is_sorted = section.home.kind != MEMBERS and bool(section.result.order)
                is_same = is_sorted and list(block.items) == columns[: len(block.items)]
                return section if (is_same if block.order else list(block.items) == columns) else None
        return None


def values_of(attempt: Attempt, statement: Statement, bindings: Bindings) -> Sequence[Any]:
    """The parameters by number, and after them the time and the connection's counts, if the statement reads any."""
    values = statement.parameters.values(bindings)
    if not (statement.reads_clock or statement.derived(reads_counts)):
        return values
    return [*values, as_text(attempt.now), *(getattr(attempt.options, name) for name in COUNTS)]


def reads_counts(statement: Statement) -> bool:
    """Whether it, a view or a default may call last_insert_rowid(), changes() or total_changes()."""
    return any(_CALLS_COUNT.search(text) for text in statement.texts)


class _Plans:
    """One statement's."""

    def __init__(self, statement: Statement) -> None:
        self.bound: Bound = statement.derived(bind)
        tables = self.bound.tables
        obstacle = self.bound.obstacle or ("" if tables else "it reads no table")
        self.only = _gathering(obstacle) if obstacle else None
        self.sampled = tables if _has_choices(self.bound) or statement.target else []
        self.basis: object = None  # What the plans were made from.
        self.made: dict[tuple[object, ...], Plan] = {}  # By strategy and magnitudes.

    @cached_property
    def _varying(self) -> list[Reach]:
        """The uses of tables whose conditions have parameters."""
        uses = [(each, filters_of(select, each)) for select in self.bound.selects for each in select.sources]
        return [Reach(source, own) for source, own in uses if source.table in self.sampled and _has_parameters(own)]

    def magnitudes(self, samples: Sequence[Sample], values: Sequence[Any]) -> list[int]:
        """Of the rows that pass each. A plan for a rare value may be ruinous for a common one."""
        estimates = Estimates({sample.table.id: sample for sample in samples}, values)
        return [int(log(estimates.stored(reach).rows, _MAGNITUDE)) for reach in self._varying]


def _has_parameters(conditions: Sequence[Expression]) -> bool:
    return any(isinstance(piece, Constant) and piece.text[0] == "?" for each in conditions for piece in walk(each))


def _has_choices(bound: Bound) -> bool:
    uses = [(select, source) for select in bound.selects for source in select.sources if source.table]
    if len(uses) != 1:
        return True
    ((select, source),) = uses
    assert source.table
    has_groups = any(each.group or each.is_distinct for each in bound.selects) or not isinstance(bound.query, Select)
    return has_groups and source.table.placement != LOCAL and not Reach(source, filters_of(select, source)).is_keyed


def _gathering(obstacle: str) -> Plan:
    return Plan(Gather(f"no other plan is sure to be the same with {obstacle}"))


_CENTRAL = Plan(Gather("the strategy is central"))
_LOOKUP = Gather("they are few, or at hand", is_lookup=True)


def plan_for(attempt: Attempt, statement: Statement, values: Sequence[Any], stretch: int | None = 0) -> Steps[Plan]:
    """The cheapest that is sure to give one SQLite's answer. Parameters that pass about as many rows share it.

    With `stretch`, its itinerary may be tentative. With None, lookups have been tried, and were too many.
    """
    strategy = attempt.options.strategy
    if strategy == "central":
        return _CENTRAL
    if any(map(attempt.catalog.is_imaginary, statement.tables)):
        return Plan(Gather("a table is new in its transaction"))
    if strategy in ("auto", "lookup") and stretch is not None:
        itinerary = yield from itinerary_for(attempt, statement, values, stretch)
        if itinerary.is_short:
            return Plan(_LOOKUP._replace(itinerary=itinerary))
    plans = statement.derived(_Plans)
    if plans.only:
        return plans.only
    samples = yield from attempt.shared(Statistics).of_all(attempt, plans.sampled)
    basis, key = (samples, attempt.catalog.version), (strategy, *plans.magnitudes(samples, values))
    if plans.basis != basis or len(plans.made) > _MAX_PLANS:
        plans.basis, plans.made = basis, {}
    if key not in plans.made:
        plans.made[key] = _made(attempt.catalog, plans.bound, samples, values, strategy)
    return plans.made[key]


def is_searched(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[bool]:
    """For a write that reads only its target: whether an index is the cheapest way to the rows."""
    (access,) = statement.derived(accesses)
    if not access.search:
        return False
    return bool((yield from choose(attempt, access.search, [values_of(attempt, statement, bindings)])).route)


def _made(catalog: Catalog, bound: Bound, samples: list[Sample], values: Sequence[Any], strategy: str) -> Plan:
    assert bound.query
    estimates = Estimates({sample.table.id: sample for sample in samples}, values)
    exchange = Exchange(bound, estimates, len(borrowable(catalog, [sample.table for sample in samples])), strategy)
    try:
        plan = Plan(Planner(catalog, exchange).ending(bound.query), estimates, samples, exchange.originals)
        if len(bound.selects) > 1 or len(bound.selects[0].sources) > 1:
            _check(plan)
    except Unplannable as obstacle:
        return _gathering(str(obstacle))
    except (apsw.Error, RecursionError):
        return _gathering("its depth")
    return plan


def _check(plan: Plan) -> None:
    """A section can nest more deeply than the statement, and SQLite's parser has a limit."""
    with closing(apsw.Connection(":memory:")) as connection:
        for text in [*plan.texts.values(), plan.last_text]:
            with loaded(connection, text.inputs):
                sql = sql_of(connection, 0, text.shapes, f"SELECT 1 FROM ({text.query.sql})", "")
                prepare(connection, sql, [None] * len(text.query.numbers))


def borrowable(catalog: Catalog, tables: Sequence[Table]) -> list[str]:
    """The nodes that can take a share of the work. One that holds no replicas does only for LOCAL tables."""
    alive = [node_id for node_id, member in catalog.members.items() if not member.is_dead]
    ids = alive if any(table.placement == LOCAL for table in tables) else hosts(catalog) or alive
    return [catalog.members[node_id].address for node_id in ids] or [""]
