"""Prepares the next statement's rows while the database stores the last one's."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import msgpack

from p2node._client.parameters import PackedSets
from p2node._loading.records import Batch

# A batch is one atomic statement, so it must stay well below a fragment's limit and the timeout.
MAX_ROWS = 20_000
_MAX_CHARACTERS = 2**21


def merged(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Joins the reader's batches, one for each block of the file, into fewer and larger ones."""
    lines: list[int] = []
    rows: list[tuple[Any, ...]] = []
    characters = 0
    for batch in batches:
        lines += batch.lines
        rows += batch.rows
        characters += batch.characters
        # A bad row goes at once: it may be the cause of an error that follows.
        if len(rows) >= MAX_ROWS or characters >= _MAX_CHARACTERS or batch.bad_rows or (batch.is_pause and rows):
            yield Batch(lines, rows, batch.bad_rows, characters)
            lines, rows, characters = [], [], 0
    if rows:
        yield Batch(lines, rows, [], characters)


def _packed(batch: Batch) -> PackedSets | None:
    try:
        return PackedSets(msgpack.packb(batch.rows))
    except (UnicodeEncodeError, OverflowError):  # The connection says what is wrong with them.
        return None


def read_ahead(batches: Iterator[Batch]) -> Generator[tuple[Batch, PackedSets | None], None, None]:
    """Each with its rows as they will travel."""
    ready: queue.Queue[tuple[Batch, PackedSets | None] | Exception | None] = queue.Queue(1)
    is_closed = threading.Event()

    def read() -> None:
        try:
            for batch in batches:
                ready.put((batch, _packed(batch)))
                if is_closed.is_set():
                    return
            ready.put(None)
        except Exception as error:
            ready.put(error)

    # A daemon, and never joined, because it may be waiting for a pipe.
    threading.Thread(target=read, name="read-ahead", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        is_closed.set()
        with suppress(queue.Empty):
            ready.get_nowait()
