"""Real nodes and commands for tests, and a peer that speaks the wire format with no help from the product."""

import os
import select
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack

import msgpack
import pytest

from elements.state.sqlite import SERIES
from p2node._local_cluster import NodeProcess

P2NODE = [sys.executable, "-m", "p2node"]
WAIT_S = 30


def cli(*arguments, status=0, **options):
    result = subprocess.run([*P2NODE, *map(str, arguments)], capture_output=True, text=True, timeout=90, **options)
    assert "Traceback" not in result.stderr and result.returncode == status, result.stderr
    return result


def eventually(condition):
    deadline = time.monotonic() + WAIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def await_log(node, text):
    eventually(lambda: text in "\n".join(list(node.log)))


def place(address):
    host, port = address.split(":")
    return host, int(port)


class Nodes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def launch(self, *arguments, listen="127.0.0.1:0"):
        storage = [] if "--data" in arguments else ["--temporary"]
        node = NodeProcess([*map(str, arguments), *storage, "--listen", listen])
        self.callback(self._stop, node)
        return node

    def start(self, *arguments, **options):
        node = self.launch(*arguments, **options)
        node.wait_until_ready()
        return node

    def reserve(self):
        """A socket that refuses connections until it listens, and its address."""
        reserved = self.enter_context(socket.socket())
        reserved.bind(("127.0.0.1", 0))
        reserved.settimeout(WAIT_S)
        return reserved, f"127.0.0.1:{reserved.getsockname()[1]}"

    @staticmethod
    def _stop(node):
        node.process.terminate()
        node.wait()
        assert "Traceback" not in "\n".join(node.log), "\n".join(node.log)


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as started:
        yield started


def member(address, boot_count=1, cluster_id="elsewhere", modules=()):
    return [address, msgpack.ExtType(1, b"\7" * 20), boot_count, cluster_id, "0.1.0", modules, SERIES]


class RawWire:
    def __init__(self, connected):
        self.socket = connected
        connected.settimeout(WAIT_S)

    @classmethod
    def dial(cls, address, kind, *fields, version=2):
        wire = cls(socket.create_connection(place(address)))
        wire.write(["p2node", version, kind, fields])
        return wire

    @classmethod
    def accept(cls, listener, me):
        wire = cls(listener.accept()[0])
        assert wire.read()[:2] == ["p2node", 2]
        wire.write(["p2node", 2, "member", me])
        return wire

    def write(self, value):
        data = msgpack.packb(value)
        self.socket.sendall(struct.pack(">I", len(data)) + data)

    def read(self):
        """None once the other end has closed."""
        header = self._take(4)
        return msgpack.unpackb(self._take(struct.unpack(">I", header)[0])) if header else None

    def _take(self, count):
        data = b""
        try:
            while len(data) < count and (more := self.socket.recv(count - len(data))):
                data += more
        except ConnectionResetError:
            return b""
        return data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


def read_until(screen, text):
    """What a terminal shows, until it has shown this."""
    shown = b""
    while text not in shown:
        assert select.select([screen], [], [], WAIT_S)[0], shown
        shown += os.read(screen, 4096)
    return shown
