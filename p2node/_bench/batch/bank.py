"""Transfers from payers to payees on three real processes: as a job, or one by one. Every balance is checked."""

import csv
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from random import Random
from typing import Any, NamedTuple

from p2node import Connection
from p2node._bench.batch import job
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.load import closed_loop, drive
from p2node._bench.harness.processes import NODES, Cluster, fresh_cluster, run_program, scratch_folder

CLIENTS = 8
_FIELDS = "payer", "payee", "amount"
_FILL_ROWS = 2000  # At a time. Few, so that filling does not set a node's peak memory.


class JobRun(NamedTuple):
    records: int
    seconds: float
    conflicts: int
    node_mb: float  # The peak of the largest, since it started.
    client_mb: float


class Bank:
    def __init__(self, cluster: Cluster, db: Connection, accounts: int, seed: int) -> None:
        self._cluster, self._accounts, self._random, self._runs = cluster, accounts, Random(seed), count(1)
        self._balances = {"payer": [0] * accounts, "payee": [0] * accounts}  # As they should be.
        for table in self._balances:
            db.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, balance INTEGER) WITH (fragments = {NODES})")
            rows = ((each,) for each in range(accounts))
            while some := list(islice(rows, _FILL_ROWS)):
                db.executemany(f"INSERT INTO {table} VALUES (?, 0)", some)
        cluster.settle()

    def _transfer(self) -> dict[str, int]:
        """Makes one up, which must then take effect."""
        payer, payee = self._random.randrange(self._accounts), self._random.randrange(self._accounts)
        amount = self._random.randint(1, 10_000)
        self._balances["payer"][payer] -= amount
        self._balances["payee"][payee] += amount
        return {"payer": payer, "payee": payee, "amount": amount}

    def _audit(self, what: str) -> None:
        with self._cluster.connect(self._cluster.addresses[-1]) as db:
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
            arguments = self._cluster.addresses[0], file.name, f"run{next(self._runs)}"
            seconds, output = run_program(sys.executable, "-P", job.__file__, *arguments)
        taken, conflicts, client_mb = json.loads(output)
        require(taken == records, f"the job took {taken:,} of {records:,} records")
        node_mb = self._cluster.largest_mb()
        self._audit("the job")
        return JobRun(records, seconds, conflicts, node_mb, client_mb)

    def run_one_by_one(self, seconds: float) -> float:
        """Records a second. Each is a program, the quickest kind of transaction: no lock waits for the client."""

        async def transfer(db: Any) -> None:
            record = self._transfer()
            await db.execute_program([(job.DEBIT, record), (job.CREDIT, record)])

        tally = drive(self._cluster, closed_loop, transfer, CLIENTS, seconds)
        self._audit("the single transactions")
        return tally.per_second()


@contextmanager
def open_bank(accounts: int, seed: int) -> Iterator[Bank]:
    with fresh_cluster("--plugin", job.__file__) as (cluster, db):
        progress(f"loading {accounts:,} payers and as many payees")
        yield Bank(cluster, db, accounts, seed)
