"""Which rows a step's statement can touch. It must say so itself, by naming the key of each table that it reads."""

from collections.abc import Iterable, Sequence
from itertools import product, takewhile
from typing import Any, NamedTuple, TypeAlias

from dbops.executor.linked_plans import LinkedPlan, plan_for
from dbops.model.errors import SqlError
from dbops.model.schema import REPLICATED, Schema, Table
from dbops.planner.analysis import Analyst, Statement
from dbops.planner.binder import bind
from dbops.planner.comparisons import Value
from dbops.planner.consequences import Policy
from dbops.planner.expressions import Constant, as_link
from dbops.planner.plans import reads_counts
from dbops.planner.reach import Reach, locates
from dbops.planner.rewrites import filters_of
from dbops.planner.tree import Bound, Source
from dbops.syntax.rowids import may_name_rowid
from dbops.syntax.statement import parse
from dbops.syntax.text import refuse_unless_rows

OUTSIDE = "a row outside the step's key"

_MAX_KEPT = 512

_Pinned: TypeAlias = dict[int, list[Constant]]  # By the place of a column, the values that it can have.


class Use(NamedTuple):
    """For each column, the values that the statement allows."""

    table: Table
    partition: list[list[Value]]
    prefix: list[list[Value]]  # Of the primary key, if that says more.


class Confined(NamedTuple):
    statement: Statement
    uses: list[Use]
    replicated: list[Table]
    linked: LinkedPlan | None = None  # If it has consequences.


def combinations(choices: Sequence[Sequence[Value]], values: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    return product(*[[value.given(values) for value in one] for one in choices])


class Statements(dict[tuple[int, int, str], Confined]):
    """A node's, by the schema's version, the family and the text. Chunks on several threads share it."""

    def confined(self, analyst: Analyst, schema: Schema, family: int, sql: str) -> Confined:
        if not isinstance(sql, str):
            raise SqlError(f"a statement must be a str, not a {type(sql).__name__}")
        if (found := self.get((schema.version, family, sql))) is None:
            refuse_unless_rows(sql, "a step")
            if len(self) >= _MAX_KEPT:
                self.clear()
            found = _confined(statement := analyst.analyse(schema, sql), family)
            if statement.target and (plan := plan_for(analyst, schema, statement, Policy(enforces_keys=True))):
                found = _with_consequences(found, plan, family)
            self[schema.version, family, sql] = found
        return found


def _confined(statement: Statement, family: int) -> Confined:
    statement.refuse_private_tables()
    if statement.system_tables or statement.reads_schema or statement.reads_pragma:
        raise SqlError("a step cannot read system tables or the schema", "NotSupportedError")
    if statement.derived(reads_counts):
        raise SqlError("a step cannot call last_insert_rowid(), changes() or total_changes()", "NotSupportedError")
    for table in statement.mentioned:
        if may_name_rowid(table, statement.mentions) and (table.placement == REPLICATED or not table.has_integer_key):
            raise SqlError(f"a step cannot use the rowid of {table.name}", "NotSupportedError")
    if target := statement.target:
        _check_written(target, statement.texts)
    spread = [table for table in statement.tables if table.placement != REPLICATED]
    for table in [*spread, *([target] if target else [])]:
        if table.family != family:
            raise SqlError(f"{table.name} is not colocated with the step's table, so each of its rows is {OUTSIDE}")
    pins = _pins(statement.derived(bind)) if spread else {}
    uses = [use for table in spread for use in _uses(table, [own for each, own in pins.items() if each.table is table])]
    return Confined(statement, uses, [table for table in statement.tables if table.placement == REPLICATED])


def _check_written(table: Table, texts: Iterable[str]) -> None:
    if table.placement == REPLICATED:
        raise SqlError(f"a step can read the REPLICATED table {table.name}, but not change it")
    if any("rollback" in parse(text).mentions for text in texts):
        raise SqlError("ROLLBACK on a conflict or by RAISE is not supported in a step", "NotSupportedError")
    if opaque := next((index.name for index in table.lookups if index.is_opaque), None):
        raise SqlError(f"a step cannot check the unique index {opaque}, which needs all of {table.name}")


def _with_consequences(confined: Confined, plan: LinkedPlan, family: int) -> Confined:
    consequences = plan.consequences
    if plan.inputs:
        raise SqlError("a trigger in a step cannot read LOCAL tables, system tables or the schema", "NotSupportedError")
    for table in plan.written:
        _check_written(table, [table.sql, *consequences.fired])
        if table.family != family:
            cause = f"a trigger or a foreign key changes {table.name}, which is not colocated with the step's table"
            raise SqlError(f"{cause}, so each of its rows is {OUTSIDE}")
        # Only recursive triggers could guard the rows that it removes, and the user's are not to be recursive.
        is_replaced = any(change.is_replacement for change in consequences.of(table, "DELETE"))
        if is_replaced and consequences.fired and any(index.is_unique for index in table.lookups):
            problem = f"a step that fires triggers cannot REPLACE in {table.name}, which has a unique index"
            raise SqlError(problem, "NotSupportedError")
    replicated = [table for table in plan.probed.values() if table.placement == REPLICATED]
    return confined._replace(replicated=[*confined.replicated, *replicated], linked=plan)


def _pins(bound: Bound) -> dict[Source, _Pinned]:
    """A column that must equal a pinned one is pinned too, also by a LEFT JOIN's ON, or from an outer query."""
    sources = [(select, each) for select in bound.selects for each in select.sources if each.table]
    pinned = {
        source.variables[at]: constants
        for select, source in sources
        for at, constants in Reach(source, filters_of(select, source)).pinned.items()
    }
    follows = [
        (own, other)
        for select, source in sources
        if not select.is_rigid
        for link in filter(None, map(as_link, select.where if source.join == "INNER" else source.on))
        for own, other in (link, link[::-1])
        if own in source.own
    ]
    while more := {own: pinned[other] for own, other in follows if other in pinned and own not in pinned}:
        pinned |= more
    return {each: {at: pinned[one] for at, one in enumerate(each.variables) if one in pinned} for _, each in sources}


def _uses(table: Table, pins: Sequence[_Pinned]) -> list[Use]:
    if not pins or any(at not in pinned for pinned in pins for at in table.partition):
        columns = " AND ".join(f"{table.columns[at].name} = ?" for at in table.partition)
        raise SqlError(f"the statement could touch {OUTSIDE}: each use of {table.name} needs {columns}, or IN (...)")
    uses = []
    for pinned in pins:
        prefix = list(takewhile(pinned.__contains__, table.key))
        says_more = len(prefix) > len(table.partition) and locates(table, len(prefix))
        choices = {at: list(map(Value.of, constants)) for at, constants in pinned.items()}
        uses.append(Use(table, [choices[at] for at in table.partition], [choices[at] for at in prefix] * says_more))
    return uses
