"""The indexes that a statement needs on gathered rows, so that none of its inner loops scans a table each time."""

from collections.abc import Iterable, Iterator
from typing import Any

import apsw

from dbops.model.schema import Table, fold, quote
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.expressions import links_between, ordered
from dbops.syntax import mirrors
from dbops.syntax.statement import parse
from elements.state.sqlite import readable_rows

_INDEXES = "SELECT rootpage, name, tbl_name, sql FROM sqlite_master WHERE type = 'index'"


def indexes_for(statement: Statement) -> list[str]:
    """As CREATE INDEX statements. Its target has its own already."""
    if statement.reads_schema or statement.reads_pragma:  # They would show.
        return []
    selects = statement.derived(bind).selects
    if sum(len(select.sources) for select in selects) == 1:
        return []
    bodies = dict.fromkeys([*_declared(statement), *_correlated(statement)])
    return [f"CREATE INDEX _p2_loop_{number} ON {body}" for number, body in enumerate(bodies)]


def _on(table: Table, terms: Iterable[tuple[str, str]]) -> str:
    return f"{quote(table.name)} ({', '.join(f'{quote(name)} COLLATE {quote(order)}' for name, order in terms)})"


def _rows(connection: apsw.Connection, sql: str, *values: str) -> list[Any]:
    return connection.execute(sql, values).fetchall()


def _declared(statement: Statement) -> Iterator[str]:
    """The user's own, where one SQLite would use them."""
    tables = {table.name: table for table in statement.tables if table is not statement.target}
    if "indexed" in statement.mentions or not any(table.indexes or table.lookups for table in tables.values()):
        return
    schema = statement.schema
    setup = [sql for table in schema.declared for sql in mirrors.exact(table, statement.names_node)]
    with mirrors.database([*setup, *mirrors.views_and_system_tables(schema, statement.system_tables)]) as copy:
        try:
            program = readable_rows(copy.execute(f"EXPLAIN {statement.sql}", statement.parameters.nulls()))
            roots = {row[3] for row in program if row and row[1] in ("OpenRead", "ReopenIdx")}
        except apsw.Error:
            return
        for root, name, owner, sql in _rows(copy, _INDEXES):
            if root not in roots or not (table := tables.get(owner)):
                continue
            terms = _rows(copy, "SELECT name, coll FROM pragma_index_xinfo(?) WHERE key", name)
            if sql and (parse(sql).has("where") or any(column is None for column, _ in terms)):
                yield from _with_expressions(statement, table, sql)
            elif [column for column, _ in terms] != [table.columns[at].name for at in table.key]:
                yield _on(table, terms)


def _with_expressions(statement: Statement, table: Table, sql: str) -> Iterator[str]:
    """Not if it names a column that is left NULL, on which an expression could fail."""
    parsed = parse(sql)
    if {at for at, each in enumerate(table.columns) if fold(each.name) in parsed.mentions} <= statement.reads[
        table.name
    ]:
        yield sql[next(word for word in parsed.words if word.key == "on").end :]


def _correlated(statement: Statement) -> Iterator[str]:
    """SQLite makes an index for a join by itself, but seldom for a subquery."""
    for select in statement.derived(bind).selects:
        for source in select.sources if (free := select.free) else ():
            columns = ordered({link.left for link in links_between(select.where, source.own, free)})
            if (table := source.table) and table.name in statement.reads and columns:
                places = [source.places[each] for each in columns]
                if min(places) >= 0 and max(places) < len(table.columns) and not {*table.key[:1]} & {*places}:
                    yield _on(table, ((each.label, each.collation) for each in columns))
