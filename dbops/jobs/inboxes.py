"""Each step of a run has an inbox: a private table that shares its fragments with the step's table. A stored format.

A row holds some records of one key. So a split or a move takes records along with the rows that they are for.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import apsw

from dbops.jobs.code import Step
from dbops.jobs.records import Keyed, in_pieces
from dbops.model import keys, positions
from dbops.model.catalog import Catalog, Group, read_catalog
from dbops.model.errors import SqlError
from dbops.model.packing import pack, unpack
from dbops.model.schema import HASH, NEVER, RANGE, Column, Schema, Table
from dbops.planner.accesses import whole_rows
from dbops.storage import scans
from dbops.storage.changes import Row
from dbops.storage.layout import column_name
from dbops.syntax.definitions import describe
from dbops.txn.edits import Edit
from elements.registry import function

PREFIX = "_p2_inbox_"
WAITING, DONE, OUTPUT, REJECTED = range(4)  # The kinds of row. One of DONE has only a count.
KIND, KEY, ID, COUNT, RECORDS, VALUES = range(6)  # The columns.

_MAX_ROW_RECORDS = 500
_MAX_ROW_BYTES = 2**20
_MAX_TAKEN_BYTES = 4 * 2**20


def name_of(tag: str, number: int) -> str:
    return f"{PREFIX}{tag}_{number}"


def of_run(schema: Schema, tag: str) -> list[Table]:
    return [table for table in schema.declared if table.name.startswith(f"{PREFIX}{tag}_")]


@function
def f_inboxGroups(data: bytes | None, tag: str, steps: int) -> list[Group]:
    """The fragments that hold the inboxes of the run's first steps."""
    if data is None:
        return []
    catalog = read_catalog(data)
    return sorted({group for inbox in of_run(catalog.schema, tag)[:steps] for group in catalog.fragments_of(inbox)})


def target_of(schema: Schema, step: Step) -> Table | None:
    if step.table is None:
        return None
    table = schema.table(step.table)
    if table is None or table.lapses_at is not None:
        raise SqlError(f"no such table: {step.table}, for the step {step.name}", "OperationalError")
    if table.placement not in (HASH, RANGE) or not table.partition:
        problem = f"is {table.placement.upper()}" if table.placement != HASH else "has no primary key or PARTITION BY"
        raise SqlError(f"no key says where to run the step {step.name}: its table {table.name} {problem}")
    if len(table.partition) != len(step.key):
        columns = ", ".join(table.columns[at].name for at in table.partition)
        raise SqlError(
            f"the step {step.name} has the key ({', '.join(step.key)}), but {table.name} is partitioned by ({columns})"
        )
    return table


def with_inbox(schema: Schema, name: str, step: Step) -> Schema:
    target, table_id = target_of(schema, step), schema.next_table_id
    untyped = [Column(0, "", "BLOB")] * max(len(step.key), 1)
    columns = [target.columns[at] for at in target.partition] if target else untyped
    values = ", ".join(f"k{at} {each.affinity} COLLATE {each.collation}" for at, each in enumerate(columns))
    body = f"kind INT, key BLOB, id BLOB, count INT, records BLOB, {values}, PRIMARY KEY (kind, key, id)"
    inbox = describe(table_id, name, f"CREATE TABLE {name} ({body})")._replace(
        partition=tuple(range(VALUES, VALUES + len(columns))), family=table_id, lapses_at=NEVER
    )
    if target:
        shared = "placement", "replicas", "fragments", "max_nodes", "family"
        inbox = inbox._replace(**{option: getattr(target, option) for option in shared})
    return replace(schema, tables=(*schema.tables, inbox), next_table_id=table_id + 1)


