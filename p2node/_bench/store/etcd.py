"""The baseline: three etcd processes with their default settings, and a client for their HTTP gateway.

The client is written out, since `http.client` spends several times as long on a reply as p2node's client does.
"""

import json
import os
import re
import socket
import subprocess
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Self

import trio

from p2node import Error
from p2node._addresses import split_address
from p2node._bench.harness.command import require

_TIMEOUT_S = 30.0
_READ_BYTES = 65536
_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)", re.IGNORECASE)


def _request(key: str, value: str | None = None) -> bytes:
    """A put, or without a value a read, which is linearizable by default."""
    fields = {"key": b64encode(key.encode()).decode()}
    if value is not None:
        fields["value"] = b64encode(value.encode()).decode()
    method, body = b"range" if value is None else b"put", json.dumps(fields).encode()
    return b"POST /v3/kv/%s HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s" % (method, len(body), body)


def _answer(reply: bytearray, more: bytes | bytearray) -> list[str] | None:
    """Adds to the reply. Once that is whole, returns the values in it."""
    require(more, "etcd closed the connection")
    reply += more
    head, is_whole, body = reply.partition(b"\r\n\r\n")
    if not is_whole:
        return None
    if not (length := _LENGTH.search(head)) or not head.startswith(b"HTTP/1.1 200"):
        raise Error(f"etcd answered {bytes(reply[:500])!r}")
    if len(body) < int(length[1]):
        return None
    return [b64decode(each["value"]).decode() for each in json.loads(body).get("kvs", ())]


class EtcdClient:
    def __init__(self, address: str) -> None:
        self._socket = socket.create_connection(split_address(address), _TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.close = self._socket.close

    def ask(self, key: str, value: str | None = None) -> list[str]:
        self._socket.sendall(_request(key, value))
        reply = bytearray()
        while (values := _answer(reply, self._socket.recv(_READ_BYTES))) is None:
            pass
        return values


class AsyncEtcdClient:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream, self.aclose = stream, stream.aclose

    @classmethod
    async def dial(cls, address: str) -> Self:
        return cls(await trio.open_tcp_stream(*split_address(address)))

    async def ask(self, key: str, value: str | None = None) -> list[str]:
        await self._stream.send_all(_request(key, value))
        reply = bytearray()
        while (values := _answer(reply, await self._stream.receive_some(_READ_BYTES))) is None:
            pass
        return values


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
        deadline = time.monotonic() + _TIMEOUT_S
        while not all(map(_serves, clients)):
            for process, log in started:
                require(process.poll() is None, f"etcd stopped: {log.read_text(errors='replace')[-500:]}")
            require(time.monotonic() < deadline, f"etcd did not start within {_TIMEOUT_S:g} s")
            time.sleep(0.1)
        yield clients
