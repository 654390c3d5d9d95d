"""Keeps a schema's indexes in step with the text of its tables, where SQLite finds them."""

from dataclasses import replace

from dbops.model.schema import HASH, LOCAL, RANGE, ROWID_NAMES, Index, Schema, Table
from dbops.syntax.definitions import declared_indexes
from dbops.txn.index_entries import table_for


def _stays_inside(table: Table, index: Index) -> bool:
    """Rows with equal values lie in one fragment anyway."""
    if table.placement not in (HASH, RANGE):
        return True
    leading = list(zip(table.places(index), index.collations, strict=True))[: len(table.partition)]
    return bool(table.partition) and set(leading) == {(at, table.columns[at].collation) for at in table.partition}


def can_have_entries(table: Table, index: Index) -> bool:
    """Of a computed index. Nobody could enter other nodes' LOCAL rows, and a rowid that is no key is not stored."""
    return table.placement != LOCAL and ROWID_NAMES[0] not in index.condition


def reconciled(old: Schema, new: Schema, draft: str = "") -> Schema:
    """An index that is new on a table that is not, is that draft if rows must be entered or checked for it."""
    tables, next_id = [], new.next_table_id
    for table in new.declared:
        before = old.by_id.get(table.id)
        if before is None or (before.sql, before.indexes) != (table.sql, table.indexes):
            kept, indexes = {index.meaning: index for index in table.lookups}, {}
            earlier = dict(before.indexes if before else ())  # Format 1 has nothing of a computed one but its text.
            for _, index in declared_indexes(table):
                if index.meaning not in kept:
                    is_stored = can_have_entries(table, index) and index.name not in earlier
                    if is_stored if index.name else not _stays_inside(table, index):
                        index, next_id = index._replace(entries=next_id, sorts_by_rowid=True), next_id + 1
                    elif index.name and not index.is_unique:
                        continue
                    if draft and index.entries:
                        index, next_id = index._replace(removals=next_id), next_id + 1
                    needs_rows = before is not None and (index.entries or index.is_unique)
                    kept[index.meaning] = index._replace(draft=draft) if needs_rows else index
                indexes[index.meaning] = kept[index.meaning]
            table = table._replace(lookups=tuple(indexes.values()))
        tables.append(table)
        for index in table.global_indexes:
            tables += [old.by_id[at] if table is before else table_for(table, index, at) for at in index.table_ids]
    return replace(new, tables=tuple(tables), next_table_id=next_id)
