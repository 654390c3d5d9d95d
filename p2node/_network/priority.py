"""How a job's thread gives way to steps, and still gets its share of a busy machine."""

import ctypes
import os
import platform
import struct
import sys
import threading
from contextlib import suppress

# Above the node's own. A job that shares a core with a busy process takes 1 + 1.25 ** NICENESS times as long.
# More would shorten keyed reads beside scans, but a thread cannot get back a priority that it has given up.
NICENESS = 4
# Since Linux 6.12, a thread with a shorter slice goes first when it wakes. That does not change their shares.
SLICE_S = 0.1

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}.get(platform.machine())  # Python has no function for this call.
_C_LIBRARY = ctypes.CDLL(None)


def lower_priority() -> None:
    """Of the calling thread."""
    if sys.platform == "linux":  # Elsewhere a priority belongs to the whole process.
        with suppress(OSError):
            nice = min(os.getpriority(os.PRIO_PROCESS, os.getpid()) + NICENESS, 19)
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), nice)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Its waking never interrupts a step.
            if _SCHED_SETATTR and sys.maxsize > 2**32:
                attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, nice, 0, round(SLICE_S * 1e9), 0, 0)
                _C_LIBRARY.syscall(_SCHED_SETATTR, 0, attributes, 0)
