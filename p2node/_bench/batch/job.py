"""The job that is measured. Nodes load this as a plugin, and as a program it is the client: ADDRESS FILE RUN.

The client has a process of its own, so that its memory can be told from the benchmark's.
"""

import json
import sys
from typing import Any

import p2node

DEBIT = "UPDATE payer SET balance = balance - :amount WHERE id = :payer"
CREDIT = "UPDATE payee SET balance = balance + :amount WHERE id = :payee"

job = p2node.Job("transfers")


@job.step(table="payer", key="payer")
def debit(tx: Any, records: list[dict[str, int]]) -> list[dict[str, int]]:
    tx.executemany(DEBIT, records)
    return records


@job.step(table="payee", key="payee")
def credit(tx: Any, records: list[dict[str, int]]) -> None:
    tx.executemany(CREDIT, records)


if __name__ == "__main__":
    from p2node._bench.harness.processes import peak_mb

    address, file, name = sys.argv[1:]
    try:
        with p2node.connect(address, autocommit=True) as db:
            summary = job.run(db, file, run=name)
    except (p2node.Error, KeyboardInterrupt) as error:
        sys.exit(str(error) or "interrupted")
    print(json.dumps([summary.records, summary.conflicts, peak_mb()]))
