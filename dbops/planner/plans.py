"""A query's plan, written out as stages, and kept with its statement until the statistics change."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import apsw

from dbops.cluster.placer import hosts
from dbops.model.catalog import Catalog
from dbops.model.needs import Attempt, Steps
from dbops.model.schema import LOCAL, Table
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.estimates import Estimates
from dbops.planner.exchange import Exchange
from dbops.planner.expressions import Piece, Unplannable
from dbops.planner.planner import Planner
from dbops.planner.reach import Reach
from dbops.planner.relations import FRAGMENTS, GATEWAY, MEMBERS, Block, Received, Result, Stage, inputs_of
from dbops.planner.rendering import Rendering
from dbops.planner.rewrites import filters_of
from dbops.planner.statistics import Sample, Statistics
from dbops.planner.tree import Bound, Select
from dbops.storage.scans import loaded, sql_of
from dbops.syntax.ambient import as_text
from dbops.syntax.text import Bindings
from elements.state.sqlite import prepare


@dataclass(eq=False)
class Plan:
    ending: Result  # The node that was asked runs it.
    estimates: Estimates
    samples: Sequence[Sample]
    originals: Mapping[Piece, Piece]  # For EXPLAIN.
    stages: list[Stage] = field(default_factory=list)  # Each after its inputs. Its place here is its slot.

    def __post_init__(self) -> None:
        self._add_inputs(self.ending)
        self.slots = {stage: slot for slot, stage in enumerate(self.stages)}
        self.inputs = {stage: inputs_of(stage.result) for stage in self.stages}
        self.texts = {stage: self.rendering(stage.result) for stage in self.stages}
        self.merges = {stage: self.rendering(stage.merge) for stage in self.stages if stage.merge}

    def _add_inputs(self, result: Result) -> None:
        for stage in inputs_of(result):
            if stage not in self.stages:
                self._add_inputs(stage.result)
                self.stages.append(stage)

    def rendering(self, result: Result) -> Rendering:
        return Rendering(result, self.slots, self.estimates)

    @cached_property
    def last_text(self) -> Rendering:
        return self.rendering(self.ending)

    @cached_property
    def is_direct(self) -> bool:
        """Every stage reads stored rows and nothing else, and sends to the node that was asked."""
        return all(
            stage.to == GATEWAY and stage.home.kind in (FRAGMENTS, MEMBERS) and not self.inputs[stage]
            for stage in self.stages
        )

    @cached_property
    def passed_on(self) -> Stage | None:
        """The one stage whose rows are the result, if the ending at most sorts them and drops last columns."""
        block = self.ending
        if not isinstance(block, Block) or block.is_distinct or block.group or block.having or block.limit:
            return None
        match block.relation.all_parts:
            case (Received(stage=stage),) if not block.relation.conditions:
                columns = [(variable,) for variable in stage.variables]
                is_sorted = stage.home.kind != MEMBERS and bool(stage.result.order)
                is_same = is_sorted and list(block.items) == columns[: len(block.items)]
                return stage if (is_same if block.order else list(block.items) == columns) else None
        return None


def values_of(attempt: Attempt, statement: Statement, bindings: Bindings) -> Sequence[Any]:
    """The parameters by number, and after them the time, if the statement reads the clock."""
    values = statement.parameters.values(bindings)
    if not statement.reads_clock:
        return values
    return [*values, as_text(attempt.now)]


class _Plans:
    """One statement's."""

    def __init__(self, statement: Statement) -> None:
        self.bound: Bound = statement.derived(bind)
        self.tables = list(dict.fromkeys(s.table for select in self.bound.selects for s in select.sources if s.table))
        self.sampled = self.tables if _has_choices(self.bound) or statement.target else []
        self.latest: dict[str, tuple[object, Plan | str]] = {}  # By strategy, with what it was made from.


def _has_choices(bound: Bound) -> bool:
    uses = [(select, source) for select in bound.selects for source in select.sources if source.table]
    if len(uses) != 1:
        return True
    ((select, source),) = uses
    assert source.table
    has_groups = any(each.group or each.is_distinct for each in bound.selects) or not isinstance(bound.query, Select)
    return has_groups and source.table.placement != LOCAL and not Reach(source, filters_of(select, source)).is_keyed


def plan_for(attempt: Attempt, statement: Statement, values: Sequence[Any]) -> Steps[Plan | str]:
    """Or what stands in the way of one. It is made for the first parameters that it meets."""
    plans = statement.derived(_Plans)
    if plans.bound.obstacle or not plans.tables:
        return plans.bound.obstacle or "it reads no table"
    samples: list[Sample] = []
    for table in plans.sampled:
        samples.append((yield from attempt.shared(Statistics).of(attempt, table)))
    catalog, strategy = attempt.catalog, attempt.options.strategy
    basis = samples, catalog.version
    if plans.latest.get(strategy, (None,))[0] != basis:
        plans.latest[strategy] = basis, _made(catalog, plans.bound, samples, values, strategy)
    return plans.latest[strategy][1]


def _made(catalog: Catalog, bound: Bound, samples: list[Sample], values: Sequence[Any], strategy: str) -> Plan | str:
    assert bound.query
    estimates = Estimates({sample.table.id: sample for sample in samples}, values)
    exchange = Exchange(bound, estimates, len(borrowable(catalog, [sample.table for sample in samples])), strategy)
    try:
        plan = Plan(Planner(catalog, exchange).ending(bound.query), estimates, samples, exchange.originals)
        if len(bound.selects) > 1 or len(bound.selects[0].sources) > 1:
            _check(plan)
    except Unplannable as obstacle:
        return str(obstacle)
    except (apsw.Error, RecursionError):
        return "its depth"
    return plan


def _check(plan: Plan) -> None:
    """A stage can nest more deeply than the statement, and SQLite's parser has a limit."""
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
