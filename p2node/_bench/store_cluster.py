"""The cluster that is measured: three real processes, each with a synced copy of everything."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2node._local_cluster import LocalCluster

NODES = 3


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="p2node-bench-") as folder:
        yield Path(folder)


@contextmanager
def fresh_cluster(*arguments: str, keys: Path | None = None) -> Iterator[LocalCluster]:
    with scratch_folder() as folder, LocalCluster(arguments, data=folder, keys=keys) as local:
        local.start(NODES)
        local.settle()
        yield local


def peak_mb(process_id: int) -> float | None:
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process_id}/status").read_text()):
            return int(peak[1]) * 1024 / 1e6
    return None
