"""The baseline: three etcd processes with their default settings, and a client for their HTTP gateway."""

import os
import socket
import subprocess
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from p2node import Error
from p2node._bench.harness.command import require
from p2node._bench.store.http_client import TIMEOUT_S, AsyncHttpClient, HttpClient


def _request(key: str, value: str | None) -> tuple[str, object]:
    """A put, or without a value a read, which is linearizable by default."""
    fields = {"key": b64encode(key.encode()).decode()}
    if value is None:
        return "/v3/kv/range", fields
    return "/v3/kv/put", fields | {"value": b64encode(value.encode()).decode()}


def _values(answer: Any) -> list[str]:
    return [b64decode(each["value"]).decode() for each in answer.get("kvs", ())]


class EtcdClient(HttpClient):
    def ask(self, key: str, value: str | None = None) -> list[str]:
        return _values(self.post(*_request(key, value)))


class AsyncEtcdClient(AsyncHttpClient):
    async def ask(self, key: str, value: str | None = None) -> list[str]:
        return _values(await self.post(*_request(key, value)))


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def _serves(address: str) -> bool:
    with suppress(OSError, Error), closing(EtcdClient(address)) as client:
        client.ask("ready")
        return True
    return False


@contextmanager
def etcd_cluster(program: str, folder: Path, count: int) -> Iterator[list[str]]:
    """Yields the addresses for clients, once each of them answers."""
    addresses = _free_addresses(2 * count)
    clients, peers = addresses[:count], addresses[count:]
    members = ",".join(f"etcd{number}=http://{peer}" for number, peer in enumerate(peers))
    # Its ETCD_ variables could aim it at a real cluster, and a proxy variable away from loopback.
    environment = {name: os.environ[name] for name in ("PATH", "ETCD_UNSUPPORTED_ARCH") if name in os.environ}
    with ExitStack() as stack:
        started = []
        for number, (client, peer) in enumerate(zip(clients, peers, strict=True)):
            command = [
                *(program, f"--name=etcd{number}", f"--data-dir={folder}/etcd{number}", f"--initial-cluster={members}"),
                *(f"--listen-client-urls=http://{client}", f"--advertise-client-urls=http://{client}"),
                *(f"--listen-peer-urls=http://{peer}", f"--initial-advertise-peer-urls=http://{peer}"),
            ]
            log = folder / f"etcd{number}.log"
            with log.open("w") as output:
                process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, log))
        deadline = time.monotonic() + TIMEOUT_S
        while not all(map(_serves, clients)):
            for process, log in started:
                require(process.poll() is None, f"etcd stopped: {log.read_text(errors='replace')[-500:]}")
            require(time.monotonic() < deadline, f"etcd did not start within {TIMEOUT_S:g} s")
            time.sleep(0.1)
        yield clients
