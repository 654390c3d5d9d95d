"""Keeps the rows that one node derives for another's views in that node's tables.

Changes travel as `sys::rows(@To, Flags, Changes)`, where a change is [inbox, is added, fields]. After a link reset
each end sends all its rows again, which replace those it sent before, and asks the other to do the same.
"""

from collections.abc import Callable, Iterable
from functools import partial

from elements.errors import Refused
from elements.program import Shipment
from elements.runtime.timers import Timers
from elements.runtime.workspace import Workspace, misfit
from elements.state.table import Table
from elements.values import Row, Value

ROWS = "sys::rows"
_BEGINS_COPY, _ENDS_COPY, _WANTS_COPY = 1, 2, 4
_CHANGES_PER_TUPLE = 1000
_FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 4.0

# In a cycle, a node that loses a row tends to find another derivation that is just as dead. Holding additions back
# while removals spread lets those ghosts die out, instead of being explored one path at a time.
_HOLD_S = 0.1

_Changes = dict[tuple[str, Row], bool]


def _merge(changes: _Changes, change: tuple[str, Row], is_added: bool) -> None:
    if changes.pop(change, is_added) == is_added:
        changes[change] = is_added


class Shipping:
    """Outlives a change of program, since peers keep what they were sent."""

    workspace: Workspace

    def __init__(self, timers: Timers) -> None:
        self.unsent: dict[Value, _Changes] = {}
        self._timers = timers
        self._held: dict[Value, _Changes] = {}
        self._retries: dict[str, tuple[float, float]] = {}  # For each peer: the last wait, and when it ended.
        self._unconfirmed: dict[str, dict[tuple[Table, Row], None]] = {}  # Rows that a copy has yet to repeat.
        self._shipments: dict[str, Shipment] = {}  # By inbox.

    def attach(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._shipments = {shipment.inbox: shipment for shipment in workspace.program.shipments}
        self.unsent.clear()
        self._held.clear()
        self._unconfirmed.clear()

    def ship(self, shipment: Shipment, row: Row, is_added: bool) -> None:
        workspace = self.workspace
        if row[1] == workspace.address:
            (workspace.inserts if is_added else workspace.deletes).append((workspace.tables[shipment.inbox], row))
        else:
            _merge(self.unsent.setdefault(row[1], {}), (shipment.inbox, row[2:]), is_added)

    def flush(self) -> None:
        """Send the net changes of a step."""
        unsent, self.unsent = self.unsent, {}
        cyclic = {inbox for inbox, shipment in self._shipments.items() if shipment.cyclic}
        removes = any(inbox in cyclic and not added for each in unsent.values() for (inbox, _), added in each.items())
        if removes and "hold" not in self._timers:
            self._timers.set("hold", self.workspace.now + _HOLD_S, self._release)
        for peer, changes in unsent.items():
            if "hold" in self._timers:
                held = self._held.setdefault(peer, {})
                for change in [c for c, added in changes.items() if c[0] in cyclic and (added or c in held)]:
                    _merge(held, change, changes.pop(change))
            self._send(peer, changes.items())

    def _release(self) -> None:
        held, self._held = self._held, {}
        for peer, changes in held.items():
            self._send(peer, changes.items())

    def _send(
        self, peer: Value, changes: Iterable[tuple[tuple[str, Row], bool]], first: int = 0, last: int = 0
    ) -> None:
        listed = tuple([(inbox, is_added, fields) for (inbox, fields), is_added in changes])
        if not listed and not last:
            return
        if isinstance(peer, str):
            self._retries.setdefault(peer, (0.0, 0.0))
        rule = self._shipments[listed[0][0]].rule if listed else None
        for start in range(0, len(listed) or 1, _CHANGES_PER_TUPLE):
            end = start + _CHANGES_PER_TUPLE
            flags = (first if start == 0 else 0) | (last if end >= len(listed) else 0)
            self.workspace.sends.append((peer, ROWS, (peer, flags, listed[start:end]), rule))

    def link_reset(self, peer: str) -> None:
        """Each copy that is lost causes another reset, so this repeats until one gets through."""
        self._unconfirmed.pop(peer, None)
        if peer in self._retries and ("copy", peer) not in self._timers:
            now, (wait_s, ended) = self.workspace.now, self._retries[peer]
            wait_s = min(wait_s * 2, _LAST_RETRY_S) if wait_s and now < ended + 2 * _LAST_RETRY_S else _FIRST_RETRY_S
            self._retries[peer] = wait_s, now + wait_s
            self._timers.set(("copy", peer), now + wait_s, partial(self._send_copy, peer, _WANTS_COPY))

    def resynchronize(self) -> None:
        """After the views were rebuilt, nothing that peers were told can be trusted."""
        for peer in dict.fromkeys([*self._retries, *self.unsent]):
            self._send_copy(peer, _WANTS_COPY)

    def _send_copy(self, peer: Value, flags: int) -> None:
        self._held.pop(peer, None)
        self.unsent.pop(peer, None)
        changes = [
            ((inbox, row[2:]), True)
            for inbox, shipment in self._shipments.items()
            for row in self.workspace.tables[shipment.outbox].index((1,)).get(peer, {}).values()
        ]
        self._send(peer, changes, _BEGINS_COPY, _ENDS_COPY | flags)

    def receive(self, message: Row, peer: str) -> Callable[[], None]:
        """Check a peer's tuple, and return the action that takes it in."""
        workspace, changes = self.workspace, []
        try:
            _, flags, listed = message
            for inbox, is_added, fields in listed:
                if inbox in self._shipments:  # The peer may run rules that this node does not.
                    table, row = workspace.tables[inbox], (workspace.address, peer, *fields)
                    if problem := misfit(table.relation, row):
                        raise Refused(problem)
                    changes.append((table, row, bool(is_added)))
            return partial(self._take, peer, flags | 0, changes)
        except (TypeError, ValueError):
            raise Refused(f"{ROWS} is malformed") from None

    def _take(self, peer: str, flags: int, changes: list[tuple[Table, Row, bool]]) -> None:
        workspace = self.workspace
        self._retries.setdefault(peer, (0.0, 0.0))
        if flags & _BEGINS_COPY:
            inboxes = [workspace.tables[inbox] for inbox in self._shipments]
            self._unconfirmed[peer] = {(t, row): None for t in inboxes for row in t.index((1,)).get(peer, {}).values()}
        unconfirmed = self._unconfirmed.get(peer, {})
        for table, row, is_added in changes:
            (workspace.inserts if is_added else workspace.deletes).append((table, row))
            unconfirmed.pop((table, row), None)
        if flags & _ENDS_COPY:
            workspace.deletes.extend(self._unconfirmed.pop(peer, ()))
        if flags & _WANTS_COPY:
            self._send_copy(peer, 0)
