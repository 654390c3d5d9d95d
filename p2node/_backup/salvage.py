"""A backup of what the data directories of stopped nodes hold, with an account of what it may lack."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import apsw

from dbops.cluster.changes import record_spans
from dbops.executor.counters import counter_of
from dbops.model import positions
from dbops.model.catalog import CATALOG, OWN_ROWS, Catalog, Group, SpanChange, read_catalog
from dbops.model.schema import LOCAL, Schema, Table, View
from dbops.storage import layout
from dbops.storage.batches import Batcher
from dbops.syntax.definitions import finished
from dbops.syntax.mirrors import NODE
from dbops.syntax.statement import parse
from dbops.syntax.table_options import clause_of
from elements.errors import Halt, StoreError
from elements.values import Value
from p2node._backup.contents import CLASHES, Access, BackupError, Declaration, Header
from p2node._backup.replicas import Replica, replicas_of
from p2node._backup.spans import describe_span
from p2node._backup.stores import StoppedNode, open_stopped
from p2node._backup.writer import Row, Writer
from p2node._terminal import counted


def salvage(folders: Sequence[Path], path: Path, progress: Callable[[str, int], None]) -> Writer:
    """`path` is an empty file. Returns the writer, for its counts and gaps."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(open_stopped(folder)) for folder in folders]
        for position, node in enumerate(nodes):
            if node.cluster_id != nodes[0].cluster_id:
                raise BackupError(f"{nodes[0].folder} and {node.folder} belong to different clusters")
            if twin := next((other for other in nodes[:position] if other.id == node.id), None):
                raise BackupError(f"{twin.folder} and {node.folder} are the same node's; give only the later one")
        remains = _Remains(nodes)
        with closing(Writer(path, list(_declarations(remains.schema)))) as writer:
            for replica, tables in remains.sources():
                for table, rows in remains.rows(replica, tables, writer):
                    writer.add_or_set_aside(table, rows)
                    progress(table, writer.counts[table])
            writer.gaps += remains.gaps()
            for table, count in writer.clashes.items():
                clash = "whose unique values other rows have too, as copies differ in age"
                writer.gaps.append(f"{table} lacks {counted(count, 'row')} {clash}; see {CLASHES}{table} in the file")
            writer.finish(_access(remains.schema), dict(remains.schema.installed), remains.header())
    return writer


def _declarations(schema: Schema) -> Iterator[Declaration]:
    for table in schema.published:
        yield Declaration("table", table.name, table.name, table.sql, clause_of(schema, table))
        yield from (Declaration("index", name, table.name, sql) for name, sql in table.indexes)
    yield from (Declaration("view", view.name, view.name, view.sql) for view in schema.views)
    owners: list[Table | View] = [*schema.published, *schema.views]
    yield from (Declaration("trigger", name, each.name, sql) for each in owners for name, sql in each.triggers)


def _access(schema: Schema) -> Access:
    objects: list[Table | View] = [*schema.published, *schema.views]
    return Access([(each.name, *grant) for each in objects for grant in each.grants], schema.revoked)


