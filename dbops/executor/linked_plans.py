"""Whether triggers or foreign keys bear on a write, and if so, which tables and gates its scratch database needs."""

from collections.abc import Iterator
from functools import cached_property

from dbops.executor.debts import debt_of
from dbops.executor.key_makers import setup_for
from dbops.executor.scratch import Blueprint
from dbops.model.brief import budget_for
from dbops.model.caches import MAX_CACHED, MAX_CACHED_CHARACTERS
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt
from dbops.model.schema import LOCAL, Schema, Table, quote
from dbops.planner.analysis import Analyst, Statement
from dbops.planner.consequences import Consequences, Gates, Policy, changes_of, may_have_consequences
from dbops.syntax import mirrors, pragma_functions, rowids
from dbops.syntax.foreign_keys import enforceable, keys_from, parents_of
from dbops.syntax.parts import involved
from dbops.syntax.statement import parse
from dbops.syntax.trigger_rowids import with_hashes_in_views

_MAX_SCHEMAS = 4


class LinkedPlan:
    def __init__(self, statement: Statement, consequences: Consequences, analyst: Analyst) -> None:
        self.consequences, self.statement, schema = consequences, statement, consequences.schema
        self.gates, self.written = Gates(consequences, analyst, statement.sql), consequences.written
        if "pragma_foreign_key_check" in self.gates.mentions:  # Its rows are found before the statement runs.
            raise SqlError("pragma_foreign_key_check is not supported in a trigger", "NotSupportedError")
        self.first = self.gates.before(statement)
        self.keys = list((consequences.as_child | consequences.as_parent).values())
        tables = [key.child for key in self.keys]
        if consequences.policy.enforces_keys:
            tables += [parent for table in self.written for parent in parents_of(schema, table)]
        names = {*self.gates.mentions, *statement.mentions, *(change.name for change in consequences.changes)}
        self._part = involved(enforceable(schema), [*names, *(table.name for table in tables)])
        self.tables = self._part.by_id
        self.probed = {probe.table.id: probe.table for each in (self.first, *self.gates.probes) for probe in each}
        # Every node's rows of a LOCAL table are read, unless it is written.
        self.surveyed = [each for each in self.probed.values() if each.placement == LOCAL and each not in self.written]
        self.names_node = mirrors.NODE in names
        others = [name for name in (*mirrors.SYSTEM_NAMES, "sqlite_master", "sqlite_schema") if name in names]
        self.inputs = [f"SELECT *{', _node' * self.names_node} FROM {quote(each.name)}" for each in self.surveyed]
        self.inputs += [f"SELECT * FROM {name}" for name in others]
        self._names = names
        self._blueprint: Blueprint | None = None
        self.names_rowid = any(name in names for name in rowids.NAMES)
        self.sql, target = self.statement.sql, self.statement.target
        if target and target in self.written and rowids.is_hashed(target) and self.names_rowid:
            self.sql = rowids.with_hashes_returned(self.sql, target)
        texts = [self.statement.sql, *consequences.fired, *(table.sql for table in self.written)]
        self.resolves = any(parse(text).resolves_conflicts for text in texts)
        self.may_fail = any(parse(sql).has("raise ( fail") for sql in consequences.fired)
        self.counted = [  # Those that may get new keys.
            table
            for table in filter(rowids.is_counted, self.written)
            if not table.key or consequences.of(table, "INSERT") or consequences.updates(table, table.key)
        ]

    @cached_property
    def _texts(self) -> list[str]:
        """All the user's SQL that can run."""
        texts = [*self.statement.texts, *self.consequences.fired, *(view.sql for view in self._part.views)]
        return texts + [sql for table in self.tables.values() for sql in mirrors.exact(table, names_node=False)]

    @cached_property
    def is_local(self) -> bool:
        """Whether it names a LOCAL table and writes no other kind. It must then go on while this node is cut off."""
        return all(table and table.placement == LOCAL for table in [self.statement.target, *self.written])

    @cached_property
    def witnesses(self) -> list[set[int]]:
        """For each trigger that can keep a row from its own table, the tables that a change of that trigger fences."""
        if self.is_local:
            return []
        schema, found = self.consequences.schema, []
        for sql, name in self.consequences.fired.items():
            if not (table := schema.table(name)):
                tables = involved(schema, parse(sql).mentions).tables
                found.append({each.id for each in tables if each.placement != LOCAL})
            elif parse(sql).has("raise ("):
                found.append({table.id})
        return found

    def is_exposed(self, table: Table) -> bool:
        """See key_makers.setup_for."""
        replaces = any(change.is_replacement for change in self.consequences.of(table, "DELETE"))
        is_exposed = replaces or any(key.is_to_itself and key.child.id == table.id for key in self.keys)
        return is_exposed and bool(self.consequences.of(table, "INSERT"))

    @cached_property
    def runs_row_by_row(self) -> bool:
        """Whether an INSERT comes to the same if each of its rows is a statement."""
        return (
            self.statement.target in self.written
            and not self.consequences.fired
            and not self.consequences.as_parent
            and not any(key.is_to_itself for key in self.keys)
        )

    def _setup(self, address: str) -> Iterator[str]:
        """SQLite runs the actions of the newest child first. So once a table is made anew, later children are too."""
        children, is_disturbed = {key.child.id for key in self.keys}, False
        for table in self.tables.values():
            is_counting = rowids.is_counted(table) and self.consequences.of(table, "INSERT")
            own = setup_for(table, self.names_node, address, is_exposed=self.is_exposed(table)) if is_counting else []
            if (drop := f"DROP TABLE {quote(table.name)}") in own:
                is_disturbed = True
            elif is_disturbed and table.id in children:
                yield from [drop, *mirrors.exact(table, self.names_node, address)]
            yield from own

    def blueprint(self, address: str) -> Blueprint:
        if self._blueprint is None:
            self._blueprint = Blueprint(
                with_hashes_in_views(self._part),
                (*self._setup(address), *self.gates.triggers),
                frozenset(self.tables.keys() - {table.id for table in self.surveyed}),
                self.names_node,
                reads_clock=any(parse(text).reads_clock for text in self._texts),
                budget=min(map(budget_for, self._texts)),
                pragma_functions=pragma_functions.among(self._names),
                system_tables=tuple([name for name in mirrors.SYSTEM_NAMES if name in self._names]),
            )
        return self._blueprint


