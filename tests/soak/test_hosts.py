"""Five real nodes with TLS, on hosts of their own, under kills, pauses and partitions.

SOAK_HOSTS_SECONDS is the length, and SOAK_SEED picks the faults.
The logs and the history stay in pytest's temporary folder.
"""

import os
import select
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from random import Random

import pytest

from tests.soak import bank
from tests.soak.hosts import Hosts, Nemesis
from tests.soak.network import Network

pytestmark = [pytest.mark.soak, pytest.mark.timeout(0)]  # Its length is the user's choice.

HOSTS, WRITERS, READERS = 5, "abcd", "xy"
LEAST_PER_S = 0.5  # Of transfers, and of totals a fifth of that. A cluster that refuses everything shows no anomaly.
LONGEST_STALL_S = 90


@pytest.fixture
def network():
    with Network(HOSTS) as network:
        network.build()
        yield network


def _client(hosts, letter, seed):
    rng = Random(f"{seed}{letter}")

    def connect(**options):
        return hosts.connect([rng.randrange(HOSTS)], **options)

    return bank.Client(letter, rng, connect, writes=letter in WRITERS)


def _run(hosts, nemesis, clients, seconds):
    stop = threading.Event()
    with ThreadPoolExecutor(len(clients)) as threads:
        try:
            running = [threads.submit(client.run, stop) for client in clients]
            nemesis.run(seconds)
        finally:
            stop.set()
    operations = sorted((each for client in clients for each in client.operations), key=lambda each: each.started)
    (hosts.folder / "history.log").write_text("".join(f"{each}\n" for each in operations))
    for each in running:
        each.result()
    hosts.check_running()
    return operations


def test_no_acknowledged_transfer_is_lost_and_no_reader_sees_an_anomaly(network, tmp_path, announce, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # Other tests would evict the compiled rules between restarts.
    seconds, seed = float(os.environ.get("SOAK_HOSTS_SECONDS", 600)), int(os.environ.get("SOAK_SEED", 1))
    with network.inside(network.hub), Hosts(network, tmp_path) as hosts:
        hosts.start()
        hosts.settle()
        with hosts.connect([0], autocommit=True) as db:
            bank.create(db)
        hosts.settle()
        nemesis, clients = Nemesis(hosts, Random(seed)), [_client(hosts, each, seed) for each in WRITERS + READERS]
        started = time.monotonic()
        operations = _run(hosts, nemesis, clients, seconds)
        ended = time.monotonic()
        hosts.settle()
        states = []
        for number in range(HOSTS):
            with hosts.connect([number]) as db:
                states.append(bank.final_state(db))

    transfers = Counter(each.outcome for each in operations if each.changes)
    totals = sum(each.outcome == "done" and each.total is not None for each in operations)
    commits = sorted(each.finished for each in operations if each.changes and each.outcome == "done")
    stall_s = max(later - earlier for earlier, later in pairwise([started, *commits, ended]))
    announce(
        f"{HOSTS} hosts, seed {seed}, {ended - started:.0f} s: "
        f"{', '.join(f'{count} {kind}' for kind, count in sorted(nemesis.counts.items()))}; "
        f"{transfers['done']:,} transfers committed, {transfers['failed']:,} failed, {transfers['unknown']:,} unknown; "
        f"{totals:,} totals read; at most {stall_s:.0f} s without a commit"
    )
    assert all(state == states[0] for state in states), "the nodes disagree"
    bank.check_history(operations, *states[0])
    hosts.check_logs()
    assert transfers["done"] >= LEAST_PER_S * seconds and totals >= LEAST_PER_S * seconds / 5, "too little was done"
    assert stall_s <= LONGEST_STALL_S


def test_a_cut_drops_just_its_links(network):
    """Otherwise the partitions above might be none."""

    def arrives(sender, receiver):
        with network.inside(network.hosts[receiver]), socket.socket(type=socket.SOCK_DGRAM) as listener:
            listener.bind((network.addresses[receiver], 0))
            with network.inside(sender), socket.socket(type=socket.SOCK_DGRAM) as talker:
                talker.sendto(b"hello", listener.getsockname())
            return bool(select.select([listener], [], [], 1)[0])

    first, second, third, *_ = network.hosts
    network.cut([(0, 1)])
    assert not arrives(first, 1)
    assert arrives(second, 0) and arrives(third, 1) and arrives(network.hub, 1)
    network.cut([])
    assert arrives(first, 1)
