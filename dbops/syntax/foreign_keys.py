"""A schema's foreign keys, as SQLite reads them from its tables' definitions."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from dbops.model.errors import SqlError
from dbops.model.schema import LOCAL, Schema, Table, fold
from dbops.syntax import mirrors
from dbops.syntax.definitions import declared_key
from dbops.syntax.words import split_words

VIOLATION = "FOREIGN KEY constraint failed"

# In a definition's words, with one blank after each, and ? for any that is quoted.
_CLAUSES = re.compile(
    r"(?<![^ ])(?:(?:foreign key \( [^)]+\) )?(references) [^ ]+ (?:\( [^)]+\) )?"
    r"(?:on (?:delete|update|insert) (?:set |no )?[^ ]+ |match [^ ]+ )*|(?:not )?deferrable (?:initially [^ ]+ )?)"
)

KeyId: TypeAlias = tuple[int, ...]  # The ids of a child table and of its columns, which no rename changes.


class _Declared(NamedTuple):
    number: int  # As in PRAGMA foreign_key_list.
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]  # None are named if it means the primary key.
    on_update: str
    on_delete: str
    is_deferred: bool


class _Clause(NamedTuple):
    number: int  # Of its key.
    start: int
    end: int
    is_deferred: bool


class ForeignKey(NamedTuple):
    child: Table
    places: tuple[int, ...]  # Positions in the child's columns.
    parent: Table | None  # None while there is no such table.
    parent_places: tuple[int, ...]  # Empty unless they are a key of the parent: SQLite's "foreign key mismatch".
    declared: _Declared

    @property
    def id(self) -> KeyId:
        return self.child.id, *[self.child.columns[at].id for at in self.places]

    @property
    def is_to_itself(self) -> bool:
        return self.parent is self.child


def keys_from(schema: Schema, table: Table) -> list[ForeignKey]:
    """Those of which it is the child."""
    return _links(schema)[0].get(table.id, [])


def keys_to(schema: Schema, table: Table) -> list[ForeignKey]:
    return _links(schema)[1].get(table.id, [])


def parents_of(schema: Schema, table: Table) -> list[Table]:
    return [key.parent for key in keys_from(schema, table) if key.parent]


def refuse_local(old: Schema, new: Schema) -> None:
    """Only a new link is refused, so that a stored schema which has one can still be changed."""
    known = {key.id for key in _local_keys(old)}
    for key in _local_keys(new):
        if key.id not in known:
            raise _unenforceable(key)


@lru_cache(maxsize=4)
def enforceable(schema: Schema) -> Schema:
    """For a scratch database with the keys on, where SQLite would check those on LOCAL tables too."""
    for child in dict.fromkeys(key.child for key in _local_keys(schema)):
        numbers = [key.declared.number for key in declared_by(schema, child) if _is_local(key)]
        schema = schema.with_table(child._replace(sql=_without(child.sql, numbers)))
    return schema


def _without(sql: str, numbers: Collection[int]) -> str:
    """A constraint takes the place of each clause, since a name or a comma may stand before it."""
    for clause in reversed(_clauses(sql)):
        if clause.number in numbers:
            sql = f"{sql[: clause.start]} CHECK (1) {sql[clause.end :]}"
    return sql


def _is_local(key: ForeignKey) -> bool:
    return key.child.placement == LOCAL or bool(key.parent and key.parent.placement == LOCAL)


def _unenforceable(key: ForeignKey) -> SqlError:
    local = key.child if key.child.placement == LOCAL else key.parent
    assert local
    return SqlError(
        f"the foreign key from {key.child.name} to {key.declared.parent} cannot be enforced, "
        f"since {local.name} is a LOCAL table, whose rows each node writes alone",
        "NotSupportedError",
    )


def _local_keys(schema: Schema) -> Iterator[ForeignKey]:
    return (key for table in schema.published for key in declared_by(schema, table) if _is_local(key))


@lru_cache(maxsize=16)
def _links(schema: Schema) -> tuple[dict[int, list[ForeignKey]], dict[int, list[ForeignKey]]]:
    """By the ids of child and of parent. A key on a LOCAL table, as a restored schema may have, is left out."""
    by_child: dict[int, list[ForeignKey]] = {}
    by_parent: dict[int, list[ForeignKey]] = {}
    for table in schema.declared:
        for key in declared_by(schema, table):
            if not _is_local(key):
                by_child.setdefault(table.id, []).append(key)
                if key.parent:
                    by_parent.setdefault(key.parent.id, []).append(key)
    return by_child, by_parent


def declared_by(schema: Schema, table: Table) -> Iterator[ForeignKey]:
    """Also those that are not enforced."""
    for declared in _declared(table.name, table.sql) if "references" in table.sql.lower() else ():
        parent = schema.table(declared.parent)
        parent_places = _parent_key(parent, declared) if parent else ()
        yield ForeignKey(table, _places(table, declared.columns), parent, parent_places, declared)


def _places(table: Table, names: tuple[str, ...]) -> tuple[int, ...]:
    known = [fold(column.name) for column in table.columns]
    return tuple([known.index(fold(name)) for name in names if fold(name) in known])


def _parent_key(parent: Table, declared: _Declared) -> tuple[int, ...]:
    places = _places(parent, declared.parent_columns) if declared.parent_columns else declared_key(parent)
    unique = [
        parent.places(index)
        for index in parent.lookups
        if index.is_unique and not index.name
        if index.collations == tuple([parent.columns[at].collation for at in parent.places(index)])
    ]
    is_key = len(places) == len(declared.columns) and sorted(places) in map(sorted, [list(parent.key), *unique])
    return places if is_key else ()


@lru_cache(maxsize=4096)
def _declared(name: str, sql: str) -> list[_Declared]:
    query = 'SELECT id, "from", "table", "to", on_update, on_delete FROM pragma_foreign_key_list(?) ORDER BY id, seq'
    with mirrors.database([sql]) as connection:
        rows = connection.execute(query, (name,)).fetchall()
    found = []
    for number, is_deferred in sorted({each.number: each.is_deferred for each in _clauses(sql)}.items()):
        _, columns, parents, targets, on_update, on_delete = zip(
            *[row for row in rows if row[0] == number], strict=True
        )
        named = () if targets[0] is None else targets
        found.append(_Declared(number, columns, parents[0], named, on_update[0], on_delete[0], is_deferred))
    return found


def _clauses(sql: str) -> list[_Clause]:
    """No PRAGMA tells of DEFERRABLE. It is a clause by itself, of the latest key, even one of another column."""
    words = split_words(sql)
    outline = "".join([f"{word.key if word.kind in ('bare', 'sign') else '?'} " for word in words])
    matches = list(_CLAUSES.finditer(outline))
    number = count = sum(bool(match[1]) for match in matches)
    found = []
    for match in matches:
        number -= bool(match[1])
        first, after = (outline.count(" ", 0, at) for at in match.span())
        if number < count:
            is_deferred = match[0] == "deferrable initially deferred "
            found.append(_Clause(number, words[first].start, words[after - 1].end, is_deferred))
    return found
