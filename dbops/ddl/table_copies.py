"""CREATE TABLE ... AS: a new table, and an INSERT in the same transaction."""

from dbops.ddl import changes
from dbops.executor import dml
from dbops.executor.scope import Scope
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt, Define, Done, Steps
from dbops.model.schema import quote
from dbops.planner.analysis import Statement
from dbops.planner.preparing import analyse
from dbops.syntax import mirrors
from dbops.syntax.parts import involved
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings, read


def run(attempt: Attempt, parsed: Parsed, bindings: Bindings, scope: Scope) -> Steps[Done]:
    copy, first_new = parsed.table_copy, attempt.catalog.schema.next_table_id
    assert copy
    head = parsed.sql[: parsed.words[-1].end].removesuffix(copy.query)[: -len("as")].removesuffix(copy.placement)
    if (yield from changes.planned(attempt, read(f"{head} (c)"))).next_table_id == first_new:
        return Done()  # As in SQLite, the name is judged before the query.
    statement = analyse(attempt, copy.query)
    if statement.kind != "SELECT":
        raise SqlError("CREATE TABLE ... AS takes a query", "OperationalError")
    statement.parameters.values(bindings)
    yield Define((yield from changes.planned(attempt, read(f"{_declaration(copy.name, statement)} {copy.placement}"))))
    insert = read(f"INSERT INTO {quote(copy.name)} {copy.query}")
    yield from scope.make_room(insert)
    yield from dml.run(attempt, insert, [bindings])
    return Done()


def _declaration(name: str, statement: Statement) -> str:
    """With the names and types that SQLite gives the columns."""
    schema = involved(statement.schema, statement.mentions)
    tables = [sql for table in schema.declared for sql in mirrors.loose(table, statement.names_node)]
    create = f"CREATE TABLE {quote(name)} AS SELECT * FROM ({statement.sql}) LIMIT 0"
    with mirrors.database([*tables, *mirrors.views_and_system_tables(schema)]) as connection, as_sql_errors():
        connection.execute(create, statement.parameters.nulls())
        return str(connection.execute("SELECT sql FROM sqlite_master WHERE name = ?", (name,)).get)
