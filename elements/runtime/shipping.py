"""Keeps the rows that one node derives for another's views in that node's tables.

Changes travel as `sys::rows(@To, Flags, Changes)`, where a change is [inbox, is added, fields]. After a link reset
each end sends all its rows again, which replace those it sent before, and asks the other to do the same.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple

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
_PATIENCE_S = 600.0  # With a peer that cannot be reached, once no rows are shared with it.

# In a cycle, a node that loses a row tends to find another derivation that is just as dead. Holding additions back
# while removals spread lets those ghosts die out, instead of being explored one path at a time.
_HOLD_S = 0.1

_Changes = dict[tuple[str, Row], bool]


class _Retry(NamedTuple):
    """The last wait before a copy, when it ended, and when the copies began to fail."""

    wait_s: float = 0.0
    ended: float = 0.0
    failing_since: float = 0.0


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
        self._retries: dict[str, _Retry] = {}  # For each peer that rows went to or came from.
        self._told: dict[Value, dict[tuple[str, Row], None]] = {}  # What each peer holds, if nothing was lost.
        self._copies_due: dict[Value, int] = {}  # With their flags.
        self._unconfirmed: dict[str, dict[tuple[str, Row], None]] = {}  # Rows that a copy has yet to repeat.
        self._shipments: dict[str, Shipment] = {}  # By inbox.

    def attach(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._shipments = {shipment.inbox: shipment for shipment in workspace.program.shipments}
        self.unsent.clear()
        self._held.clear()

    def ship(self, shipment: Shipment, row: Row, is_added: bool) -> None:
        workspace = self.workspace
        if row[1] == workspace.address:
            (workspace.inserts if is_added else workspace.deletes).append((workspace.tables[shipment.inbox], row))
        else:
            _merge(self.unsent.setdefault(row[1], {}), (shipment.inbox, row[2:]), is_added)

    def flush(self) -> None:
        """Send the net changes of a step."""
        for peer, flags in self._copies_due.items():
            self._send_copy(peer, flags)
        self._copies_due.clear()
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
            self._retries.setdefault(peer, _Retry())
        if first or peer not in self._told:
            self._told[peer] = {}
        told = self._told[peer]
        for inbox, is_added, fields in listed:
            if is_added:
                told[inbox, fields] = None
            else:
                told.pop((inbox, fields), None)
        rule = self._shipments[listed[0][0]].rule if listed else None
        for start in range(0, len(listed) or 1, _CHANGES_PER_TUPLE):
            end = start + _CHANGES_PER_TUPLE
            flags = (first if start == 0 else 0) | (last if end >= len(listed) else 0)
            self.workspace.sends.append((peer, ROWS, (peer, flags, listed[start:end]), rule))

    def link_reset(self, peer: str) -> None:
        """Each copy that is lost causes another reset, so this repeats until one gets through."""
        self._unconfirmed.pop(peer, None)
        if peer not in self._retries or ("copy", peer) in self._timers:
            return
        now, (wait_s, ended, failing_since) = self.workspace.now, self._retries[peer]
        if wait_s and now < ended + 2 * _LAST_RETRY_S:
            wait_s = min(wait_s * 2, _LAST_RETRY_S)
        else:
            wait_s, failing_since = _FIRST_RETRY_S, now
        if now > failing_since + _PATIENCE_S and not self._shares_rows(peer):
            # If it is alive and still holds rows from here, it goes on asking for a copy itself.
            del self._retries[peer]
            self._told.pop(peer, None)
            return
        self._retries[peer] = _Retry(wait_s, now + wait_s, failing_since)
        self._timers.set(("copy", peer), now + wait_s, partial(self._owe_copy, peer, _WANTS_COPY))

    def _shares_rows(self, peer: str) -> bool:
        return any(self._rows(box, peer) for each in self._shipments.values() for box in (each.inbox, each.outbox))

    def resynchronize(self) -> None:
        """After a change of program, either end may need rows that it did not keep before."""
        self._unconfirmed.clear()
        for peer in self._retries:
            self._owe_copy(peer, _WANTS_COPY)

    def recover(self, commit: Callable[[], None]) -> None:
        """Ship only what differs after an undone step's views were rebuilt, which is nothing unless rows share a key.

        Whole copies would make a peer answer with the rows that ran away, again and again.
        """
        workspace = self.workspace
        for peer in dict.fromkeys([*self._told, *self._copies_due]):
            self.unsent[peer] = {change: False for change in self._told.get(peer, ()) if change[0] in self._shipments}
        commit()  # Ships every rebuilt row, which cancels its removal.
        for inbox, shipment in self._shipments.items():
            outbox, own = workspace.tables[shipment.outbox], self._rows(inbox, workspace.address)
            workspace.deletes.extend((workspace.tables[inbox], row) for row in own if not outbox.holds(row))
        while workspace.inserts or workspace.deletes:
            commit()

    def _rows(self, box: str, peer: Value) -> Collection[Row]:
        return self.workspace.tables[box].index((1,)).get(peer, {}).values()

    def _owe_copy(self, peer: Value, flags: int) -> None:
        """A copy waits for the end of the step, which may yet be undone."""
        self._copies_due[peer] = self._copies_due.get(peer, 0) | flags
        self.unsent.setdefault(peer, {})

    def _send_copy(self, peer: Value, flags: int) -> None:
        self._held.pop(peer, None)
        self.unsent.pop(peer, None)
        changes = [
            ((inbox, row[2:]), True)
            for inbox, shipment in self._shipments.items()
            for row in self._rows(shipment.outbox, peer)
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
        self._retries.setdefault(peer, _Retry())
        if flags & _BEGINS_COPY:
            self._unconfirmed[peer] = {(box, row): None for box in self._shipments for row in self._rows(box, peer)}
        unconfirmed = self._unconfirmed.get(peer, {})
        for table, row, is_added in changes:
            (workspace.inserts if is_added else workspace.deletes).append((table, row))
            unconfirmed.pop((table.relation.name, row), None)
        if flags & _ENDS_COPY:
            workspace.deletes.extend((workspace.tables[inbox], row) for inbox, row in self._unconfirmed.pop(peer, ()))
        if flags & _WANTS_COPY:
            self._owe_copy(peer, 0)
