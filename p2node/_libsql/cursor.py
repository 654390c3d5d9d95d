"""A cursor: a batch whose results leave as they come, one line of JSON for each entry."""

from collections.abc import Sequence
from typing import Any

from msgspec.json import Encoder

from elements.errors import Error
from p2node._client.statement import SqlRow
from p2node._errors import Conflict
from p2node._libsql.errors import described
from p2node._libsql.reply import Reply
from p2node._libsql.requests import Batch, Stmt
from p2node._libsql.stream import Stream
from p2node._libsql.values import columns, written

_LINES = Encoder()


class Cursor:
    """It is also the sink of the step that is running."""

    def __init__(self, stream: Stream, reply: Reply) -> None:
        self._stream, self._reply = stream, reply
        self._step = 0
        self._began_at: int | None = None  # Where in the response its step_begin is.

    async def run(self, baton: str | None, batch: Batch) -> None:
        """Leaves the last lines unsent."""
        self._reply.content_type = b"application/x-ndjson"
        self._add({"baton": baton, "base_url": None})
        await self._stream.run_batch(batch, self._run_step)

    async def _run_step(self, number: int, stmt: Stmt) -> bool:
        await self._reply.flush_if_full()
        self._step, self._began_at = number, None
        try:
            counts = await self._stream.run(stmt, self)
        except Error as error:
            self._take_back()  # Some clients look for an error only in place of the first entry.
            self._add({"type": "step_error", "step": number, "error": described(error)})
            return False
        if self._began_at is None:
            self.start(())
        self._add({"type": "step_end", **counts})
        return True

    def start(self, names: Sequence[Any]) -> None:
        if not self._take_back():
            raise Conflict("the statement had to start again after some of its rows were sent")
        self._began_at = self._reply.sent_bytes + len(self._reply.unsent)
        self._add({"type": "step_begin", "step": self._step, "cols": columns(names)})

    async def take(self, rows: Sequence[SqlRow]) -> None:
        self._add(*[{"type": "row", "row": written(row)} for row in rows])
        await self._reply.flush_if_full()

    def _take_back(self) -> bool:
        """Removes the step's entries, unless some have left."""
        if self._began_at is not None:
            if self._began_at < self._reply.sent_bytes:
                return False
            del self._reply.unsent[self._began_at - self._reply.sent_bytes :]
        return True

    def _add(self, *entries: dict[str, Any]) -> None:
        self._reply.unsent += _LINES.encode_lines(entries)
