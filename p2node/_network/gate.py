"""Who may connect, and as what."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import trio

from p2node._keys.layout import ADMIN, CLIENT, NODE, Holder
from p2node._network.ticks import tick
from p2node._wire import Rejected, Tunnel

if TYPE_CHECKING:
    from p2node._keys.tls import Keys

_TLS_HANDSHAKE = 0x16  # The first byte of TLS. A plain greeting starts with 0.


class Gate:
    """Without keys, it lets everybody in as an admin."""

    def __init__(self, keys: "Keys | None") -> None:
        self._keys = keys
        self.own_name = keys.holder().name if keys else None
        self.revoked: Callable[[], Collection[str]] = tuple  # Asked afresh for each caller.
        self._inside: dict[trio.CancelScope, Holder] = {}

    def outgoing(self) -> Tunnel:
        return self._keys.tunnel() if self._keys else Tunnel()

    def incoming(self, first_byte: int) -> Tunnel:
        if not self._keys:
            if first_byte == _TLS_HANDSHAKE:
                raise Rejected("the caller uses TLS, and this node was started without --tls")
            return Tunnel()
        if first_byte != _TLS_HANDSHAKE:
            raise Rejected(
                "only the cluster's key holders are admitted; the caller must pass --tls with a key's folder"
            )
        return self._keys.tunnel(is_server=True)

    def check(self, holder: Holder | None, *, as_node: bool) -> None:
        if holder is None:
            return
        if holder.name in self.revoked():
            raise Rejected(f"the certificate of {holder.name} has been revoked")
        if holder.role not in ((NODE,) if as_node else (NODE, ADMIN, CLIENT)):
            raise Rejected(f"the certificate of {holder.name} is not a node's")

    @contextmanager
    def until_revoked(self, holder: Holder | None) -> Iterator[None]:
        """Cancels the block if the certificate is revoked. Enter it straight after `check`."""
        with trio.CancelScope() as scope:
            if holder:
                self._inside[scope] = holder
            try:
                yield
            finally:
                self._inside.pop(scope, None)

    async def expel_revoked(self) -> None:
        while self._keys:
            await tick(2)
            names = self.revoked()
            for scope, holder in self._inside.items():
                if holder.name in names:
                    scope.cancel()
