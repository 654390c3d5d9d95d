"""Digests of a replica's state, which are equal on replicas that would give the same answers."""

import hashlib
from collections.abc import Iterator

import apsw

from dbops.model.catalog import Group, read_catalog
from dbops.model.packing import pack
from dbops.storage.layout import Shape, layout_of, read_layout, shape_of, source, table_id_of
from elements.codec import encode
from elements.registry import element, function
from elements.runtime.stages import Context, Snapshot
from elements.values import Fact, Row, Value


@function
def f_shapes(data: bytes, group: Group) -> list[Row]:
    """For each table in the fragment, the shape of its rows and the positions of its key."""
    catalog = read_catalog(data)
    fragment = catalog.fragments.get(group) if isinstance(group, int) else None
    tables = [table for table in catalog.schema.tables if fragment and table.family == fragment.family]
    return [(shape_of(table), read_layout(layout_of(table)).key) for table in tables]


def digest_rows(connection: apsw.Connection, group: Group, shape: Shape, key: Row) -> bytes:
    """It reads as a query does, so it is blind to which columns the stored table has, and to their order."""
    digest, order = hashlib.sha256(), ", ".join(f"{position + 1:d}" for position in key)
    for row in connection.execute(f"SELECT * FROM ({source(connection, group, shape)}) ORDER BY {order}"):
        digest.update(pack(row))
    return digest.digest()


@element
class DigestReplica:
    """pinReplica(@N, Tag, Memos) -> replicaPinned(@N, Tag)
    digestReplica(@N, Tag, G, Shapes, Catalog) -> digested(@N, Tag, Finding)
    unpinReplica(@N, Tag)

    The digests are of the memos, and then of each table. A table that has been dropped has null: its rows go when a
    node hears of that, and not at an index of the log.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pinned: dict[Value, tuple[Snapshot, Row]] = {}

    def __call__(self, event: Fact) -> None:
        node, tag, *rest = event.fields
        if event.name == "pinReplica":
            snapshot = self._context.pin()
            self._pinned[tag] = snapshot, rest[0]
            self._context.background(lambda _: Fact("replicaPinned", (node, tag)), snapshot, is_urgent=True)
        elif tag in self._pinned and event.name == "digestReplica":
            self._digest(node, tag, *rest)
        elif tag in self._pinned:
            self._context.release(self._pinned.pop(tag)[0])

    def _digest(self, node: str, tag: Value, group: Group, shapes: Row, catalog: bytes) -> None:
        snapshot, memos = self._pinned[tag]
        schema = read_catalog(catalog).schema
        kept = {table.id for table in schema.tables}

        def digests(connection: apsw.Connection) -> Iterator[bytes | None]:
            yield hashlib.sha256(b"".join(map(encode, memos))).digest()
            for shape, key in shapes:
                is_dropped = table_id_of(shape) < schema.next_table_id and table_id_of(shape) not in kept
                yield None if is_dropped else digest_rows(connection, group, shape, key)

        def work(connection: apsw.Connection | None) -> Iterator[Fact]:
            finding = list(digests(connection)) if connection else "it could not hold a snapshot"
            yield Fact("digested", (node, tag, finding))

        self._context.background(work, snapshot)
