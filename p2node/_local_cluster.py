"""Real nodes, each a process of its own, on this machine's loopback."""

import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from elements.errors import Error
from p2node._addresses import join_address, split_address
from p2node._client.sockets import connect
from p2node._keys.layout import ADMIN, NODE

P2NODE = sys.executable, "-P", "-m", "p2node"  # -P: files in the current folder are not modules.
_POLL_S = 0.05
_READY_TIMEOUT_S = 60.0
_STOP_TIMEOUT_S = 10.0
_KEPT_LINES = 200


class NodeProcess:
    def __init__(self, arguments: Sequence[str], on_log: Callable[[str], None] | None = None) -> None:
        """Start `p2node` with these arguments, without waiting for it."""
        self.address = ""  # Known once it is ready.
        self.libsql = ""  # Its URL, with --libsql.
        self.log: deque[str] = deque(maxlen=_KEPT_LINES)
        self.process = subprocess.Popen(
            [*P2NODE, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._ready_or_ended = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(on_log,), daemon=True)
        self._reader.start()

    def _read(self, on_log: Callable[[str], None] | None) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith("ready ") and not self.address:
                    self.address = line.split()[1]
                    self._ready_or_ended.set()
                    continue
                if not self.address and (match := re.search(r" libSQL at (\S+)/", line)):
                    self.libsql = match[1]
                self.log.append(line.rstrip("\n"))
                if on_log:
                    on_log(line.rstrip("\n"))
        self._ready_or_ended.set()

    def wait_until_ready(self, timeout_s: float = _READY_TIMEOUT_S) -> None:
        has_ended = self._ready_or_ended.wait(timeout_s)
        if not self.address:
            outcome = "stopped before it was ready" if has_ended else f"was not ready within {timeout_s:g} s"
            raise Error("\n".join([f"a node {outcome}; the end of its log:", *list(self.log)[-10:]]))

    def wait(self, timeout_s: float = _STOP_TIMEOUT_S) -> int:
        """Wait for its end, kill it if that does not come, and return its exit status."""
        try:
            self.process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self.process.kill()
        status = self.process.wait()
        self._reader.join(_STOP_TIMEOUT_S)
        return status


class LocalCluster:
    """Leaving its `with` block stops every node."""

    def __init__(
        self,
        arguments: Sequence[str] = (),
        *,
        data: Path | None = None,
        keys: Path | None = None,
        first_port: int = 0,
        ports: Mapping[str, str] | None = None,
        on_log: Callable[[str], None] | None = None,
    ) -> None:
        """Every node gets `arguments`. Node K keeps its data in `data`/nodeK. Port 0 picks free ones.

        With `keys`, a folder that `p2node keygen` wrote, the nodes use TLS. `ports` gives the first node's address
        for further options, such as --libsql. The others get the ports that follow it.
        """
        self.admin_key = keys / ADMIN if keys else None
        if keys:
            arguments = [*arguments, "--tls", str(keys / NODE)]
        self.nodes: list[NodeProcess] = []
        self._arguments, self._data, self._on_log = arguments, data, on_log
        self._ports = {"--listen": f"127.0.0.1:{first_port}", **(ports or {})}

    @property
    def addresses(self) -> list[str]:
        return [node.address for node in self.nodes]

    def start(self, count: int) -> list[NodeProcess]:
        """Add nodes, which join through the first, and return them once they are ready."""
        before = len(self.nodes)
        for _ in range(count):
            if self.nodes:
                self.nodes[0].wait_until_ready()
            self._launch()
        for node in self.nodes[before:]:
            node.wait_until_ready()
        return self.nodes[before:]

    def settle(self) -> None:
        """Wait until every node is a live member, and every fragment has all its copies."""
        deadline = time.monotonic() + _READY_TIMEOUT_S
        with connect(self.addresses[0], tls=self.admin_key) as db:
            while db.execute("SELECT live, settled FROM p2_cluster").fetchall() != [(len(self.nodes), 1)]:
                if time.monotonic() > deadline:
                    raise Error(f"the cluster did not settle within {_READY_TIMEOUT_S:g} s")
                time.sleep(_POLL_S)

    def _launch(self) -> None:
        name, on_log = f"node{len(self.nodes) + 1}", self._on_log
        arguments = list(self._arguments)
        for option, first in self._ports.items():
            host, port = split_address(first)
            arguments += [option, join_address(host, port and port + len(self.nodes))]
        if self._data:
            arguments += ["--data", str(self._data / name)]
        if self.nodes:
            arguments += ["--join", self.nodes[0].address]
        self.nodes.append(NodeProcess(arguments, (lambda line: on_log(f"{name} {line}")) if on_log else None))

    def stop(self) -> None:
        for node in self.nodes:
            node.process.terminate()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for node in self.nodes:
            node.wait(max(deadline - time.monotonic(), 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