def plan_for(analyst: Analyst, schema: Schema, statement: Statement, policy: Policy) -> LinkedPlan | None:
    """None if nothing follows from the write."""
    assert statement.target
    consequences = Consequences(schema, changes_of(statement), policy)
    is_linked = consequences.exist or not schema.table(statement.target.name)
    return LinkedPlan(statement, consequences, analyst) if is_linked else None


class _Plans(dict[Schema, dict[tuple[Statement, Policy], LinkedPlan | None]]):
    """A node's, for its latest schemas. They go by the whole schema, since a table does not know its children."""


def planned(attempt: Attempt, statement: Statement, policy: Policy | None = None) -> LinkedPlan | None:
    """As `plan_for`, by the connection's settings unless there is a `policy`."""
    schema = attempt.catalog.schema
    if not (statement.target and may_have_consequences(schema, statement.target)):
        return None
    if _is_of_dump(attempt, statement):
        debt = debt_of(attempt)
        attempt.written.debt = debt._replace(unchecked=debt.unchecked | {statement.target.id})
        return None
    by_schema, policy = attempt.shared(_Plans), policy or policy_of(attempt)
    plans = by_schema.setdefault(schema, {})
    if (statement, policy) in plans:
        return plans[statement, policy]
    plan = plan_for(attempt.shared(Analyst), schema, statement, policy)
    if len(statement.sql) <= MAX_CACHED_CHARACTERS:
        plans[statement, policy] = plan
    if len(plans) > MAX_CACHED:
        del plans[next(iter(plans))]
    if len(by_schema) > _MAX_SCHEMAS:
        del by_schema[next(iter(by_schema))]
    return plan


def _is_of_dump(attempt: Attempt, statement: Statement) -> bool:
    """`iterdump` leaves the keys on, though rows, tables and unique indexes may come after those that refer to them.

    So its rows, which go into tables that their own transaction has made, are checked together at the commit.
    """
    table, schema = statement.target, attempt.catalog.schema
    if not (table and attempt.written and attempt.options.foreign_keys) or table.id in attempt.committed.schema.by_id:
        return False
    is_plain = not (
        table.triggers
        or debt_of(attempt).violations
        or statement.parsed.resolves_conflicts
        or parse(table.sql).resolves_conflicts
    )
    return (
        is_plain
        and bool(keys_from(schema, table))
        and statement.sql.startswith('INSERT INTO "{}" VALUES('.format(table.name.replace('"', '""')))
    )


def policy_of(attempt: Attempt) -> Policy:
    """A restricted client cannot switch the keys off."""
    owed = frozenset([key for key, _ in debt_of(attempt).violations])
    return Policy(attempt.options.foreign_keys or bool(attempt.client), owed)
