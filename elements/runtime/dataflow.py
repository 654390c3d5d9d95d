"""One program's tables and strands on one node, and the rounds and commits that make up a step."""

from collections.abc import Callable
from functools import cache

from elements.program import change_event
from elements.runtime.effects import Observation
from elements.runtime.shipping import Shipping
from elements.runtime.views import Views
from elements.runtime.wiring import FusedWiring, UnfusedWiring
from elements.runtime.workspace import Workspace
from elements.state.table import Table
from elements.values import Row, Value

_change_event = cache(change_event)


class Dataflow:
    def __init__(
        self, workspace: Workspace, shipping: Shipping, *, fused: bool, clock: Callable[[], float] | None
    ) -> None:
        self.workspace = workspace
        self.arrival: tuple[str, Row] | None = None  # The outside tuple of this step, and its sender.
        self.source: str | None = None
        self.watched: set[str] = set()
        self.wiring: FusedWiring | UnfusedWiring
        if fused:
            self.wiring = FusedWiring(workspace, self.watched, self._observe_event, clock)
        else:
            self.wiring = UnfusedWiring(workspace, self.watched, self._observe_event)
        self.views = Views(workspace, self.wiring.bind)
        self._shipping = shipping
        self._shipments = {shipment.outbox: shipment for shipment in workspace.program.shipments}
        self._with_fresh_rows: list[Table] = []
        self._refreshed: set[tuple[Table, Value]] = set()
        for name in workspace.program.announced:
            workspace.tables[name].announced = True

    def watch(self, name: str) -> None:
        self.watched.add(name)
        self.wiring.rewire()
        if name in self.workspace.tables:
            self.workspace.tables[name].announced = True

    def run(self) -> None:
        """Alternate rounds and commits until a round changes nothing."""
        workspace, drain = self.workspace, self.wiring.drain
        while True:
            drain()
            if workspace.inserts or workspace.deletes:
                self.commit()
            if workspace.next_round:
                for output in workspace.next_round:
                    workspace.route(*output)
                workspace.next_round.clear()
            elif not (workspace.events or workspace.inserts or workspace.deletes):
                if not workspace.serial_events:
                    break
                workspace.events.append(workspace.serial_events.popleft())
        if self._refreshed:
            self._refreshed.clear()

    def commit(self) -> None:
        workspace = self.workspace
        if workspace.deletes:
            for table, row in workspace.deletes:
                table.delete(row)
            workspace.deletes.clear()
        for table, row in workspace.inserts:
            table.insert(row, workspace.now)
        workspace.inserts.clear()
        if workspace.ledger.views_are_stale:
            self.views.settle()
        if workspace.ledger.changed:
            self._announce(workspace.ledger.changed)

    def _announce(self, changed: list[Table]) -> None:
        """Turn the commit's net changes into the events of the next round: all deletes, then the rest."""
        for table in self._with_fresh_rows:
            table.fresh.clear()
        self._with_fresh_rows = changed[:]
        for table in changed:
            for key, old in table.before.items():
                if old is not None and table.rows.get(key) != old:
                    self._change(table, "delete", old)
                    if key in table.expired:
                        self._change(table, "expire", old)
        for table in changed:
            for key, old in table.before.items():
                new = table.rows.get(key)
                if new is None:
                    continue
                if new != old:
                    self._change(table, "insert", new)
                elif table.relation.is_soft and (table, key) not in self._refreshed and table.entry(key):
                    self._refreshed.add((table, key))
                    self._change(table, "refresh", new)
                else:
                    continue
                table.fresh.add(id(new))
            table.before.clear()
            table.expired.clear()
        changed.clear()

    def _change(self, table: Table, change: str, row: Row) -> None:
        name = table.relation.name
        event = _change_event(name, change)
        if event in self.workspace.program.event_strands:
            self.workspace.events.append((event, row))
        if name in self._shipments:
            self._shipping.ship(self._shipments[name], row, change == "insert")
        if name in self.watched and change != "expire":
            self._observe(change, name, row, (name, row) == self.arrival)

    def _observe_event(self, name: str, row: Row) -> None:
        self._observe("event", name, row, self.arrival is not None and row is self.arrival[1])

    def _observe(self, kind: str, name: str, row: Row, arrived: bool) -> None:
        source = self.source if arrived else self.workspace.address
        self.workspace.effects.observations.append(Observation(kind, name, row, source))
