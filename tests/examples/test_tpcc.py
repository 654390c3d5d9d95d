"""The example's job, against the same records as whole transactions, one by one in SQLite."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import p2node

EXAMPLE = Path(__file__).parents[2] / "examples" / "tpcc.py"


def new_order(db, w, at, d, c, lines):
    (o,) = db.execute("SELECT next_o FROM district WHERE (w, d) = (?, ?)", (w, d)).fetchone()
    db.execute("UPDATE district SET next_o = next_o + 1 WHERE (w, d) = (?, ?)", (w, d))
    db.execute("INSERT INTO orders VALUES (?, ?, ?, ?, ?, NULL)", (w, d, o, c, at))
    db.execute("INSERT INTO new_order VALUES (?, ?, ?)", (w, d, o))
    for number, line in enumerate(lines, 1):
        item, supplier, quantity = line["item"], line["supplier"], line["quantity"]
        query = "SELECT price, quantity, info FROM item JOIN stock USING (item) WHERE (w, item) = (?, ?)"
        price, held, info = db.execute(query, (supplier, item)).fetchall()[0]
        left = held - quantity if held >= quantity + 10 else held - quantity + 91
        changes = "quantity = ?, sold = sold + ?, orders = orders + 1, remote = remote + ?"
        values = left, quantity, supplier != w, supplier, item
        db.execute(f"UPDATE stock SET {changes} WHERE (w, item) = (?, ?)", values)
        row = w, d, o, number, item, supplier, quantity, price * quantity, info
        db.execute("INSERT INTO order_line VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?)", row)


def delivery(db, w, at, carrier):
    for d in range(1, 11):
        for key in db.execute("SELECT * FROM new_order WHERE (w, d) = (?, ?) ORDER BY o LIMIT 1", (w, d)).fetchall():
            where = f"WHERE (w, d, o) = {key}"
            db.execute(f"DELETE FROM new_order {where}")
            ((c,),) = db.execute(f"UPDATE orders SET carrier = ? {where} RETURNING c", (carrier,))
            amounts = db.execute(f"UPDATE order_line SET delivered = ? {where} RETURNING amount", (at,))
            charge = "UPDATE customer SET balance = balance + ?, deliveries = deliveries + 1"
            db.execute(f"{charge} WHERE (w, d, c) = (?, ?, ?)", (sum(amount for (amount,) in amounts), w, d, c))


def one_by_one(tpcc, records):
    """The rows of each table, and the records that were rolled back."""
    with closing(sqlite3.connect(":memory:")) as db:
        with db:
            for name, columns in tpcc.TABLES.items():
                db.execute(f"CREATE TABLE {name} ({columns})")
            tpcc.fill(db)
        refused = []
        for record in map(dict, records):
            try:
                with db:
                    {"new-order": new_order, "delivery": delivery}[record.pop("kind")](db, **record)
            except IndexError:  # No such item.
                refused.append(record["at"])
        return contents(tpcc, db), refused


def contents(tpcc, db):
    return {name: sorted(db.execute(f"SELECT * FROM {name}")) for name in tpcc.TABLES}


@pytest.mark.parametrize(("count", "seed"), [(300, 1), pytest.param(2000, 2, marks=pytest.mark.soak)])
def test_the_job_ends_as_the_records_do_one_by_one(count, seed):
    tpcc = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    records = list(tpcc.make_records(count, seed))
    expected, refused = one_by_one(tpcc, records)
    assert refused and 0 < len(expected["new_order"]) < len(expected["orders"])
    assert any(remote for *_, remote, _ in expected["stock"])

    sim = p2node.Simulation(seed=seed)
    for name in "abc":
        sim.add(name, join=None if name == "a" else "a")
    sim.run(30)
    db, rejects = sim.connect("a", autocommit=True), []
    tpcc.create(db)
    tpcc.fill(db)
    summary = tpcc.job.run(db, records, run="test", rejects=rejects)
    assert contents(tpcc, db) == expected
    assert sorted(reject["at"] for reject in rejects) == refused
    assert (summary.records, summary.conflicts) == (count, 0)