class Writer:
    """Makes one transaction's rows. Their IDs start with `place`, which orders the records of a key."""

    def __init__(self, catalog: Catalog, place: int, seed: int) -> None:
        self._catalog, self._random, self._count = catalog, Random(seed), 0
        self._stamp = place.to_bytes(8) + seed.to_bytes(8)

    def row(self, kind: int, key: bytes, values: Sequence[Any], count: int, records: bytes | None = None) -> Row:
        self._count += 1
        return kind, key, self._stamp + self._count.to_bytes(4), count, records, *values

    def rows(self, kind: int, key: bytes, values: Sequence[Any], records: Sequence[bytes]) -> list[Row]:
        pieces = [records] if len(records) == 1 else in_pieces(records, _MAX_ROW_RECORDS, _MAX_ROW_BYTES)
        return [self.row(kind, key, values, len(piece), pack(piece)) for piece in pieces]

    def posted(self, inbox: Table, keyed: Sequence[Keyed]) -> list[Edit]:
        """Sends each record to the owner of its key. Those without one are dealt out at random."""
        if keyed and not keyed[0][0]:
            most = max(1, min(len(keyed) // 16, _MAX_ROW_RECORDS))
            pieces = in_pieces([record for _, record in keyed], most, _MAX_ROW_BYTES)
            drawn = [((self._random.getrandbits(62),), piece) for piece in pieces]
            keyed = [(values, record) for values, piece in drawn for record in piece]
        columns = inbox.columns[VALUES:]
        by_column = [
            [keys.with_affinity(key[at], each.affinity) for key, _ in keyed] for at, each in enumerate(columns)
        ]
        values = list(zip(*by_column, strict=True))
        encoded = keys.encode_columns(values, range(len(columns)), [each.collation for each in columns])
        by_key: dict[bytes, tuple[Sequence[Any], list[bytes]]] = {}
        for key, own, (_, record) in zip(encoded, values, keyed, strict=True):
            by_key.setdefault(key, (own, []))[1].append(record)
        rows = [row for key, (own, records) in by_key.items() for row in self.rows(WAITING, key, own, records)]
        grouped = positions.rows_by_group(self._catalog, inbox, rows)
        return [self.edit(inbox, group, (), own) for group, own in grouped.items()]

    def edit(self, inbox: Table, group: Group, old_rows: Sequence[Row], new_rows: Sequence[Row]) -> Edit:
        """No other transaction has these rows, so its lock need stop only a count, a split or a move."""
        return Edit(inbox, group, old_rows, new_rows, lock=keys.lock_prefix(inbox) + self._stamp)


class Item(NamedTuple):
    key: bytes
    values: tuple[Any, ...]
    record: bytes


class Taken(NamedTuple):
    items: list[Item]  # By key, and then in order of arrival.
    old_rows: list[Row]  # Without their records, which the log does not need.
    new_rows: list[Row]  # What is left of the last one.
    done: int  # How many records earlier chunks took.


def stored_rows(snapshot: apsw.Connection, group: Group, inbox: Table, kind: int) -> apsw.Cursor:
    access, order = whole_rows(inbox), f"ORDER BY {column_name(KEY)}, {column_name(ID)}"
    query = scans.sql_of(snapshot, group, [access.shape], f"{access.by_prefix(1)} {order}", "")
    return snapshot.execute(query, (kind,))


def take(snapshot: apsw.Connection, group: Group, inbox: Table, limit: int, is_grouped: bool) -> Taken:
    """The first `limit` records, and if they are grouped, the rest of the last one's key."""
    tallies = list(stored_rows(snapshot, group, inbox, DONE))
    taken, size_bytes = Taken([], list(tallies), [], sum(row[COUNT] for row in tallies)), 0
    with closing(stored_rows(snapshot, group, inbox, WAITING)) as rows:
        for row in rows:
            room = limit - len(taken.items)
            if (room <= 0 or size_bytes >= _MAX_TAKEN_BYTES) and not (is_grouped and row[KEY] == taken.items[-1].key):
                break
            records, values = unpack(row[RECORDS]), row[VALUES:]
            if len(records) > room and not is_grouped:
                records, left = records[:room], records[room:]
                taken.new_rows.append((*row[:COUNT], len(left), pack(left), *values))
            taken.items.extend([Item(row[KEY], values, record) for record in records])
            taken.old_rows.append((*row[:RECORDS], None, *values))
            size_bytes += len(row[RECORDS])
    return taken
