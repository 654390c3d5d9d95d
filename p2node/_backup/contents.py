"""What a backup holds beside the user's tables, indexes, views and triggers. This is a stored format.

    p2_backup(name, value)                        `format`, `taken` (UTC), and a `gap` for each thing that it may lack
    p2_schema(type, name, tbl_name, sql, clause)  each object as the cluster declared it, and each table's placement
    p2_grants(table_name, client, privilege), p2_revoked(name)  as in the cluster
    p2_installed(name, file, text, includes, defines)  the rule files of all members, in order, if there are any; the
                                                  last two are JSON objects

The user's version, the application's id and the AUTOINCREMENT counters are where SQLite keeps them.

A LOCAL table has a last column `_node` and no constraints, since its keys are unique only on each node.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from dbops.syntax.schema_clock import without_clock
from dbops.syntax.statement import parse
from elements.errors import Error

FORMAT_VERSION = 1
OWN_TABLES = ABOUT, SCHEMA, GRANTS, REVOKED = "p2_backup", "p2_schema", "p2_grants", "p2_revoked"
INSTALLED = "p2_installed"
DECLARED = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql NOT NULL AND name != 'sqlite_sequence'"
HEADER_PRAGMAS = "user_version", "application_id"
CLASHES = "p2_clashes_"  # Before a table's name: salvaged rows whose unique values other rows have too.


class BackupError(Error):
    """A backup or a restore cannot go on."""


class Declaration(NamedTuple):
    type: str  # table, index, view or trigger
    name: str
    table: str
    sql: str
    clause: str = ""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_local(self) -> bool:
        return self.clause.startswith("LOCAL")

    @property
    def is_unique_index(self) -> bool:
        return parse(self.sql).creates == "unique index"


class Header(NamedTuple):
    user_version: int = 0
    application_id: int = 0
    sequences: Mapping[str, int] = {}  # The AUTOINCREMENT counters, by table.

    @classmethod
    def read(cls, query: Callable[[str], Iterable[Any]], declarations: Iterable[Declaration]) -> Self:
        """From a cluster or from a file."""
        version, application = (number for pragma in HEADER_PRAGMAS for (number,) in query(f"PRAGMA {pragma}"))
        counting = {each.name for each in declarations if each.type == "table" and parse(each.sql).has("autoincrement")}
        is_listed = list(query("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'"))
        rows = query("SELECT name, seq FROM sqlite_sequence") if is_listed else ()
        return cls(version, application, {name: last for name, last in rows if name in counting and type(last) is int})


class Access(NamedTuple):
    grants: Sequence[tuple[str, str, str]] = ()  # A table or view, a client and a privilege.
    revoked: Sequence[str] = ()

    @classmethod
    def read(cls, query: Callable[[str], Iterable[Any]]) -> Self:
        """From a cluster or from a backup."""
        grants = query(f"SELECT table_name, client, privilege FROM {GRANTS} ORDER BY 1, 2, 3")
        return cls(list(grants), [name for (name,) in query(f"SELECT name FROM {REVOKED} ORDER BY 1")])


def timeless(
    declarations: Iterable[Declaration], notes: list[str], is_broken: Callable[[str, str], bool] = lambda *_: False
) -> Iterator[Declaration]:
    """Without the clauses that read the clock, which a stored table may have and no new one can."""
    for each in declarations:
        sql, dropped = without_clock(each.sql, partial(is_broken, each.table))
        notes += [
            f"{each}: {clause} reads the clock or no longer holds, and is left out; the rows are kept"
            for clause in dropped
        ]
        if sql:
            yield each._replace(sql=sql)
