"""Reading a pipe without holding back what has come through it."""

import time
from collections.abc import Iterator
from select import select
from typing import IO

PATIENCE_S = 0.2  # Only time spent waiting counts, so a pipe that keeps up with the load never pauses.


def arrivals(pipe: IO[bytes], block: bytes, size: int, later_size: int) -> Iterator[bytes | None]:
    """Blocks that start with `block`, and None for a pause: what came before it has waited long enough."""
    patience_s: float | None = PATIENCE_S  # None while nothing has come since the last pause.
    while True:
        is_ready = bool(select([pipe], [], [], 0)[0])
        if not is_ready:
            started = time.monotonic()
            is_ready = bool(select([pipe], [], [], patience_s)[0])
            patience_s = patience_s and patience_s - (time.monotonic() - started)
        if is_ready:
            if not (part := pipe.read(size - len(block))):
                break
            block += part
        patience_s = PATIENCE_S if patience_s is None else patience_s
        is_pause = not is_ready or patience_s <= 0
        if block and (is_pause or len(block) >= size):
            yield block
            block, size = b"", later_size
        if is_pause:
            yield None
            patience_s = None
    if block:
        yield block
