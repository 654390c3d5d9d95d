"""A pipeline: its requests run in order, and all their results make one response."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import trio
from msgspec import Raw
from msgspec.json import encode

from elements.errors import Error
from p2node._client.statement import SqlRow
from p2node._libsql import requests
from p2node._libsql.batons import Streams
from p2node._libsql.errors import HranaError, ResponseTooLarge, described
from p2node._libsql.stream import Stream
from p2node._libsql.values import columns, written

MAX_RESPONSE_BYTES = 64 * 2**20
_LEAST_MESSAGE_CHARACTERS = 300


class Pipeline:
    """It is also the sink of the statement that is running."""

    def __init__(self, streams: Streams, stream: Stream) -> None:
        self._streams, self._stream = streams, stream
        self._size_bytes = self._earlier_bytes = 0  # With that statement's result, and without.
        self._columns = b"[]"
        self._rows: list[Raw] = []  # Each is several, with commas between them.

    async def run(self, asked: Sequence[requests.Request]) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = []
        for request in asked:
            if len(results) > 1:
                await trio.lowlevel.checkpoint()
            try:
                response = {"type": request.__struct_config__.tag, **await self._answer(request)}
                results.append({"type": "ok", "response": response})
            except Error as error:
                results.append({"type": "error", "error": self._described(error)})
        return results

    async def _answer(self, request: requests.Request) -> dict[str, Any]:
        stream = self._stream
        if stream.is_closed:
            raise HranaError("the stream is closed", "STREAM_CLOSED")
        match request:
            case requests.Execute(stmt):
                return {"result": await self._execute(stmt)}
            case requests.Close():
                stream.drop()
            case requests.RunBatch(batch):
                return {"result": await stream.until_it_wins(partial(self._batch, batch, self._size_bytes))}
            case requests.GetAutocommit():
                return {"is_autocommit": not stream.in_transaction}
            case requests.RunSequence():
                await stream.run_sequence(request)
            case requests.Describe():
                return {"result": Raw(self._counted(encode(await stream.describe(request))))}
            case requests.StoreSql(sql_id, sql):
                self._streams.check_room_for(sql)
                stream.store(sql_id, sql)
            case requests.CloseSql(sql_id):
                stream.forget(sql_id)
        return {}

    async def _execute(self, stmt: requests.Stmt) -> Raw:
        self._earlier_bytes, self._columns, self._rows = self._size_bytes, b"[]", []
        try:
            counts = await self._stream.run(stmt, self)
        except Error:
            self._size_bytes = self._earlier_bytes
            raise
        rows, self._rows = self._rows, []
        return Raw(encode({"cols": Raw(self._columns), "rows": rows, **counts}))

    async def _batch(self, batch: requests.Batch, earlier_bytes: int) -> dict[str, Any]:
        self._size_bytes = earlier_bytes
        results: list[Raw | None] = [None] * len(batch.steps)
        errors: list[dict[str, Any] | None] = [None] * len(batch.steps)

        async def run_step(number: int, stmt: requests.Stmt) -> bool:
            try:
                results[number] = await self._execute(stmt)
            except Error as error:
                errors[number] = self._described(error)
            return errors[number] is None

        await self._stream.run_batch(batch, run_step)
        return {"step_results": results, "step_errors": errors}

    def start(self, names: Sequence[Any]) -> None:
        self._size_bytes, self._rows = self._earlier_bytes, []
        self._columns = self._counted(encode(columns(names)))

    async def take(self, rows: Sequence[SqlRow]) -> None:
        self._rows.append(Raw(self._counted(encode(list(map(written, rows)))[1:-1])))

    def _counted(self, data: bytes) -> bytes:
        if self._size_bytes + len(data) > MAX_RESPONSE_BYTES:
            limit = f"the limit of {MAX_RESPONSE_BYTES >> 20} MiB"
            raise ResponseTooLarge(f"the response is over {limit}; ask for fewer rows, or use a cursor")
        self._size_bytes += len(data)
        self._stream.keep(self._size_bytes)
        return data

    def _described(self, error: Error) -> dict[str, Any]:
        """A message may quote any amount of SQL."""
        answer = described(error, max(MAX_RESPONSE_BYTES - self._size_bytes, _LEAST_MESSAGE_CHARACTERS))
        self._size_bytes += len(answer["message"])
        return answer
