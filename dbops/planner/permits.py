"""Checks a restricted client's statement, by preparing it against a schema with only what the client was granted.

A view is a plain table there. So SQLite itself decides which objects the text names, and the tables behind a view do
not count. But SQLite drops a dead term such as `0 AND (SELECT ...)` unread, while a plan may run it. So the names that
the planner finds are checked too.
"""

from collections import OrderedDict
from collections.abc import Iterable

from dbops.model.errors import SqlError
from dbops.model.schema import Schema, Table, View, fold
from dbops.planner.analysis import Analyst, Statement
from dbops.planner.binder import bind
from dbops.planner.view_writes import analysed, stand_in
from dbops.syntax.statement import Parsed, parse

_MAX_CLIENTS = 64
_UNKNOWN = "no such table: "


class Permit:
    """One client's, for one schema."""

    def __init__(self, client: str, schema: Schema, analyst: Analyst) -> None:
        self.client, self.schema = client, schema
        self._analyst, self._own_analyst = analyst, Analyst()
        objects: list[Table | View] = [*schema.published, *schema.views]
        self._held = {fold(each.name): {p for who, p in each.grants if who == client} for each in objects}
        tables = [table for table in schema.published if self._held[fold(table.name)]]
        views = [view for view in schema.views if self._held[fold(view.name)]]
        stand_ins = [self._stand_in(view, schema.next_table_id + at) for at, view in enumerate(views)]
        self.own_schema = Schema(schema.version, (*tables, *filter(None, stand_ins)))

    def _stand_in(self, view: View, table_id: int) -> Table | None:
        try:
            return stand_in(self._analyst, self.schema, view, table_id)
        except SqlError:  # Its table has been dropped.
            return None

    def analyse(self, sql: Parsed | str) -> Statement:
        """The statement to run. Raises SqlError unless the client may."""
        try:
            own = self._own_analyst.analyse(self.own_schema, sql)
        except SqlError as error:
            name = str(error).removeprefix(_UNKNOWN).removeprefix("main.")
            if str(error).startswith(_UNKNOWN) and self._held.get(fold(name)) == set():
                raise SqlError(f"permission denied: {self.client} has no grant on {name}") from None
            raise
        if own.system_tables:
            raise SqlError(f"permission denied: {self.client} may not read the system table {own.system_tables[0]}")
        if own.reads_schema or own.reads_pragma:
            if own.reads or own.target or _named(own):
                raise SqlError(f"permission denied: {self.client} may read the schema only in a query of its own")
            return own
        for name, privilege in own.derived(_wanted):
            self._require(name, privilege)
        statement = analysed(self._analyst, self.schema, sql)
        for name in _named(statement):
            self._require(name, "SELECT")
        return statement

    def check_explain(self, statement: Statement) -> None:
        """A plan shows what is behind a view."""
        for table in [*statement.tables, *statement.derived(bind).tables]:
            self._require(table.name, "SELECT")

    def check_replacing(self, names: Iterable[str]) -> None:
        """A statement's OR REPLACE passes on to the statements of its triggers, whose author did not ask for it."""
        for name in names:
            self._require(name, "DELETE")

    def _require(self, name: str, privilege: str) -> None:
        if privilege not in self._held.get(fold(name), ()):
            raise SqlError(f"permission denied: {self.client} has no {privilege} grant on {name}")


def _named(statement: Statement) -> list[str]:
    """Only after FROM or IN can a text name a table to read. So a load's long INSERT need not be bound."""
    return statement.derived(bind).named if "from" in statement.mentions or "in" in statement.mentions else []


def _wanted(statement: Statement) -> list[tuple[str, str]]:
    """Whatever can show a stored row needs SELECT, and whatever can remove one needs DELETE."""
    wanted = [(name, "SELECT") for name in statement.reads]
    if not statement.target:
        return wanted
    parsed, privileges = statement.parsed, [statement.kind]
    if parsed.is_upsert:
        privileges += ["UPDATE", "SELECT"]
    if parsed.has("returning"):
        privileges.append("SELECT")
    if statement.kind != "DELETE" and _replaces(parsed, statement.target):
        privileges.append("DELETE")
    return [(statement.target.name, privilege) for privilege in privileges] + wanted


def _replaces(parsed: Parsed, target: Table) -> bool:
    """Whether a conflict removes the older row. The statement's word on that overrides the table's."""
    if parsed.on_conflict:
        return parsed.on_conflict == "replace"
    declared = [word.key for word in parse(target.sql).words]
    return any(
        declared[at + 1 : at + 4] == ["on", "conflict", "replace"] for at, key in enumerate(declared) if key != "null"
    )


class Permits(OrderedDict[str, Permit]):
    """A node's, for the clients that it has served last."""

    def of(self, client: str, schema: Schema, analyst: Analyst) -> Permit:
        if client not in self or self[client].schema is not schema:
            self[client] = Permit(client, schema, analyst)
        self.move_to_end(client)
        if len(self) > _MAX_CLIENTS:
            self.popitem(last=False)
        return self[client]
