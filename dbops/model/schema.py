"""The user's tables and views. A schema is part of the catalog, so its encoding is a stored format."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

from dbops.model.names import fold as fold
from dbops.model.names import quote as quote
from dbops.model.packing import pack

HASH, RANGE, REPLICATED, LOCAL = "hash", "range", "replicated", "local"
NEVER = 0  # When a private table lapses: one that only the database itself uses.
PRIVILEGES = "SELECT", "INSERT", "UPDATE", "DELETE"
HIDDEN_KEY = "_p2_key"  # The name under which a scan sees the key of a table that declares none.

ROWID_NAMES = "rowid", "_rowid_", "oid"

NOT_UNIQUE = "UNIQUE constraint failed: "

Formula: TypeAlias = tuple[str | int, ...]  # The words of an expression, with each column as its id.


class Column(NamedTuple):
    id: int  # Never reused or changed, so a fragment can add a column late and need not hear of a rename.
    name: str
    affinity: str  # INTEGER, REAL, NUMERIC, TEXT or BLOB
    collation: str = "BINARY"
    default: Any = None  # What the rows that are older than the column hold.
    generated: bool = False


class Index(NamedTuple):
    """Several declarations that mean the same share one, unless it is *computed*: on expressions, or on some rows."""

    columns: tuple[int, ...]  # Their ids. Of a computed one, all that it reads.
    collations: tuple[str, ...]  # One for each term.
    is_unique: bool
    name: str = ""  # Only a computed one has it.
    entries: int = 0  # The id of the table that holds a global one. Any other is kept inside each fragment, or opaque.
    draft: str = ""  # Names its build, until that is over. Writes keep it then, but no query uses it.
    lapses_at: float = 0  # Only in format 1.
    terms: tuple[Formula, ...] = ()  # Of a computed one. Format 1 has none.
    condition: Formula = ()
    sorts_by_rowid: bool = False  # Equal values in a table without a key. In format 1, their positions come first.
    removals: int = 0  # Of a draft: the id of the table with the entries that writes have removed meanwhile.

    @property
    def meaning(self) -> tuple[Any, ...]:
        return (self.name,) if self.name else self[:3]

    @property
    def table_ids(self) -> list[int]:
        return [each for each in (self.entries, self.removals) if each]

    @property
    def is_opaque(self) -> bool:
        """Whether it is a unique one that is stored nowhere, so that only the whole table can check it."""
        return bool(self.name) and not self.entries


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
    lookups: tuple[Index, ...] = ()  # What those and its UNIQUE constraints come to.
    owner: int = 0  # If it holds the entries of an index: the id of the indexed table.
    lapses_at: float | None = None  # NEVER for a private table. A time only for a draft that format 1 has stored.
    ttl: int | None = None  # A row is deleted so many seconds after its time,
    ttl_column: int | None = None  # which is in the column with this id.
    grants: tuple[tuple[str, str], ...] = ()  # Each is a client's name and a privilege.
    triggers: tuple[tuple[str, str], ...] = ()  # The name and the CREATE TRIGGER of each, the oldest first.
    sequence: tuple[int, int] = (0, 0)  # How often its row in sqlite_sequence has been set, and to what.

    @property
    def global_indexes(self) -> list[Index]:
        return [index for index in self.lookups if index.entries]

    def places(self, index: Index) -> list[int]:
        ids = [column.id for column in self.columns]
        return [ids.index(each) for each in index.columns]

    def terms(self, index: Index) -> list[str]:
        """In SQL, as is its `condition`."""
        return list(map(self.spelt, index.terms or [(each,) for each in index.columns]))

    def condition(self, index: Index) -> str:
        return self.spelt(index.condition)

    def spelt(self, formula: Formula, prefix: str = "") -> str:
        names = {column.id: prefix + quote(column.name) for column in self.columns}
        return " ".join([names[piece] if isinstance(piece, int) else piece for piece in formula])

    def clash(self, index: Index) -> str:
        """SQLite's message for two rows that are equal in a unique index."""
        names = {quote(column.name): f"{self.name}.{column.name}" for column in self.columns}
        if (terms := self.terms(index)) and set(terms) <= names.keys():
            return NOT_UNIQUE + ", ".join(names[term] for term in terms)
        return NOT_UNIQUE + "index '{}'".format(index.name.replace("'", "''"))


