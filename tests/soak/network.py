"""Hosts on one machine: a network namespace for each, and one more for their bridge and their clients.

Every link, address and firewall rule is made inside these, and none of them has a way out.
"""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"


def _run(*command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    if result.returncode:
        raise OSError(f"{' '.join(command)}: {result.stderr.strip()}")


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):  # os.setns needs Python 3.12.
        raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")


class Network(ExitStack):
    """Hosts are numbered from 0. Leaving the `with` block deletes everything."""

    def __init__(self, count):
        super().__init__()
        prefix = f"p2node-{secrets.token_hex(4)}"
        self.hub = f"{prefix}-hub"
        self.hosts = [f"{prefix}-{number}" for number in range(count)]
        self.addresses = [f"{_SUBNET}.{number + 1}" for number in range(count)]

    def build(self):
        """Skips the test where this cannot be done."""
        if os.geteuid():
            pytest.skip("network namespaces need root")
        for program, package in ("ip", "iproute2"), ("nft", "nftables"):
            if not shutil.which(program):
                pytest.skip(f"{package} is not installed")
        try:
            self._add(self.hub)
            self._filter(self.hub, [])
        except OSError as error:
            pytest.skip(f"this machine allows no network namespaces with nftables: {error}")
        self._configure(self.hub, "link add bridge0 type bridge", *_up("bridge0", f"{_SUBNET}.254"))
        for number, (host, address) in enumerate(zip(self.hosts, self.addresses, strict=True)):
            self._add(host)
            self._configure(
                self.hub,
                f"link add port{number} type veth peer name wire netns {host}",
                f"link set port{number} master bridge0 up",
            )
            self._configure(host, *_up("wire", address))

    @contextmanager
    def inside(self, namespace):
        """Moves this thread. The threads, processes and sockets that it makes meanwhile stay there for good."""
        with open("/proc/thread-self/ns/net") as before, open(f"/run/netns/{namespace}") as wanted:
            try:
                _enter(wanted)
                yield
            finally:
                _enter(before)

    def cut(self, links):
        """Silently drop the packets of just these (sender, receiver) pairs. Clients still reach every host."""
        for number, host in enumerate(self.hosts):
            self._filter(host, [self.addresses[sender] for sender, receiver in links if receiver == number])

    def _add(self, namespace):
        _run("ip", "netns", "add", namespace)
        self.callback(_run, "ip", "netns", "delete", namespace)
        self._configure(namespace, "link set lo up")

    @staticmethod
    def _configure(namespace, *commands):
        _run("ip", "-netns", namespace, "-batch", "-", text="\n".join(commands) + "\n")

    @staticmethod
    def _filter(namespace, senders):
        lines = [
            "add table ip faults",
            "add chain ip faults arriving { type filter hook input priority 0; }",
            "flush chain ip faults arriving",
            *(f"add rule ip faults arriving ip saddr {sender} drop" for sender in senders),
        ]
        _run("ip", "netns", "exec", namespace, "nft", "-f", "/dev/stdin", text="\n".join(lines) + "\n")


def _up(device, address):
    return f"address add {address}/24 dev {device}", f"link set {device} up"
