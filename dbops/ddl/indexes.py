"""Keeps a schema's indexes in step with the text of its tables, where SQLite finds them."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import lru_cache

import apsw

from dbops.model.schema import HASH, RANGE, Index, Schema, Table
from dbops.txn.index_entries import table_for


def _declared(table: Table) -> Iterator[tuple[str, Index]]:
    with closing(apsw.Connection(":memory:")) as connection:
        for sql in table.sql, *(sql for _, sql in table.indexes):
            connection.execute(sql)
        query = "SELECT name, \"unique\", partial FROM pragma_index_list(?) WHERE origin != 'pk' ORDER BY seq DESC"
        for name, is_unique, is_partial in list(connection.execute(query, (table.name,))):
            columns = list(connection.execute("SELECT cid, upper(coll) FROM pragma_index_xinfo(?) WHERE key", (name,)))
            if not is_partial and all(at >= 0 for at, _ in columns):
                ids = tuple([table.columns[at].id for at, _ in columns])
                yield name, Index(ids, tuple([collation for _, collation in columns]), bool(is_unique))
            elif is_unique:
                yield name, Index((), (), True, opaque=name)


def _stays_inside(table: Table, index: Index) -> bool:
    """Rows with equal values lie in one fragment anyway."""
    if table.placement not in (HASH, RANGE) or index.opaque:
        return True
    leading = list(zip(table.places(index), index.collations, strict=True))[: len(table.partition)]
    return bool(table.partition) and set(leading) == {(at, table.columns[at].collation) for at in table.partition}


def reconciled(old: Schema, new: Schema, draft: str = "", lapses_at: float = 0) -> Schema:
    """An index that is new on a table that is not, is a draft if rows must be entered or checked for it."""
    tables, next_id = [], new.next_table_id
    for table in new.declared:
        before = old.by_id.get(table.id)
        if before is None or (before.sql, before.indexes) != (table.sql, table.indexes):
            kept, indexes = {index.meaning: index for index in table.lookups}, {}
            for _, index in _declared(table):
                if index.meaning not in kept:
                    if not _stays_inside(table, index):
                        index, next_id = index._replace(entries=next_id), next_id + 1
                    needs_rows = before is not None and (index.entries or index.is_unique)
                    kept[index.meaning] = index._replace(draft=draft, lapses_at=lapses_at) if needs_rows else index
                indexes[index.meaning] = kept[index.meaning]
            table = table._replace(lookups=tuple(indexes.values()))
        tables += [table, *(table_for(table, index) for index in table.global_indexes)]
    return replace(new, tables=tuple(tables), next_table_id=next_id)


@lru_cache(maxsize=4)
def finished(schema: Schema) -> Schema:
    """As users see it: with no index that is still being built."""
    return without_drafts(schema, None, math.inf)


def without_drafts(schema: Schema, draft: str | None, now: float) -> Schema:
    """Without that draft, and any that have lapsed."""
    tables = []
    for table in schema.tables:
        gone = {each.meaning for each in table.lookups if each.draft and (each.draft == draft or each.lapses_at < now)}
        names = {name for name, index in _declared(table) if index.meaning in gone} if gone else set()
        tables.append(table._replace(indexes=tuple([each for each in table.indexes if each[0] not in names])))
    return schema if tuple(tables) == schema.tables else reconciled(schema, replace(schema, tables=tuple(tables)))
