"""Bounds the waits for a socket under trio. A cancel scope for each would be a third of a short statement's cost."""

import math
import socket

import trio


class Alarm:
    """It wakes whoever waits for the socket, with trio.ClosedResourceError, though the socket stays open.

    It may ring long before a wait is over, on behalf of an earlier one. So most waits need not touch it.
    """

    def __init__(self, watched: socket.socket) -> None:
        self.rings_at = math.inf
        self._socket = watched
        self._scope: trio.CancelScope | None = None

    def set(self, time: float) -> None:
        self.rings_at = time
        if self._scope and not self._scope.cancel_called:
            self._scope.deadline = time
        else:
            self._scope = trio.CancelScope(deadline=time)
            trio.lowlevel.spawn_system_task(self._ring, self._scope, name="p2node's alarm")

    def stop(self) -> None:
        scope, self._scope, self.rings_at = self._scope, None, math.inf
        if scope:
            scope.cancel()

    async def _ring(self, scope: trio.CancelScope) -> None:
        with scope:
            await trio.sleep_forever()
        if scope is self._scope:
            self.stop()
            if self._socket.fileno() >= 0:
                trio.lowlevel.notify_closing(self._socket)
