"""CREATE TABLE ... AS. The table is filled as a draft, so that it appears with all its rows or not at all."""

from contextlib import closing

import apsw

from dbops.ddl import changes as ddl
from dbops.model.clients import require_admin
from dbops.model.errors import SqlError, as_sql_error
from dbops.model.needs import Attempt, Done, Nested, Refresh, Steps
from dbops.model.packing import pack
from dbops.model.schema import quote
from dbops.planner.analysis import Statement, analyse
from dbops.syntax import mirrors
from dbops.syntax.statement import TableCopy
from dbops.syntax.text import Bindings, read


def parse(sql: str) -> TableCopy | None:
    return read(sql).table_copy


def run(attempt: Attempt, copy: TableCopy, bindings: Bindings) -> Steps[Done]:
    require_admin(attempt.client, "changing the schema")
    yield Refresh()
    schema, statement = attempt.catalog.schema, analyse(attempt, copy.query)
    if statement.kind != "SELECT":
        raise SqlError("CREATE TABLE ... AS takes a query", "OperationalError")
    statement.parameters.values(bindings)
    create = f"{quote(copy.name)}{_columns(statement)} {copy.placement}"
    wanted = read(f"CREATE TABLE {'IF NOT EXISTS' * copy.may_exist} {create}")
    if ddl.checked(lambda: ddl.create_table(schema, wanted)) is schema:
        return Done()
    draft = ddl.new_draft(attempt)

    def fill() -> Steps[None]:
        yield Nested(("nested", ("create", [draft, f"CREATE TABLE {create}"])))
        yield Nested(("nested", ("fill", [f"INSERT INTO {draft} {copy.query}", pack(bindings), attempt.options])))

    yield from ddl.filled(draft, fill())
    yield Nested(("nested", ("publish", [draft, copy.name, f"CREATE TABLE {create}"])))
    return Done()


def _columns(statement: Statement) -> str:
    """In parentheses, with the names and types that SQLite gives them."""
    with closing(apsw.Connection(":memory:")) as connection:
        for table in statement.schema.declared:
            connection.execute(*mirrors.loose(table, statement.names_node))
        for sql in mirrors.views_and_system_tables(statement.schema):
            connection.execute(sql)
        try:
            connection.execute(
                f"CREATE TABLE _p2_new AS SELECT * FROM ({statement.sql}) LIMIT 0", statement.parameters.nulls()
            )
        except apsw.Error as error:
            raise as_sql_error(error) from None
        ((sql,),) = connection.execute("SELECT sql FROM sqlite_master WHERE name = '_p2_new'")
    return str(sql[sql.index("(") :])
