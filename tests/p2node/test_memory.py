import gc
import weakref

import trio

from p2node._network.memory import collect_cycles


async def test_old_cycles_are_collected_though_little_is_allocated(nursery, autojump_clock):
    class Stream:
        pass

    stream = Stream()
    stream.itself, alive = stream, weakref.ref(stream)
    gc.collect()  # It is now in the oldest generation.
    del stream
    nursery.start_soon(collect_cycles)
    await trio.sleep(6)
    assert alive() is None
