"""What a statement may do. Whatever would reach beyond the user's tables, or differ between nodes, is refused."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import apsw

from dbops.model.errors import SqlError, as_sql_error
from dbops.model.schema import Schema, Table, fold
from dbops.model.system_tables import COLUMNS
from dbops.syntax import pragma_functions
from dbops.syntax.mirrors import SEQUENCES
from dbops.syntax.pragmas import REFUSED_FUNCTIONS
from dbops.syntax.rowids import rowid_names
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings
from elements.state.sqlite import ERRORS, Prepared, prepare

SCHEMA_TABLE = "sqlite_master"

_TABLE_FUNCTIONS = frozenset(["json_each", "json_tree", "jsonb_each", "jsonb_tree", *pragma_functions.NAMES])
_SCHEMA_TABLES = SCHEMA_TABLE, "sqlite_schema", "sqlite_temp_master", "sqlite_temp_schema"
_REFUSED_TABLES = ("sqlite_", "pragma_", "dbstat")
_WRITES = {apsw.SQLITE_INSERT: "INSERT", apsw.SQLITE_UPDATE: "UPDATE", apsw.SQLITE_DELETE: "DELETE"}
_VIRTUAL_TABLE = "this virtual table is not supported"


def is_rowid(table: Table | None, column: str) -> bool:
    """For the names that an authorizer is given."""
    return column == "ROWID" and not (table and any(known.name == column for known in table.columns))


class Guard:
    def __init__(self, schema: Schema, connection: apsw.Connection) -> None:
        """`connection` holds an exact, empty copy of the schema, and caches no statements."""
        self._schema, self._connection = schema, connection
        self._refusal = ""
        self._writes: list[tuple[str, Table]] = []
        self._assigned: set[str] = set()
        self._may_set_sequence = False
        self.views: dict[str, None] = {}  # The names of those that the last statement reads, also through others.

    def _connect(self, functions: Iterable[str]) -> None:
        """The first use of each looks to an authorizer like a write to the schema."""
        self._connection.set_authorizer(None)
        for name in functions:
            with suppress(apsw.SQLError):
                prepare(self._connection, f"SELECT * FROM {name}")
        self._connection.set_authorizer(self._authorize)

    def check(
        self, parsed: Parsed, bindings: Bindings, mentions: Counter[str]
    ) -> tuple[Prepared, str, Table | None, frozenset[str]]:
        """Prepare the statement. Also returns its kind, the table that it writes, and the columns that it sets."""
        self._refusal, self._writes, self._assigned, self.views = "", [], set(), {}
        self._may_set_sequence = parsed.sets_sequence
        self._connect(name for name in _TABLE_FUNCTIONS if name in mentions)
        try:
            prepared = prepare(self._connection, parsed.sql, bindings)
        except apsw.NoMemError:
            raise
        except ERRORS as error:
            if self._refusal == _VIRTUAL_TABLE:
                names = [name for name in parsed.mentions if name not in _TABLE_FUNCTIONS]
                self._refusal += "".join(f": {name}" for name in names if name.startswith(_REFUSED_TABLES))
            raise SqlError(self._refusal, "NotSupportedError") if self._refusal else as_sql_error(error) from None
        except ValueError as error:
            raise SqlError(f"the statement cannot be read: {error}") from None
        kind, target = self._writes[0] if self._writes else ("SELECT", None)
        return prepared, kind, target, frozenset(self._assigned)

    def _authorize(self, action: int, first: str | None, second: str | None, _: str | None, within: str | None) -> int:
        if within and (view := self._schema.view(within)):
            self.views[view.name] = None
        if refusal := self._objection(action, first or "", second or ""):
            self._refusal = self._refusal or refusal
            return apsw.SQLITE_DENY
        return apsw.SQLITE_OK

    def _objection(self, action: int, first: str, second: str) -> str | None:
        if action in (apsw.SQLITE_SELECT, apsw.SQLITE_RECURSIVE):
            return None
        if action == apsw.SQLITE_FUNCTION:
            return f"{second}() is not supported" if fold(second) in REFUSED_FUNCTIONS else None
        if action == apsw.SQLITE_READ:
            return self._objection_to_column(first, second)
        if action not in _WRITES:
            return "this kind of statement is not supported"
        if table := self._schema.table(first):
            self._writes.append((_WRITES[action], table))
            if is_rowid(table, second):
                self._assigned.add(
                    fold(table.columns[table.key[0]].name) if table.has_integer_key else rowid_names(table)[0]
                )
            elif second:
                self._assigned.add(fold(second))
            return None
        if first == SEQUENCES and self._may_set_sequence:
            return None
        return _VIRTUAL_TABLE if first == SCHEMA_TABLE else f"table {first} may not be modified"

    def _objection_to_column(self, name: str, column: str) -> str | None:
        table = self._schema.table(name)
        if name in COLUMNS and is_rowid(table, column):
            return f"the system table {name} has no rowid"
        if table or name in (*COLUMNS, SEQUENCES) or fold(name) in _SCHEMA_TABLES or fold(name) in _TABLE_FUNCTIONS:
            return None
        return f"the table {name} is not supported" if fold(name).startswith(_REFUSED_TABLES) else None
