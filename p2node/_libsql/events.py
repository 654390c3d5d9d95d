"""A continuous query as server-sent events: `change` for the first result and each later change, and last `error`."""

from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import trio
from msgspec.json import encode

from dbops.syntax.text import read
from elements.errors import Error
from p2node._client.subscription import Change, Subscription
from p2node._libsql.arguments import bound
from p2node._libsql.errors import ResponseTooLarge, described
from p2node._libsql.reply import Reply
from p2node._libsql.requests import EventsBody
from p2node._libsql.stream import Stream
from p2node._libsql.values import columns, written

HEARTBEAT_S = 15
_LOOK_S = 1  # A quiet watch outlives its token by at most so long.
MAX_CHANGE_BYTES = 64 * 2**20
_ROW_BYTES = 100  # What Python adds to each.
_ROWS_PER_TURN = 1000


class _Subscription(Subscription):
    """Its rows stay packed until they are written, a few at a time. A change of `missed` alone is news too."""

    told_missed: tuple[str, ...] = ()
    size_bytes = 0  # Of the change that is coming.

    def add(self, names: Sequence[str], packed: bytes, is_last: bool, missed: Sequence[str]) -> None:
        self.size_bytes += len(packed)
        if self.size_bytes + _ROW_BYTES * len(self._diffs) > MAX_CHANGE_BYTES:
            limit = f"the limit of {MAX_CHANGE_BYTES >> 20} MiB"
            self.fail(ResponseTooLarge(f"a result or a change is over {limit}; watch fewer rows"))
            return
        super().add(names, packed, is_last, missed)
        if is_last:
            self.size_bytes = 0

    def _as_change(self, diffs: dict[bytes, int]) -> Change:
        return list(zip(diffs.values(), zip(diffs), strict=True))

    def _note_missed(self, missed: tuple[str, ...]) -> None:
        self.missed = missed

    def has_news(self) -> bool:
        return super().has_news() or self.missed != self.told_missed


async def relay(stream: Stream, body: EventsBody, reply: Reply, check_rights: Callable[[], None]) -> None:
    """Raises Error if there is no first result. While the client reads a change, the node nets the later ones."""
    subscription = _Subscription(body.sql, bound(read(body.sql), body), body.initial, body.every)
    try:
        await _follow(stream, subscription, reply, check_rights)
    except Error as error:
        if not reply.has_begun:
            raise
        reply.unsent += b"event: error\ndata: %b\n\n" % encode(described(error))
    finally:
        stream.unsubscribe()
    await reply.flush(is_last=True)


async def _follow(stream: Stream, subscription: _Subscription, reply: Reply, check_rights: Callable[[], None]) -> None:
    watch = await stream.subscribe(subscription)
    reply.content_type, spoke_at = b"text/event-stream", trio.current_time()
    first: dict[str, Any] = {"cols": columns(subscription.names or ())}
    while True:
        change = await watch.poll(0 if first else _LOOK_S)
        check_rights()
        if first or change or subscription.missed != subscription.told_missed:
            subscription.told_missed = subscription.missed
            with stream.delivering(sum([len(packed) + _ROW_BYTES for _, (packed,) in change]), reply.request):
                await _write(reply, {**first, "missed": subscription.missed}, change)
            del change  # The next may be long in coming.
        elif trio.current_time() - spoke_at >= HEARTBEAT_S:
            reply.unsent += b": heartbeat\n\n"
        if reply.unsent:
            await reply.flush()
            first, spoke_at = {}, trio.current_time()


async def _write(reply: Reply, fields: dict[str, Any], change: Change) -> None:
    reply.unsent += b'event: change\ndata: %b,"changes":[' % encode(fields)[:-1]
    for at, (diff, (packed,)) in enumerate(change):
        if not at % _ROWS_PER_TURN:
            await trio.lowlevel.checkpoint()
        reply.unsent += b"," * bool(at) + encode({"diff": diff, "row": written(msgpack.unpackb(packed))})
        await reply.flush_if_full()
    reply.unsent += b"]}\n\n"
