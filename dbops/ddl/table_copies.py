"""CREATE TABLE ... AS. The table is filled as a draft, so that it appears with all its rows or not at all."""

from contextlib import closing
from typing import NamedTuple

import apsw

from dbops.ddl import changes as ddl
from dbops.model.clients import require_admin
from dbops.model.errors import SqlError, as_sql_error
from dbops.model.needs import Attempt, Done, Nested, Refresh, Steps
from dbops.model.packing import pack
from dbops.model.schema import quote
from dbops.planner.analysis import Statement, analyse
from dbops.syntax import mirrors
from dbops.syntax.text import Bindings
from dbops.syntax.words import split_words


class Copy(NamedTuple):
    name: str
    may_exist: bool
    placement: str
    query: str


def parse(sql: str) -> Copy | None:
    words = split_words(sql)
    end = next((at for at, word in enumerate(words[:-1]) if word.key == "as" and not word.depth), 0)
    if [word.key for word in words[:2]] != ["create", "table"] or end < 3:
        return None
    may_exist = [word.key for word in words[2:5]] == ["if", "not", "exists"]
    at = 2 + 3 * may_exist
    at += 2 * (words[at].key == "main" and words[at + 1].key == ".")
    return Copy(words[at].name, may_exist, sql[words[at].end : words[end].start], sql[words[end].end : words[-1].end])


def run(attempt: Attempt, copy: Copy, bindings: Bindings) -> Steps[Done]:
    require_admin(attempt.client, "changing the schema")
    yield Refresh()
    schema, statement = attempt.catalog.schema, analyse(attempt, copy.query)
    if statement.kind != "SELECT":
        raise SqlError("CREATE TABLE ... AS takes a query", "OperationalError")
    statement.parameters.values(bindings)
    create = f"{quote(copy.name)}{_columns(statement)} {copy.placement}"
    if (
        ddl.checked(lambda: ddl.create_table(schema, f"CREATE TABLE {'IF NOT EXISTS' * copy.may_exist} {create}"))
        is schema
    ):
        return Done()
    draft = ddl.new_draft(attempt)

    def fill() -> Steps[None]:
        yield Nested(("create", [draft, f"CREATE TABLE {create}"]))
        yield Nested(("fill", [f"INSERT INTO {draft} {copy.query}", pack(bindings), attempt.options]))

    yield from ddl.filled(draft, fill())
    yield Nested(("publish", [draft, copy.name, f"CREATE TABLE {create}"]))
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