class View(NamedTuple):
    name: str
    sql: str
    grants: tuple[tuple[str, str], ...] = ()
    triggers: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, eq=False)
class Schema:
    version: int = 0  # The catalog raises it by one at each change.
    tables: tuple[Table, ...] = ()
    views: tuple[View, ...] = ()
    next_table_id: int = 1
    revoked: tuple[str, ...] = ()  # The names on certificates that no node accepts.
    installed: tuple[tuple[str, bytes], ...] = ()  # The rule files that every node runs, by name.
    user_version: int = 0
    application_id: int = 0

    @cached_property
    def _by_name(self) -> dict[str, Table]:
        return {fold(table.name): table for table in self.declared}

    @cached_property
    def by_id(self) -> dict[int, Table]:
        return {table.id: table for table in self.tables}

    @cached_property
    def declared(self) -> tuple[Table, ...]:
        """Those that SQL can name."""
        return tuple([table for table in self.tables if not table.owner])

    @cached_property
    def published(self) -> tuple[Table, ...]:
        return tuple([table for table in self.declared if table.lapses_at is None])

    @property
    def grantees(self) -> set[str]:
        objects: list[Table | View] = [*self.tables, *self.views]
        return {client for each in objects for client, _ in each.grants}

    def readable_by(self, client: str) -> set[int | str]:
        """The ids of tables and the names of views."""
        grant = client, "SELECT"
        tables = [table.id for table in self.tables if grant in table.grants]
        return {*tables, *(fold(view.name) for view in self.views if grant in view.grants)}

    @property
    def triggers(self) -> list[str]:
        """The CREATE TRIGGER of each. They need the tables and views to be there."""
        objects: list[Table | View] = [*self.tables, *self.views]
        return [sql for each in objects for _, sql in each.triggers]

    @cached_property
    def _views_by_name(self) -> dict[str, View]:
        return {fold(view.name): view for view in self.views}

    def view(self, name: str) -> View | None:
        return self._views_by_name.get(fold(name))

    def table(self, name: str) -> Table | None:
        return self._by_name.get(fold(name))

    def with_table(self, table: Table) -> Self:
        """In place of the one with its id."""
        return replace(self, tables=tuple([table if each.id == table.id else each for each in self.tables]))

    def contents(self, families: Collection[int]) -> str:
        """What the fragments of these families hold, for a message."""
        tables = [table for table in self.tables if table.family in families]
        names = [table.name for table in tables if table.lapses_at != NEVER]
        return ", ".join(names + ["batch runs"] * (len(names) < len(tables)))

    def to_plain(self) -> tuple[Any, ...]:
        return tuple([getattr(self, each.name) for each in fields(self)])

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> Self:
        version, tables, views, *rest = plain
        tables = [Table(*table) for table in tables]
        tables = [table._replace(columns=tuple([Column(*column) for column in table.columns])) for table in tables]
        tables = [table._replace(lookups=tuple([Index(*index) for index in table.lookups])) for table in tables]
        return cls(version, tuple(tables), tuple([View(*view) for view in views]), *rest)


def alone(table: Table) -> bytes:
    """A packed schema with nothing else, for a request that must carry the table."""
    return pack(Schema(tables=(table._replace(triggers=()),)).to_plain())


def all_equal(columns: Sequence[str]) -> str:
    """The condition that each equals a parameter. A chain of ANDs could be nested beyond SQLite's limit."""
    return f"({', '.join(columns)}) = ({', '.join('?' * len(columns))})" if columns else "1"
