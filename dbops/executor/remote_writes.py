"""A workbench away from the gateway, for a write that runs at the data. Its request brings all that it needs."""

from functools import cache, lru_cache
from random import Random
from typing import Any, NamedTuple

from dbops.executor.key_makers import setup_for
from dbops.executor.row_images import Target, Workbench
from dbops.executor.scratch import Blueprint, Scratch
from dbops.model.brief import Budget, budget_for
from dbops.model.catalog import Catalog, read_schema
from dbops.model.needs import Attempt
from dbops.model.schema import Table, alone
from dbops.planner.analysis import Statement
from dbops.syntax.rowids import is_counted, may_name_rowid

_NO_CATALOG = Catalog()


class RemoteWrite(NamedTuple):
    schema: bytes  # With only the target.
    sql: str
    is_insert: bool
    reads_clock: bool
    now: float
    timeout_s: float
    names_rowid: bool

    @classmethod
    def of(cls, attempt: Attempt, statement: Statement, sql: str) -> "RemoteWrite":
        about = statement.kind == "INSERT", statement.reads_clock, attempt.now, attempt.timeout_s
        assert statement.target
        return cls(statement.derived(_packed_target), sql, *about, may_name_rowid(statement.target, statement.mentions))

    @property
    def table(self) -> Table:
        return read_schema(self.schema).tables[0]

    def workbench(self, random: Random, shared: Any = None) -> Workbench:
        """A background job must not use the node's pools, so it passes no `shared`."""

        def clock() -> float:
            return self.now

        blueprint, target = _blueprint(self.schema, self.is_insert, self.reads_clock, budget_for(self.sql))
        shared = shared or cache(lambda kind: kind())
        attempt = Attempt((), _NO_CATALOG, "", self.now, clock, clock, self.timeout_s, random, shared)
        return Workbench(target, Scratch.borrow(attempt, blueprint), names_rowid=self.names_rowid)


def _packed_target(statement: Statement) -> bytes:
    """Without its indexes, but for the layout: a write runs at the data only if none of them has to be read."""
    assert statement.target
    inside = tuple([index for index in statement.target.lookups if not index.entries])
    return alone(statement.target._replace(indexes=(), lookups=inside))


@lru_cache(maxsize=256)
def _blueprint(schema: bytes, is_insert: bool, reads_clock: bool, budget: Budget) -> tuple[Blueprint, Target]:
    (table,) = (known := read_schema(schema)).tables
    target, budget = Target(table), min(budget, budget_for(table.sql))
    setup = tuple(setup_for(table)) if is_insert and is_counted(table) else ()
    return Blueprint(known, setup, frozenset([table.id]), reads_clock=reads_clock, budget=budget), target
