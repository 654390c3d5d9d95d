"""Which statements can take the short path: those that name one key, and need nothing but the row that is there."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from dbops.executor.counters import counter_of
from dbops.executor.write_plans import WritePlan
from dbops.model import keys, positions
from dbops.model.brief import budget_for
from dbops.model.caches import MAX_CACHED
from dbops.model.errors import SqlError
from dbops.model.needs import Shared
from dbops.model.schema import HASH, RANGE, Schema, Table, fold, quote
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Analyst, Statement
from dbops.planner.binder import bind
from dbops.planner.comparisons import Value
from dbops.planner.consequences import Consequences, Policy, changes_of
from dbops.planner.expressions import Constant
from dbops.planner.plans import reads_counts
from dbops.planner.preparing import permit_of
from dbops.planner.reach import locates
from dbops.storage.layout import shape_of
from dbops.syntax import rowids
from dbops.syntax.plain import only_row
from dbops.syntax.statement import Parsed, parse

VERBS = frozenset(["SELECT", "INSERT", "REPLACE", "UPDATE", "DELETE"])

# A get runs in the node's store, where `main` would name the node's own tables, and chance is not the node's.
_NEVER = frozenset(["with", "join", "main", "indexed", "_node"])
_CHANCE = "random", "randomblob"


class KeyedPlan:
    def __init__(self, statement: Statement, table: Table, key: Sequence[Value]) -> None:
        self.statement, self.table, self._key = statement, table, key
        self.shape = shape_of(table)
        self.is_put = statement.target is not None
        self.is_blind = self.is_put and statement.derived(WritePlan).may_write_blind  # The old row makes no difference.
        self.budget = min(map(budget_for, statement.texts))
        self.names = tuple(statement.result_names) or None
        self.typed_names = tuple(zip(statement.result_names, statement.result_types, strict=True)) or None
        self.counter = counter_of(table) if statement.kind == "INSERT" and table.has_integer_key else None
        self._head = f"WITH {quote(table.name)} AS NOT MATERIALIZED"
        self._partition = [table.key.index(place) for place in table.partition]
        self._hashes_key = table.placement == HASH and table.partition == table.key
        self._prefix_bytes = len(keys.lock_prefix(table))
        numbers = [key[at].number - 1 for at in self._partition]
        self.partition_parameters = numbers if min(numbers) >= 0 else None

    def reading(self, rows: str) -> str:
        """The user's query, with this SELECT in place of its table."""
        return f"{self._head} ({rows}) {self.statement.sql}"

    def key_for(self, values: Sequence[Any]) -> list[Any]:
        return [each.given(values) for each in self._key]

    def place_of(self, key: Sequence[Any]) -> tuple[bytes, bytes]:
        """Its lock key and its position."""
        lock_key = keys.lock_key(self.table, key)
        if self._hashes_key:
            return lock_key, positions.hashes([lock_key[self._prefix_bytes :]])[0]
        return lock_key, positions.position(self.table, [key[at] for at in self._partition])


class KeyedPlans:
    """A node's, for its latest schema."""

    def __init__(self) -> None:
        self._schema: Schema | None = None
        self._plans: dict[tuple[str, str | None], KeyedPlan | None] = {}

    def of(self, shared: Shared, schema: Schema, sql: str, client: str | None = None) -> KeyedPlan | None:
        """`client`: the name of a restricted one, whose grants are then checked."""
        if schema is not self._schema:
            self._schema, self._plans = schema, {}
        try:
            return self._plans[sql, client]
        except KeyError:
            plan = self._plans[sql, client] = _planned(shared, schema, parse(sql), client)
        if len(self._plans) > MAX_CACHED:
            del self._plans[next(iter(self._plans))]
        return plan


def _planned(shared: Shared, schema: Schema, parsed: Parsed, client: str | None) -> KeyedPlan | None:
    if parsed.verb not in VERBS or not _NEVER.isdisjoint(parsed.mentions) or _has_subquery(parsed):
        return None
    try:
        statement = (
            permit_of(client, schema, shared).analyse(parsed) if client else shared(Analyst).analyse(schema, parsed)
        )
    except SqlError:
        return None
    tables = [statement.target] if statement.target else statement.tables
    if len(tables) != 1 or statement.schema.views or not _is_plain(statement, table := tables[0]):
        return None
    if not (_is_lone_write(schema, statement) if statement.target else _is_repeatable(statement)):
        return None
    key = _inserted_key(statement, table) if statement.kind == "INSERT" else _named_key(statement)
    plan = KeyedPlan(statement, table, key) if key else None
    return plan if plan and plan.budget.value_bytes else None


def _has_subquery(parsed: Parsed) -> bool:
    if parsed.mentions["select"] > (parsed.verb == "SELECT"):
        return True
    return "in" in parsed.mentions and any(one.key == "in" and two.key != "(" for one, two in pairwise(parsed.words))


def _is_plain(statement: Statement, table: Table) -> bool:
    return (
        table.placement in (HASH, RANGE)
        and bool(table.key and table.partition)
        and locates(table, len(table.key))
        and table.lapses_at is None
        and table.ttl is None
        and not (statement.system_tables or statement.reads_schema or statement.reads_pragma)
        and not (rowids.may_name_rowid(table, statement.mentions) or reads_counts(statement))
    )


def _is_repeatable(query: Statement) -> bool:
    return not (query.reads_clock or any(map(query.parsed.calls, _CHANCE)))


def _is_lone_write(schema: Schema, statement: Statement) -> bool:
    """It keeps its key, and no index, trigger, foreign key or sequence has to hear of it."""
    plan = statement.derived(WritePlan)
    table = plan.target.table
    if plan.indexes or not plan.changed.isdisjoint(table.key) or (plan.is_insert and rowids.has_autoincrement(table)):
        return False
    return not Consequences(schema, changes_of(statement), Policy(enforces_keys=True)).exist


def _named_key(statement: Statement) -> list[Value] | None:
    if [len(select.sources) for select in statement.derived(bind).selects] != [1]:
        return None
    (access,) = statement.derived(accesses)
    key = access.reaches[0].only_key if access.is_point else None
    numbers = [number for each in key or () for number in (each.query.numbers if each.query else [each.number])]
    return key if max(numbers, default=0) <= len(statement.parameters.names) else None  # The clock comes after those.


def _inserted_key(statement: Statement, table: Table) -> list[Value] | None:
    if statement.reads or not (row := only_row(statement.parsed)):
        return None
    names = row.names or [fold(column.name) for column in table.columns if not column.generated]
    items, key = dict(zip(reversed(names), reversed(row.items), strict=True)), []  # Of a repeated name, the first.
    for place in table.key:
        match items.get(fold(table.columns[place].name)):
            case [word] if word.kind == "parameter":
                key.append(Value(statement.parameters.places[word.start][1]))
            case [word] if word.kind == "literal" or word.text[0] == "'":
                key.append(Value.of(Constant(word.text)))
            case _:
                return None
    return key
