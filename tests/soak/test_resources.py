"""Memory and open files stay flat on three real nodes under a light mixed load.

The nodes' caches are filled first. SOAK_RESOURCES_SECONDS is the length of the rest, whose first third is
warm-up. The samples stay in pytest's temporary folder.
"""

import os
import time
from random import Random
from statistics import median

import psutil
import pytest

from p2node._local_cluster import LocalCluster
from p2node._network.jobs import _MAX_IDLE
from tests.soak.shop import Shop

pytestmark = [pytest.mark.soak, pytest.mark.timeout(0)]  # Its length is the user's choice.

NODES, ACTIONS_PER_S, SAMPLES = 3, 12, 180
LEAST_ACTIONS_PER_S = 2
FILLING_ROUNDS = 400  # Each node then has seen about twice as many statements as it keeps.
MOST_MB, MOST_GROWTH, MOST_MORE_FILES = 180, 0.05, 4
# Any burst adds to the pool of readers, each with the store and its log open. So those have a ceiling instead.
MOST_STORE_FILES = 2 * _MAX_IDLE + 8


def _levels(samples):
    """Just after the warm-up, and at the end. Medians, since any one sample may catch a request under way."""
    return median(samples[SAMPLES // 3 : SAMPLES // 2]), median(samples[-SAMPLES // 6 :])


def _sample(process, folder):
    """Resident megabytes, open files in the data folder, and all other descriptors."""
    of_store = sum(file.path.startswith(str(folder.resolve())) for file in process.open_files())
    return round(process.memory_info().rss / 1e6, 1), of_store, process.num_fds() - of_store


def _work(shop, seconds):
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        shop.do_one()
        time.sleep(max(started + 1 / ACTIONS_PER_S - time.monotonic(), 0))


def test_memory_and_open_files_stay_flat(tmp_path, announce):
    seconds, seed = float(os.environ.get("SOAK_RESOURCES_SECONDS", 1200)), int(os.environ.get("SOAK_SEED", 1))
    log, samples = [], []
    with LocalCluster(data=tmp_path, on_log=log.append) as local, (tmp_path / "samples.csv").open("w", 1) as file:
        processes = [psutil.Process(node.process.pid) for node in local.start(NODES)]
        local.settle()
        with Shop(local.addresses, Random(seed)) as shop:
            shop.fill()
            local.settle()
            shop.fill_caches(FILLING_ROUNDS)
            shop.do_each()
            started = time.monotonic()
            for _ in range(SAMPLES):
                _work(shop, seconds / SAMPLES)  # Catching up after a stall would take many samples of one instant.
                samples.append([_sample(each, tmp_path) for each in processes])
                print(shop.counts.total(), *(figure for node in samples[-1] for figure in node), sep=",", file=file)
            seconds = time.monotonic() - started
        cores = sum(sum(each.cpu_times()[:2]) for each in processes) / seconds

    levels = [[_levels(series) for series in zip(*node, strict=True)] for node in zip(*samples, strict=True)]
    lines = [
        f"node {number}: {memory[0]:.1f} -> {memory[1]:.1f} MB, "
        f"open files: {store[0]:g} -> {store[1]:g} of the store, {files[0]:g} -> {files[1]:g} others"
        for number, (memory, store, files) in enumerate(levels, 1)
    ]
    title = (
        f"seed {seed}, {seconds:.0f} s, {shop.counts.total():,} actions, {cores:.2f} cores; after warm-up -> at the end"
    )
    announce("\n".join([title, *lines]))
    assert not any("Traceback" in line for line in log), "\n".join(log)
    assert shop.counts.total() >= LEAST_ACTIONS_PER_S * seconds, "too little was done"
    for line, (memory, store, files) in zip(lines, levels, strict=True):
        assert memory[1] <= memory[0] * (1 + MOST_GROWTH) and files[1] <= files[0] + MOST_MORE_FILES, line
        assert memory[1] <= MOST_MB and store[1] <= MOST_STORE_FILES, line
