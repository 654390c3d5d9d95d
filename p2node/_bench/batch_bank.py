"""Transfers from payers to payees on three real processes: as a job, or one by one. Every balance is checked."""

import csv
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from random import Random
from time import perf_counter
from typing import NamedTuple

import trio

from p2node._bench import batch_job
from p2node._bench.command import progress, require
from p2node._bench.orders_cluster import clients
from p2node._bench.store_cluster import NODES, fresh_cluster, peak_mb, scratch_folder
from p2node._client.async_connection import AsyncConnection
from p2node._client.sockets import connect
from p2node._local_cluster import LocalCluster

CLIENTS = 8
_FIELDS = "payer", "payee", "amount"
_FILL_ROWS = 2000  # At a time. Few, so that filling does not set a node's peak memory.


class JobRun(NamedTuple):
    records: int
    seconds: float
    conflicts: int
    node_mb: float | None  # The peak of the largest, since it started.
    client_mb: float | None


class Bank:
    def __init__(self, local: LocalCluster, accounts: int, seed: int) -> None:
        self._local, self._accounts, self._random, self._runs = local, accounts, Random(seed), count(1)
        self._balances = {"payer": [0] * accounts, "payee": [0] * accounts}  # As they should be.

    def fill(self) -> None:
        with connect(self._local.addresses[0], autocommit=True) as db:
            for table in self._balances:
                db.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, balance INTEGER) WITH (fragments = {NODES})")
                rows = ((each,) for each in range(self._accounts))
                while some := list(islice(rows, _FILL_ROWS)):
                    db.executemany(f"INSERT INTO {table} VALUES (?, 0)", some)
        self._local.settle()

    def _transfer(self) -> dict[str, int]:
        """Makes one up, which must then take effect."""
        payer, payee = self._random.randrange(self._accounts), self._random.randrange(self._accounts)
        amount = self._random.randint(1, 10_000)
        self._balances["payer"][payer] -= amount
        self._balances["payee"][payee] += amount
        return {"payer": payer, "payee": payee, "amount": amount}

    def _audit(self, what: str) -> None:
        with connect(self._local.addresses[-1]) as db:
            for table, balances in self._balances.items():
                rows = db.execute(f"SELECT id, balance FROM {table} ORDER BY id").fetchall()
                require(rows == list(enumerate(balances)), f"the balances of {table} are wrong after {what}")

    def run_job(self, records: int) -> JobRun:
        """The time is the whole client's, its start and its reading of the file included."""
        with scratch_folder() as folder:
            with (folder / "transfers.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, _FIELDS)
                writer.writeheader()
                writer.writerows(self._transfer() for _ in range(records))
            arguments = self._local.addresses[0], file.name, f"run{next(self._runs)}"
            command, started = [sys.executable, "-P", "-m", batch_job.__name__, *arguments], perf_counter()
            result = subprocess.run(command, capture_output=True, text=True)
            seconds = perf_counter() - started
        require(result.returncode == 0, result.stderr.strip())
        taken, conflicts, client_mb = json.loads(result.stdout)
        require(taken == records, f"the job took {taken:,} of {records:,} records")
        peaks = [peak for node in self._local.nodes if (peak := peak_mb(node.process.pid))]
        self._audit("the job")
        return JobRun(records, seconds, conflicts, max(peaks, default=None), client_mb)

    def run_one_by_one(self, seconds: float) -> float:
        """Records a second. Each is a program, the quickest kind of transaction: no lock waits for the client."""
        done = 0

        async def work(db: AsyncConnection, until: float) -> None:
            nonlocal done
            while perf_counter() < until:
                transfer = self._transfer()
                await db.execute_program([(batch_job.DEBIT, transfer), (batch_job.CREDIT, transfer)])
                done += 1

        async def measure(for_s: float) -> float:
            async with clients(self._local) as (nursery, connections):
                before, started = done, perf_counter()
                for _ in range(CLIENTS):
                    nursery.start_soon(work, next(connections), started + for_s)
            return (done - before) / (perf_counter() - started)

        trio.run(measure, seconds / 5)  # To warm up.
        per_second = trio.run(measure, seconds)
        self._audit("the single transactions")
        return per_second


@contextmanager
def open_bank(accounts: int, seed: int) -> Iterator[Bank]:
    progress(f"loading {accounts:,} payers and as many payees on {NODES} nodes")
    with fresh_cluster("--plugin", batch_job.__name__) as local:
        bank = Bank(local, accounts, seed)
        bank.fill()
        yield bank
