"""Follows the tuples that reach one node, and pairs each with its derivation."""

from collections.abc import Sequence
from dataclasses import replace

from elements.runtime.workspace import Workspace
from elements.state.table import Hooks, Table
from elements.values import Row
from p2node._lineage.history import MOST_PREMISES, RESTS, History, Key, Record


def _same_key(table: Table, old: Record, row: Row) -> bool:
    key = table.relation.key
    return old.name == table.relation.name and key is not None and all(old.row[place] == row[place] for place in key)


class Rows:
    def __init__(self, history: History, workspace: Workspace, earlier: dict[Key, Record]) -> None:
        """`earlier` is what the node held until now, if it only rebuilds its tables."""
        self._history, self._workspace, self._node = history, workspace, workspace.address
        self._held = history.held[self._node]
        self._inboxes = {shipment.inbox for shipment in workspace.program.shipments}
        self._periodics = {periodic.event: periodic for periodic in workspace.program.periodics}
        self._ways: dict[Key, dict[object, Record]] = {}  # The counted derivations of each row of a view.
        self._removed: Record | None = None
        self.earlier: dict[Key, Record] | None = earlier  # None once the tables are restored.
        self.deletions: dict[Key, Record] = {}
        self.changes = 0
        for table in workspace.tables.values():  # Before any view's hooks, which look these rows up.
            table.hooks = Hooks(after_add=[(self._add, table)], after_remove=[(self._remove, table)])

    def _new(self, name: str, row: Row, origin: str, *premises: Record) -> Record:
        return self._history.add(Record(name, row, self._history.now(), self._node, origin, None, premises))

    def find(self, name: str, row: Row) -> Record:
        record = self._held.get((name, row)) or self._history.arrived.get((name, row))
        return record or self._new(name, row, "from before what is remembered")

    def arrive(self, name: str, row: Row) -> Record:
        record = self._cause(name, row)
        if record.arrived is not None:
            record = self._history.add(replace(record, ended=None, ending="", ender=None, successor=None))
        record.home, record.arrived = self._node, self._history.now()
        self._history.arrived[name, row] = record
        return record

    def _cause(self, name: str, row: Row) -> Record:
        history, arrival = self._history, self._workspace.arrival
        if self.earlier is not None:
            if kept := self.earlier.get((name, row)):
                return kept
            before = history.arrived.get((name, row))
            return self._new(name, row, "restored from disk", *([before] if before else []))
        if periodic := self._periodics.get(name):
            record = self._new(name, row, f"timer, every {periodic.period_s:g} s")
            record.rule = periodic.rule
            return record
        if name in self._inboxes:
            sent = history.arrived.get((f"{name}>", (row[1], row[0], *row[2:])))
            return self._new(name, row, "view", *([sent] if sent else []))
        if ways := self._ways.get((name, row)):
            return next(iter(ways.values()))
        is_direct = name.endswith(RESTS) and row[-1] == () and (name, row) not in history.derived
        plain = (name.removesuffix(RESTS), row[:-1]) if is_direct else (name, row)
        same = history.by_identity.get((name, id(row)))
        if not same and arrival and arrival[:2] == plain:
            if arrival[2] not in history.programs:
                return self._new(name, row, "from the runtime" if name.startswith("sys::") else "sent from outside")
            parts = history.behind(*arrival[:2], arrival[2])
            if len(parts) > 1:
                for part in parts:
                    part.home, part.arrived = self._node, history.now()
                return self._new(name, row, "a batch", *parts[:MOST_PREMISES])
            same = parts[0] if parts else None
        derived = same or history.derived.get(plain)
        if derived and is_direct:
            return history.add(replace(derived, name=name, row=row))
        return derived or self._new(name, row, "from before what is remembered")

    def _add(self, rows: Sequence[Row], table: Table) -> None:
        name, removed = table.relation.name, self._removed
        self.changes, self._removed = self.changes + 1, None
        for row in rows:
            before = self._history.arrived.get((name, row))
            record = self._held[name, row] = self.arrive(name, row)
            if before and before.ending == "retracted" and before.ended == record.arrived:  # Only rederived.
                before.ended, before.ending, before.successor = None, "", record
            elif removed and removed.ended == record.arrived and not removed.ender and _same_key(table, removed, row):
                removed.ending, removed.ender = "replaced", record

    def refresh(self) -> None:
        """A soft row that is inserted again lives on for that reason. Any other keeps its first."""
        for table, row in self._workspace.inserts:
            name = table.relation.name
            if (old := self._held.get((name, row))) and table.relation.is_soft:
                old.successor = self._held[name, row] = self.arrive(name, row)
            elif old and (again := self._history.by_identity.get((name, id(row)))) and again.arrived is None:
                again.home, again.arrived = self._node, self._history.now()

    def _remove(self, rows: Sequence[Row], table: Table) -> None:
        relation, workspace, now = table.relation, self._workspace, self._history.now()
        self.changes += 1
        for row in rows:
            if (relation.key is None and table.holds(row)) or not (
                record := self._held.pop((relation.name, row), None)
            ):
                continue
            record.ended, self._removed = now, record
            self._history.arrived[record.key] = record
            if record.is_forgotten or not self._history.is_whole:  # So that its turn to go comes again.
                self._history.add(record)
            plain = (relation.name.removesuffix(RESTS), row[:-1]) if relation.name.endswith(RESTS) else record.key
            if (deletion := self.deletions.pop(plain, None)) and deletion.time == now:
                record.ending, record.ender = "deleted", deletion
            elif record.origin == "view":
                record.ending = "retracted"
            elif relation.is_soft and workspace.now >= workspace.ledger.next_expiry:
                record.ending = "expired"
            else:
                record.ending = "evicted" if len(table.rows) >= relation.size else "deleted from outside"

    def support(self, way: object, record: Record) -> None:
        """One more derivation of a view's row."""
        ways = self._ways.setdefault(record.key, {})
        held = self._held.get(record.key)
        if held and held.origin == "view" and (held.is_retracted or not ways):
            self._succeed(held, record)
        ways.setdefault(way, record)

    def retract(self, way: object, key: Key) -> None:
        ways = self._ways.get(key, {})
        gone, held = ways.pop(way, None), self._held.get(key)
        if gone and held and held.premises is gone.premises:
            held.is_retracted = True
            if ways:
                self._succeed(held, next(iter(ways.values())))
        if not ways:
            self._ways.pop(key, None)

    def _succeed(self, held: Record, other: Record) -> None:
        now = self._history.now()
        record = self._history.add(replace(other, time=now, home=self._node, arrived=now, successor=None))
        held.successor = self._held[held.key] = self._history.arrived[held.key] = record
