"""A cluster of real processes, each of which syncs its own data."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import p2node
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.timing import timed
from p2node._local_cluster import LocalCluster

NODES = 3
_TIMEOUT_S = 600


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="p2node-bench-") as folder:
        yield Path(folder)


def peak_mb(process: int | str = "self") -> float:
    """0 except on Linux."""
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text()):
            return int(peak[1]) * 1024 / 1e6
    return 0


def run_program(*command: str | Path) -> tuple[float, str]:
    """Its seconds, from its start to its end, and its output."""
    seconds, result = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    require(result.returncode == 0, result.stderr.strip())
    return seconds, result.stdout


class Cluster(LocalCluster):
    def connect(self, address: str | list[str] | None = None) -> p2node.Connection:
        return p2node.connect(address or self.addresses[0], _TIMEOUT_S, autocommit=True, tls=self.admin_key)

    def largest_mb(self) -> float:
        """The highest peak of any node's memory since it started."""
        return max(peak_mb(node.process.pid) for node in self.nodes)

    def cpu_s(self) -> float:
        """Of all the nodes together. The system counts it in ticks, often of 10 ms."""
        return float(sum(sum(psutil.Process(node.process.pid).cpu_times()[:2]) for node in self.nodes))


@contextmanager
def fresh_cluster(
    *arguments: str, nodes: int = NODES, keys: Path | None = None
) -> Iterator[tuple[Cluster, p2node.Connection]]:
    """Settled, and with a connection to its first node."""
    progress(f"starting {nodes} node{'s' * (nodes > 1)}")
    with scratch_folder() as folder, Cluster(arguments, data=folder, keys=keys) as cluster:
        cluster.start(nodes)
        cluster.settle()
        with cluster.connect() as db:
            yield cluster, db
