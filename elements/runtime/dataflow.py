"""One program's tables and strands on one node, and the rounds and commits that make up a step."""

from collections.abc import Callable

from elements.program import change_event
from elements.runtime.effects import Observation
from elements.runtime.shipping import Shipping
from elements.runtime.views import Views
from elements.runtime.wiring import FusedWiring, UnfusedWiring
from elements.runtime.workspace import Workspace
from elements.state.table import Table
from elements.values import Row, Value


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
            self._listen(workspace.tables[name])

    def watch(self, name: str) -> None:
        self.watched.add(name)
        self.wiring.rewire()
        if name in self.workspace.tables:
            self._listen(self.workspace.tables[name])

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
            on_delete, on_expire = table.listeners.get("delete"), table.expired and table.listeners.get("expire")
            if on_delete or on_expire:
                for key, old in table.before.items():
                    if old is not None and table.rows.get(key) != old:
                        if on_delete:
                            on_delete(old)
                        if on_expire and key in table.expired:
                            on_expire(old)
        for table in changed:
            rows, on_insert, on_refresh = table.rows, table.listeners.get("insert"), table.listeners.get("refresh")
            if on_insert or on_refresh:
                for key, old in table.before.items():
                    if (new := rows.get(key)) is None:
                        continue
                    if new != old:
                        if on_insert:
                            on_insert(new)
                    elif on_refresh and (table, key) not in self._refreshed and table.entry(key):
                        self._refreshed.add((table, key))
                        on_refresh(new)
                    else:
                        continue
                    table.fresh.add(id(new))
            table.before.clear()
            if table.expired:
                table.expired.clear()
        changed.clear()

    def _listen(self, table: Table) -> None:
        table.announced = True
        for change in ("insert", "delete", "expire", "refresh") if table.relation.is_soft else ("insert", "delete"):
            if listener := self._listener(table.relation.name, change):
                table.listeners[change] = listener

    def _listener(self, name: str, change: str) -> Callable[[Row], None] | None:
        event, events = change_event(name, change), self.workspace.events
        fires, shipment = event in self.workspace.program.event_strands, self._shipments.get(name)
        is_watched = name in self.watched and change != "expire"

        def tell_all(row: Row) -> None:
            if fires:
                events.append((event, row))
            if shipment:
                self._shipping.ship(shipment, row, change == "insert")
            if is_watched:
                self._observe(change, name, row, (name, row) == self.arrival)

        return tell_all if fires or shipment or is_watched else None

    def _observe_event(self, name: str, row: Row) -> None:
        self._observe("event", name, row, self.arrival is not None and row is self.arrival[1])

    def _observe(self, kind: str, name: str, row: Row, arrived: bool) -> None:
        source = self.source if arrived else self.workspace.address
        self.workspace.effects.observations.append(Observation(kind, name, row, source))
