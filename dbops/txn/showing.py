"""Showing a leader the changes that are still at the gateway, so that the scans which come with them see them."""

from typing import NamedTuple

from dbops.model.packing import pack
from dbops.storage import patches
from dbops.storage.changes import any_present
from dbops.storage.overlays import Overlays
from dbops.storage.scans import Visit, request_kind
from elements.state.sqlite import ERRORS, is_damage
from elements.values import Fact


@request_kind("show")
class Show(NamedTuple):
    """Nothing is logged, since the changes travel with the commit too. It has an answer only if a guess is wrong."""

    changes: bytes
    guesses: bytes | None = None
    starts_anew: bool = False

    def open(self, visit: Visit) -> list[bytes]:
        context, overlays = visit.context, visit.context.shared(Overlays)
        visit.notices.append(Fact("overlay", (context.address, visit.group, visit.txn)))
        try:
            if self.guesses and any_present(context.read(), visit.seen, self.guesses):
                return [pack(())]
            if self.starts_anew:
                overlays.close(context.write(deferred=True), visit.group, visit.txn)
            overlays.put(context.write(deferred=True), visit.group, visit.txn, patches.read(self.changes))
        except ERRORS as error:  # It must end the transaction, and not just the statement.
            raise error if is_damage(error) else RuntimeError(f"its changes could not be kept: {error}") from None
        return []
