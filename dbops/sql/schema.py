"""The user's tables and views. A schema is part of the catalog, so its encoding is a stored format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

HASH, RANGE, REPLICATED, LOCAL = "hash", "range", "replicated", "local"
HIDDEN_KEY = "_p2_key"  # The name under which a scan sees the key of a table that declares none.

_FOLD = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


def fold(name: str) -> str:
    """SQLite ignores the case of ASCII letters only."""
    return name.translate(_FOLD)


def quote(name: str) -> str:
    """Backticks, because SQLite takes an unknown name in double quotes for a string."""
    return "`" + name.replace("`", "``") + "`"


class Column(NamedTuple):
    id: int  # Never reused or changed, so a fragment can add a column late and need not hear of a rename.
    name: str
    affinity: str  # INTEGER, REAL, NUMERIC, TEXT or BLOB
    collation: str = "BINARY"
    default: Any = None  # What the rows that are older than the column hold.
    generated: bool = False


class Table(NamedTuple):
    """A stored row is its columns in order, followed by an integer hidden key if `key` is empty."""

    id: int  # Never reused.
    name: str
    sql: str  # Its CREATE TABLE as one SQLite would keep it, without the placement.
    columns: tuple[Column, ...]
    key: tuple[int, ...]  # Positions in `columns`.
    placement: str = HASH
    partition: tuple[int, ...] = ()  # Positions in `columns`. Empty: the hidden key.
    replicas: int = 3
    fragments: int | None = None  # How many it starts with. None: one for each node, at most 8.
    max_nodes: int | None = None
    family: int = 0  # The id of the table whose fragments it shares: its own unless it is colocated.
    next_column_id: int = 0
    indexes: tuple[tuple[str, str], ...] = ()  # The name and the CREATE INDEX of each.
    has_integer_key: bool = False  # Its key is an INTEGER PRIMARY KEY: always an integer, and generated if left out.
    unique_ids: tuple[int, ...] = ()  # The ids of the columns in its UNIQUE constraints, besides the key.
    lapses_at: float | None = None  # Of a draft: when its maker will have given up.


class View(NamedTuple):
    name: str
    sql: str


@dataclass(frozen=True, eq=False)
class Schema:
    version: int = 0  # The catalog raises it by one at each change.
    tables: tuple[Table, ...] = ()
    views: tuple[View, ...] = ()
    next_table_id: int = 1

    @cached_property
    def _by_name(self) -> dict[str, Table]:
        return {fold(table.name): table for table in self.tables}

    @cached_property
    def published(self) -> tuple[Table, ...]:
        return tuple([table for table in self.tables if table.lapses_at is None])

    def table(self, name: str) -> Table | None:
        return self._by_name.get(fold(name))

    def to_plain(self) -> tuple[Any, ...]:
        return self.version, self.tables, self.views, self.next_table_id

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> Self:
        version, tables, views, next_table_id = plain
        tables = [Table(*table) for table in tables]
        tables = [table._replace(columns=tuple([Column(*column) for column in table.columns])) for table in tables]
        return cls(version, tuple(tables), tuple([View(*view) for view in views]), next_table_id)
