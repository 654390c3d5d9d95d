"""Connections to peers. Each carries tuples one way, from the node that dialled it."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import trio

from elements.errors import Refused
from p2node._addresses import split_address
from p2node._network.gate import Gate
from p2node._network.member import Member
from p2node._network.outbox import Outbox
from p2node._network.tcp import Wire, dial
from p2node._wire import ProtocolError, describe

MAX_LINKS = 4096
_FIRST_BACKOFF_S, _LAST_BACKOFF_S = 0.05, 1.0


class _Link:
    def __init__(self) -> None:
        self.outbox = Outbox(is_peers=True)
        self.peer: Member | None = None  # While connected.
        self.backoff = trio.CancelScope()


class Links:
    def __init__(
        self,
        nursery: trio.Nursery,
        me: Callable[[], Member],
        gate: Gate,
        on_loss: Callable[[str, Outbox], None],
        on_progress: Callable[[str], None],
    ) -> None:
        """`on_loss(address, outbox)` is called after each failure, before anything more is sent there."""
        self._nursery, self._me, self._gate, self._on_loss = nursery, me, gate, on_loss
        self._on_progress = on_progress
        self._links: dict[str, _Link] = {}

    def outbox(self, address: str) -> Outbox:
        """The queue for a peer, which is dialled if need be. Raises AddressError or Refused."""
        link = self._links.get(address)
        if link is None:
            split_address(address)
            if len(self._links) >= MAX_LINKS:
                raise Refused(f"this node is at its limit of {MAX_LINKS:,} peers")
            link = self._links[address] = _Link()
            self._nursery.start_soon(self._maintain, address, link)
        return link.outbox

    def heard_from(self, peer: Member) -> None:
        """A peer has dialled this node, so it is up, and a connection to an earlier run of it is dead."""
        if link := self._links.get(peer.address):
            link.backoff.cancel()
            if link.peer and (link.peer.node_id, link.peer.boot_count) != (peer.node_id, peer.boot_count):
                link.outbox.fail("it restarted")

    async def _maintain(self, address: str, link: _Link) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while True:
            try:
                wire, link.peer = await dial(address, "peer", self._me(), self._gate)
            except (OSError, ProtocolError) as error:
                link.outbox.fail(describe(error))
            else:
                backoff_s = _FIRST_BACKOFF_S
                with closing(wire), self._gate.until_revoked(wire.frames.tunnel.holder):
                    await link.outbox.serve(wire, partial(self._hear_progress, address, wire))
                link.outbox.fail("its certificate has been revoked")  # Unless it has failed already.
            lost, link.outbox = link.outbox, Outbox(is_peers=True)
            link.peer, link.backoff = None, trio.CancelScope()
            self._on_loss(address, lost)
            with link.backoff:  # New tuples wait meanwhile, so rules that resend after each reset cannot spin.
                await trio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LAST_BACKOFF_S)
            if link.outbox.is_empty and not link.outbox.failure:
                del self._links[address]
                return

    async def _hear_progress(self, address: str, wire: Wire) -> None:
        """Reading is also how a sender learns at once that the other end has gone."""
        while True:
            await wire.fill()
            if reports := list(wire.frames):
                if any(report is not None for report in reports):
                    raise ProtocolError("it wrote on a one-way connection")
                self._on_progress(address)
