"""CREATE TABLE ... AS. The table is filled as a draft, so that it appears with all its rows or not at all."""

from dbops.ddl import changes
from dbops.executor import dml
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt, Build, Define, Done, Options, Refresh, Steps
from dbops.model.packing import pack, unpack
from dbops.model.schema import Table, quote
from dbops.planner.analysis import Statement
from dbops.planner.preparing import analyse
from dbops.syntax import mirrors
from dbops.syntax.statement import TableCopy
from dbops.syntax.text import Bindings, read
from elements.values import Fact, Row

NEW_TABLE = "db::newTable"  # With its CREATE TABLE, its name, and a query with bindings and options.
DOING = {"fill": "filling a new table"}


def run(attempt: Attempt, copy: TableCopy, bindings: Bindings) -> Steps[Done]:
    yield Refresh()
    schema, statement = attempt.catalog.schema, analyse(attempt, copy.query)
    if statement.kind != "SELECT":
        raise SqlError("CREATE TABLE ... AS takes a query", "OperationalError")
    statement.parameters.values(bindings)
    create = f"{quote(copy.name)}{_columns(statement)} {copy.placement}"
    if changes.create_table(schema, read(f"CREATE TABLE {'IF NOT EXISTS' * copy.may_exist} {create}")) is not schema:
        source = copy.query, pack(bindings), attempt.options
        yield Build(changes.new_draft(attempt), Fact(NEW_TABLE, (f"CREATE TABLE {create}", copy.name, source)))
    return Done()


def declare(attempt: Attempt, draft: str, sql: str, *_: object) -> Steps[bool]:
    yield Refresh()
    if not (schema := attempt.catalog.schema).table(draft):
        schema = changes.create_table(schema, read(sql))
        yield Define(schema.with_table(_renamed(schema.tables[-1], draft, attempt.now + attempt.timeout_s)))
    return True


def fill(attempt: Attempt, draft: str, _sql: str, _name: str, source: Row, _: None) -> Steps[None]:
    query, packed, options = source
    attempt.options = Options(*options)
    yield from dml.run(attempt, f"INSERT INTO {draft} {query}", [unpack(packed)])


def verify(*_: object) -> Steps[None]:
    """Such a table has no constraints."""
    yield from ()


def publish(attempt: Attempt, draft: str, sql: str, name: str, _: Row) -> Steps[None]:
    yield Refresh()
    schema = attempt.catalog.schema
    if (table := schema.table(draft)) is None:
        raise SqlError(f"the new table {name} lapsed before it was full; nothing changed", "Unavailable")
    changes.create_table(schema, read(sql))  # Its name may have been taken meanwhile.
    yield Define(schema.with_table(_renamed(table, name, lapses_at=None)))


def _renamed(table: Table, name: str, lapses_at: float | None) -> Table:
    """For one whose text is CREATE TABLE, a name and its columns."""
    sql = f"CREATE TABLE {quote(name)}{table.sql[read(table.sql).words[2].end :]}"
    return table._replace(name=name, sql=sql, lapses_at=lapses_at)


def _columns(statement: Statement) -> str:
    """In parentheses, with the names and types that SQLite gives them."""
    tables = [sql for table in statement.schema.declared for sql in mirrors.loose(table, statement.names_node)]
    create = f"CREATE TABLE _p2_new AS SELECT * FROM ({statement.sql}) LIMIT 0"
    with mirrors.database([*tables, *mirrors.views_and_system_tables(statement.schema)]) as connection, as_sql_errors():
        connection.execute(create, statement.parameters.nulls())
        ((sql,),) = connection.execute("SELECT sql FROM sqlite_master WHERE name = '_p2_new'")
    return str(sql[sql.index("(") :])
