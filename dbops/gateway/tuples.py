"""The data tuples. Each is checked, and then runs as the SQL that means the same."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from dbops.ddl import statements as ddl
from dbops.executor import dml, reads, selects
from dbops.executor.operators import check_size, mapped_scan
from dbops.gateway import statements
from dbops.model.clients import STRATEGIES
from dbops.model.errors import SqlError
from dbops.model.needs import MAX_CHANGE_BYTES, Attempt, Done, Fetch, Options, Refresh, Rows, Steps
from dbops.model.packing import pack
from dbops.model.requests import Asker, request
from dbops.model.schema import LOCAL, fold, quote
from dbops.planner.accesses import Access, accesses
from dbops.planner.analysis import Statement
from dbops.planner.preparing import analyse, with_refresh
from dbops.storage.scans import ShareOf
from dbops.storage.spool import Spool
from dbops.syntax import mirrors
from dbops.syntax.text import check_text, read
from elements.codec import decode
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value, brief

_KEY_BYTES = 10  # What a hidden key adds to a row.
_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
_AGGREGATES = {name: name + "({})" for name in ("count", "sum", "avg", "min", "max")} | {
    "countdistinct": "count(DISTINCT {})"
}


@element
def DataTuples(context: Context, event: Fact) -> Iterator[Row]:
    """A data tuple -> offered(@N, Client, Id, Request), unless it has a strategy that a user's rule tests for."""
    node, client, request_id, *fields = event.fields
    is_known = event.name not in STRATEGIES or fields[-1] in STRATEGIES[event.name]
    if is_known or not context.is_tested_for(event.name, fields[-1], outside=("db",)):
        yield node, client, request_id, Fact(event.name, tuple(fields))


class _Relation:
    """A table, a view or a system table, as a request names it."""

    def __init__(self, attempt: Attempt, name: Value) -> None:
        self.name = _name(name)
        self.table = attempt.catalog.schema.table(name)
        if self.table and not attempt.client:  # Even the names of the columns need a grant.
            self.columns = [column.name for column in self.table.columns]
        else:
            self.columns = analyse(attempt, f"SELECT * FROM {quote(name)}").result_names

    def column(self, field: Value) -> str:
        if type(field) is int:
            if 1 <= field <= len(self.columns):
                return self.columns[field - 1]
            raise SqlError(f"no such column: {brief(field)}; {self.name} has positions 1 to {len(self.columns)}")
        if not isinstance(field, str):
            raise SqlError(f"a field is a column's name or its position, not {brief(field)}")
        for column in [*self.columns, *([mirrors.NODE] if self.table and mirrors.gains_node(self.table) else [])]:
            if fold(column) == fold(field):
                return column
        raise SqlError(f"no such column: {brief(field)}; {self.name} has {', '.join(self.columns)}")

    def conditions(self, where: Value) -> tuple[list[str], list[Any]]:
        texts, values = [], []
        for condition in _list(where, "Where"):
            if not isinstance(condition, tuple) or len(condition) != 3:
                raise SqlError(f"a condition is [field, op, value], not {brief(condition)}")
            field, operator, value = condition
            values.append(_sql_value(value))
            texts.append(f"{quote(self.column(field))} {_choice(operator, _OPERATORS, 'operator')} ?{len(values)}")
        return texts, values


@request("insertData", "insertData {0}", Asker.RULES)
def _insert(attempt: Attempt, name: Value, rows: Value) -> Steps[Done]:
    _name(name)
    width = _width(_list(rows, "Rows"))
    table = attempt.catalog.schema.table(name)
    if not table or (rows and width != sum(not column.generated for column in table.columns)):
        yield Refresh()
    if not attempt.catalog.schema.table(name):
        if not rows:
            raise SqlError(f"no such table: {name}, and no row to tell its columns from")
        if len(pack(rows)) + _KEY_BYTES * len(rows) > MAX_CHANGE_BYTES:
            raise SqlError(f"the rows are over the limit of {MAX_CHANGE_BYTES >> 20} MiB for one request", "DataError")
        columns = ", ".join(f"c{at + 1}" for at in range(width))
        yield from ddl.run(attempt, read(f"CREATE TABLE IF NOT EXISTS {quote(name)} ({columns}) LOCAL"))
    if not rows:
        return Done(changed=0)
    return (yield from dml.run(attempt, f"INSERT INTO {quote(name)} VALUES ({', '.join('?' * width)})", rows, True))


