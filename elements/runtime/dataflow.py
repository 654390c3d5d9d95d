"""One program's tables and strands on one node, and the rounds and commits that make up a step."""

from collections.abc import Callable
from functools import partial

from elements.program import change_event
from elements.runtime.commits import guarded_listener, specialize
from elements.runtime.effects import Observation
from elements.runtime.shipping import Shipping
from elements.runtime.views import Views
from elements.runtime.wiring import FusedWiring, UnfusedWiring
from elements.runtime.workspace import Arrival, Workspace
from elements.state.table import Listener, Table
from elements.values import Row, Value


class Dataflow:
    __slots__ = (
        "_refreshed",
        "_shipments",
        "_shipping",
        "_with_fresh_rows",
        "views",
        "watched",
        "wiring",
        "workspace",
    )

    def __init__(
        self, workspace: Workspace, shipping: Shipping, *, fused: bool, clock: Callable[[], float] | None
    ) -> None:
        self.workspace = workspace
        self.watched: set[str] = set()
        self.wiring: FusedWiring | UnfusedWiring
        if fused:
            self.wiring = FusedWiring(workspace, self.watched, self._observe_event, clock)
            workspace.ledger.on_busy = self._specialize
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
        if table := self.workspace.tables.get(name.partition("#")[0]):
            table.generalize()
            if table.announced or name in self.workspace.tables:
                self._listen(table)

    def run(self) -> None:
        """Alternate rounds and commits until a round changes nothing."""
        workspace = self.workspace
        while True:
            if workspace.events:
                self.wiring.drain()
            if workspace.inserts or workspace.deletes:
                self.commit()
            elif not workspace.next_round:
                if not workspace.serial_events:
                    break
                workspace.events.append(workspace.serial_events.popleft())
            if workspace.next_round:
                for rule, relation, row in workspace.next_round:
                    workspace.route(rule, relation, row)
                workspace.next_round.clear()
        if self._refreshed:
            self._refreshed.clear()

    def commit(self) -> None:
        workspace = self.workspace
        if workspace.deletes:
            for table, row in workspace.deletes:
                table.remove(row)
            workspace.deletes.clear()
        if workspace.inserts:
            if workspace.witness:
                workspace.witness.inserting()
            for table, row in workspace.inserts:
                table.put(row, workspace.now)
            workspace.inserts.clear()
        ledger = workspace.ledger
        if ledger.stale_strata:
            self.views.settle()
        if ledger.changed:
            self._announce(ledger.changed)

    def _announce(self, changed: list[Table]) -> None:
        """Turn the commit's net changes into the events of the next round: all deletes, then the rest."""
        while self._with_fresh_rows:
            self._with_fresh_rows.pop().fresh.clear()
        for table in changed:
            if table.on_delete or table.expired:
                for key, old in table.before.items():
                    if old is not None and table.rows.get(key) != old:
                        if table.on_delete:
                            table.on_delete(old)
                        if table.on_expire and key in table.expired:
                            table.on_expire(old)
                if table.expired:
                    table.expired.clear()
        for table in changed:
            if table.on_insert or table.on_refresh:
                for key, old in table.before.items():
                    if (new := table.rows.get(key)) is None:
                        continue
                    if new != old:
                        if table.on_insert:
                            table.on_insert(new)
                    elif table.on_refresh and (table, key) not in self._refreshed and table.entry(key):
                        self._refreshed.add((table, key))
                        table.on_refresh(new)
                    else:
                        continue
                    if table.notes_fresh:
                        table.fresh.add(id(new))
                        self._with_fresh_rows.append(table)
            table.before.clear()
        changed.clear()

    def _specialize(self, table: Table) -> None:
        if table.announced:
            self._listen(table, is_busy=True)
        specialize(self.workspace, table)

    def _listen(self, table: Table, *, is_busy: bool = False) -> None:
        name, table.announced = table.relation.name, True
        listener = partial(self._listener, name, is_busy)
        table.notes_fresh = name in self.workspace.program.skipping_fresh
        table.on_insert, table.on_delete = listener("insert"), listener("delete")
        if table.relation.is_soft:
            table.on_expire, table.on_refresh = listener("expire"), listener("refresh")

    def _listener(self, name: str, is_busy: bool, change: str) -> Listener | None:
        event, events = change_event(name, change), self.workspace.events
        fires, shipment = event in self.workspace.program.event_strands, self._shipments.get(name)
        is_watched = name in self.watched and change != "expire"
        if not (shipment or is_watched):
            if fires and is_busy and event not in self.watched and (guarded := guarded_listener(self.workspace, event)):
                return guarded
            return (lambda row: events.append((event, row))) if fires else None

        def tell_all(row: Row) -> None:
            if fires:
                events.append((event, row))
            if shipment:
                self._shipping.ship(shipment, row, change == "insert")
            if is_watched:
                arrival = self.workspace.arrival
                self._observe(change, name, row, arrival if arrival and (name, row) == arrival[:2] else None)

        return tell_all

    def _observe_event(self, name: str, row: Row) -> None:
        arrival = self.workspace.arrival
        self._observe("event", name, row, arrival if arrival and row is arrival[1] else None)

    def _observe(self, kind: str, name: str, row: Row, arrival: Arrival | None) -> None:
        effects = self.workspace.effects
        effects.observations.append(Observation(kind, name, row, arrival[2] if arrival else self.workspace.address))
        effects.is_bare = False
