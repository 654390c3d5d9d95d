"""The moments at which a node looks after itself. Its chores share them, so an idle node wakes once for all."""

import math

import trio

_TICK_S = 0.1


async def tick(every: int = 1) -> None:
    """Wait for the next tenth of a second whose number is a multiple of `every`."""
    number = math.floor(trio.current_time() / _TICK_S + 0.01)
    await trio.sleep_until((number // every + 1) * every * _TICK_S)