def _width(rows: tuple[Value, ...]) -> int:
    """Check them all, before a table is made for them."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, tuple) or not row:
            raise SqlError(f"row {number} is not a list of values: {brief(row)}")
        if len(row) != len(rows[0]):
            raise SqlError(f"ragged rows: row 1 has {len(rows[0])} values, and row {number} has {len(row)}")
        try:
            for value in row:
                _sql_value(value)
        except SqlError as error:
            raise SqlError(f"row {number}: {error}", error.kind) from None
    return len(rows[0]) if rows else 0


def _selection(attempt: Attempt, name: Value, where: Value) -> tuple[Statement, list[Any]]:
    relation = _Relation(attempt, name)
    conditions, values = relation.conditions(where)
    select = f"SELECT {', '.join(map(quote, relation.columns))} FROM {quote(name)}"
    return analyse(attempt, select + (f" WHERE {' AND '.join(conditions)}" if conditions else "")), values


@request("queryData", "queryData {0}", Asker.RULES)
def _query(attempt: Attempt, name: Value, where: Value) -> Steps[Done]:
    statement, values = yield from with_refresh(lambda: _selection(attempt, name, where))
    return (yield from selects.run(attempt, statement, values))


def _stored(attempt: Attempt, name: Value, where: Value) -> Steps[tuple[Access, list[Any]]]:
    statement, values = yield from with_refresh(lambda: _selection(attempt, name, where))
    if not (table := attempt.catalog.schema.table(name)):
        raise SqlError(f"{name} is not a stored table, so no node has a share of it")
    attempt.is_query = True
    return replace(statement.derived(accesses)[0], columns=range(len(table.columns))), values


@request("scanLocal", "scanLocal {0}", Asker.RULES)
def _scan_local(attempt: Attempt, name: Value, where: Value) -> Steps[Done]:
    """Every fragment is asked, since only its confirmed leader knows whose share it is."""
    access, values = yield from _stored(attempt, name, where)
    spool, scan = Spool(), ShareOf(reads.scan_of(access, [values]), attempt.address)
    yield Fetch([read._replace(scan=scan) for read in reads.scans(attempt, access, [values], spool.add)], is_last=True)
    yield from spool.stream(access.names)
    return Done()


@request("mapData", "mapData {0}", Asker.RULES)
def _map(attempt: Attempt, name: Value, where: Value, operator: Value, arguments: Value) -> Steps[Done]:
    if not isinstance(operator, str):
        raise SqlError(f"Operator must be a string, not {brief(operator)}")
    check_text(operator)
    access, values = yield from _stored(attempt, name, where)
    spool, scan = Spool(), mapped_scan(reads.scan_of(access, [values]), operator, arguments)

    def take(answers: bytes) -> None:
        check_size(spool.size_bytes + len(answers), "the answers")
        spool.add(answers)

    if access.table.placement == LOCAL:
        attempt.options = attempt.options.without_misses()
        yield from reads.ask(attempt, reads.survey(attempt, access, [values], take)._replace(scan=scan))
    else:
        scans = reads.scans(attempt, access, [values], take)
        yield Fetch([read._replace(scan=scan, is_small=False) for read in scans], is_last=True)
    yield Rows([value for answers in spool.batches() for value in decode(answers)])
    return Done()


@request("aggregateData", "aggregateData {0}", Asker.RULES)
def _aggregate(attempt: Attempt, name: Value, key: Value, fields: Value, kinds: Value, strategy: Value) -> Steps[Done]:
    _choice(strategy, STRATEGIES["aggregateData"], "strategy")
    _same_lengths(AggFields=fields, AggTypes=kinds)
    if not _list(key, "GroupKey") and not fields:
        raise SqlError("GroupKey and AggFields are both empty")
    for field, kind in zip(fields, kinds, strict=True):
        if _choice(kind, _AGGREGATES, "aggregate") != "count" and field == "*":
            raise SqlError(f'the field "*" goes only with count, not with {kind}')

    def translate() -> str:
        relation = _Relation(attempt, name)
        groups = [quote(relation.column(field)) for field in key]
        arguments = ["*" if field == "*" else quote(relation.column(field)) for field in fields]
        results = [*groups, *(_AGGREGATES[kind].format(text) for kind, text in zip(kinds, arguments, strict=True))]
        return f"SELECT {', '.join(results)} FROM {quote(name)}" + (f" GROUP BY {', '.join(groups)}" if groups else "")

    return (yield from _forced(attempt, strategy, (yield from with_refresh(translate))))


def _forced(attempt: Attempt, strategy: str, sql: str) -> Steps[Done]:
    attempt.options = Options(strategy)
    return (yield from selects.run(attempt, analyse(attempt, sql), ()))


@request("joinStart", "joinStart {0}", Asker.RULES)
def _join(
    attempt: Attempt,
    left_name: Value,
    right_name: Value,
    left_fields: Value,
    right_fields: Value,
    operators: Value,
    strategy: Value,
) -> Steps[Done]:
    _choice(strategy, STRATEGIES["joinStart"], "strategy")
    _same_lengths(LFields=left_fields, RFields=right_fields, JoinTypes=operators)
    for operator in operators:
        _choice(operator, _OPERATORS, "operator")

    def translate() -> str:
        left, right = _Relation(attempt, left_name), _Relation(attempt, right_name)
        terms = zip(map(left.column, left_fields), operators, map(right.column, right_fields), strict=True)
        condition = " AND ".join(f"l.{quote(one)} {sign} r.{quote(other)}" for one, sign, other in terms) or "1"
        results = [*(f"l.{quote(name)}" for name in left.columns), *(f"r.{quote(name)}" for name in right.columns)]
        return f"SELECT {', '.join(results)} FROM {quote(left_name)} AS l JOIN {quote(right_name)} AS r ON {condition}"

    return (yield from _forced(attempt, strategy, (yield from with_refresh(translate))))


@request("sql", "{0}", Asker.RULES)
def _sql(attempt: Attempt, text: Value, parameters: Value) -> Steps[Done]:
    if not isinstance(text, str):
        raise SqlError(f"Text must be a string, not {brief(text)}")
    values = [_sql_value(value) for value in _list(parameters, "Params")]
    return (yield from statements.run(attempt, text, [values], False))


def _name(value: Value) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise SqlError(f"{brief(value)} is not a table's name")
    check_text(value)
    return value


def _list(value: Value, field: str) -> tuple[Value, ...]:
    if not isinstance(value, tuple):
        raise SqlError(f"{field} must be a list, not {brief(value)}")
    return value


def _same_lengths(**lists: Value) -> None:
    if len({len(_list(value, field)) for field, value in lists.items()}) > 1:
        raise SqlError(f"{' and '.join(lists)} must have the same length")


def _choice(value: Value, known: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in known:
        raise SqlError(f"no such {what}: {brief(value)}; there are {', '.join(known)}")
    return value


def _sql_value(value: Value) -> Any:
    if isinstance(value, int):
        if -(2**63) <= value < 2**63:
            return int(value)
        raise SqlError(f"SQL cannot hold {brief(value)}: its integers have 64 bits", "DataError")
    if isinstance(value, str):
        if not value.isascii():
            check_text(value)
    elif not (value is None or isinstance(value, bytes) or (isinstance(value, float) and value == value)):
        raise SqlError(f"SQL cannot hold {brief(value)}: it has null, numbers, strings and bytes", "DataError")
    return value