class _Remains:
    """The latest catalog, and the best copy of each fragment."""

    def __init__(self, nodes: Sequence[StoppedNode]) -> None:
        self._nodes = nodes
        self._copies: dict[Group, list[Replica]] = {}
        for node in nodes:
            with _reading(node):
                for replica in replicas_of(node):
                    self._copies.setdefault(replica.group, []).append(replica)
        catalogs = [node.catalog for node in nodes]
        if logged := max(self._copies.get(CATALOG, ()), key=lambda replica: replica.recency, default=None):
            with _reading(logged.node):
                logged.catch_up()  # A new schema commits there, together with its rows.
            catalogs.append(read_catalog(logged.memos["catalog", 0]))
        catalog = max(catalogs, key=lambda catalog: catalog.version)
        self.schema = finished(catalog.schema)
        self._best: dict[Group, Replica] = {}
        for number, fragment in catalog.fragments.items():
            if found := self._copies.get(number) or (fragment.heir_of and self._copies.get(fragment.heir_of)):
                self._best[number] = max(found, key=lambda replica: replica.recency)
        self._in_doubt: set[Replica] = set()
        chosen = dict.fromkeys([*self._best.values(), *self._copies.get(OWN_ROWS, ())])
        for replica in chosen:
            with _reading(replica.node):
                replica.catch_up()
        for replica in chosen:
            with _reading(replica.node):
                replica.catch_up(dict(self._decided(replica)))
        self._catalog = self._with_moves(catalog)

    def _decided(self, replica: Replica) -> Iterator[tuple[Value, str]]:
        """A transaction that is prepared has the outcome that its home's log has."""
        for txn, home in replica.homes.items():
            decider = replica if home == replica.group else self._best.get(home)
            if decider and txn in decider.outcomes:
                yield txn, decider.outcomes[txn]
            elif not (decider and self._is_current(decider)):
                self._in_doubt.add(replica)

    def _with_moves(self, catalog: Catalog) -> Catalog:
        """The catalog hears of a move only after the fragments have committed it."""
        moves = [moved for replica in self._best.values() for moved in replica.spans.values() if moved]
        while True:
            before = catalog.fragments
            for moved in moves:
                catalog = record_spans(catalog, [SpanChange(*change) for change in moved])
            if catalog.fragments == before:
                return catalog

    def _present(self, replica: Replica) -> int:
        return sum(other.node.id in replica.voters for other in self._copies[replica.group])

    def _is_current(self, replica: Replica) -> bool:
        """Whether every majority, and so every acknowledged write, includes one of the copies at hand."""
        return 2 * self._present(replica) >= len(replica.voters)

    def header(self) -> Header:
        schema, memos = self.schema, self._best[CATALOG].memos if CATALOG in self._best else {}
        counting = [table for table in schema.published if parse(table.sql).has("autoincrement")]
        lasts = {table.name: max(table.sequence[1], memos.get(("keys", counter_of(table)), 0)) for table in counting}
        return Header(schema.user_version, schema.application_id, {name: last for name, last in lasts.items() if last})

    def sources(self) -> Iterator[tuple[Replica, list[Table]]]:
        for number, fragment in self._catalog.fragments.items():
            tables = [each for each in self.schema.published if each.family == fragment.family]
            if tables and number in self._best:
                yield self._best[number], tables
        if local := [table for table in self.schema.published if table.placement == LOCAL]:
            yield from ((replica, local) for replica in self._copies.get(OWN_ROWS, ()))

    def rows(self, replica: Replica, tables: Sequence[Table], writer: Writer) -> Iterator[tuple[str, list[Row]]]:
        number = next((number for number, best in self._best.items() if best is replica), OWN_ROWS)
        is_behind = number != replica.group or max(replica.spans) < self._catalog.span_epoch(number)
        with _reading(replica.node), replica.store() as store:
            for table in tables:
                names = [column.name for column in table.columns]
                places = [names.index(name) for name in writer.columns(table.name) if name in names]
                places += [layout.HIDDEN] * (not table.key and table.placement != LOCAL)
                node = [replica.node.address] if NODE not in names and table.placement == LOCAL else []
                batcher = Batcher(store.execute(layout.source(store, replica.group, layout.shape_of(table))))
                while rows := batcher.take():
                    if is_behind:  # It may have missed a move, and so have rows that others now hold.
                        rows = positions.rows_by_group(self._catalog, table, rows).get(number, [])
                    yield table.name, [[*(row[at] for at in places), *node] for row in rows]

    def gaps(self) -> Iterator[str]:
        if CATALOG not in self._best or not self._is_current(self._best[CATALOG]):
            yield "the schema may be stale: too few of the catalog's copies are here"
        present = {node.id for node in self._nodes}
        for table in self.schema.published:
            if table.placement == LOCAL:
                away = [member.address for each, member in self._catalog.members.items() if each not in present]
                yield from (f"{table.name} lacks the rows of {address}, whose data is not here" for address in away)
                if doubtful := [each.node.address for each in self._copies[OWN_ROWS] if each in self._in_doubt]:
                    yield f"{table.name} may lack a transaction that was being committed on {', '.join(doubtful)}"
            for number in self._catalog.fragments_of(table):
                if fault := self._fault(number):
                    yield f"{table.name} {fault[0]} {describe_span(self._catalog, table, number)}: {fault[1]}"

    def _fault(self, number: int) -> tuple[str, str] | None:
        if (replica := self._best.get(number)) is None:
            members, placed = self._catalog.members, self._catalog.fragments[number].placed
            holders = ", ".join(members[each].address for each in placed if each in members)
            return "lacks", f"no copy is here{holders and '; look on '}{holders}"
        if not self._is_current(replica):
            return "may be stale in", f"only {self._present(replica)} of {len(replica.voters)} copies"
        if max(replica.spans) != self._catalog.span_epoch(number):
            return "may be stale in", "rows were being moved"
        if replica in self._in_doubt:
            return "may be stale in", "a transaction was being committed, and its outcome is not here"
        return None


@contextmanager
def _reading(node: StoppedNode) -> Iterator[None]:
    try:
        yield
    except (apsw.Error, Halt, StoreError) as error:
        if getattr(error.__cause__ or error, "extendedresult", None) == apsw.SQLITE_FULL:
            room = "set SQLITE_TMPDIR to a folder that has some"
            raise BackupError(f"there is no room for temporary files; {room}") from None
        raise BackupError(f"cannot read {node.folder}: {error}; leave it out to salvage the others") from None
