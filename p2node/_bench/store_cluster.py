"""The cluster that is measured: three real processes, each with a synced copy of everything."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from p2node._local_cluster import LocalCluster

NODES = 3


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="p2node-bench-") as folder:
        yield Path(folder)


@contextmanager
def fresh_cluster() -> Iterator[LocalCluster]:
    with scratch_folder() as folder, LocalCluster(data=folder) as local:
        local.start(NODES)
        local.settle()
        yield local
