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
from dbops.syntax.statement import TableCopy
from dbops.syntax.text import Bindings, read


def run(attempt: Attempt, copy: TableCopy, bindings: Bindings, scope: Scope) -> Steps[Done]:
    statement = analyse(attempt, copy.query)
    if statement.kind != "SELECT":
        raise SqlError("CREATE TABLE ... AS takes a query", "OperationalError")
    statement.parameters.values(bindings)
    create = f"CREATE TABLE {'IF NOT EXISTS' * copy.may_exist} {quote(copy.name)}{_columns(statement)} {copy.placement}"
    schema = yield from changes.planned(attempt, read(create))
    if schema.next_table_id > attempt.catalog.schema.next_table_id:
        yield Define(schema)
        insert = read(f"INSERT INTO {quote(copy.name)} {copy.query}")
        yield from scope.make_room(insert)
        yield from dml.run(attempt, insert, [bindings])
    return Done()


def _columns(statement: Statement) -> str:
    """In parentheses, with the names and types that SQLite gives them."""
    schema = involved(statement.schema, statement.mentions)
    tables = [sql for table in schema.declared for sql in mirrors.loose(table, statement.names_node)]
    create = f"CREATE TABLE _p2_new AS SELECT * FROM ({statement.sql}) LIMIT 0"
    with mirrors.database([*tables, *mirrors.views_and_system_tables(schema)]) as connection, as_sql_errors():
        connection.execute(create, statement.parameters.nulls())
        ((sql,),) = connection.execute("SELECT sql FROM sqlite_master WHERE name = '_p2_new'")
    return str(sql[sql.index("(") :])
