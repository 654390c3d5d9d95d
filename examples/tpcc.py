"""New-Order and Delivery, derived from TPC-C, as a job of three steps. Run: python examples/tpcc.py

The tables end as if the records had run one by one, in the input's order. Whatever depends on that order happens in the
first step, which keeps it for each warehouse. Changes of stock commute, since a quantity wraps around within 10 to 100.
Taxes, discounts and most columns of text are left out, and money is in cents. Real nodes load this file with --plugin.
"""

from itertools import product
from random import Random

import p2node

WAREHOUSES, DISTRICTS, CUSTOMERS, ITEMS = range(1, 5), range(1, 11), range(1, 31), range(1, 201)
TABLES = {  # In each, w is the warehouse, d the district, c the customer and o the order.
    "district": "w INT, d INT, next_o INT, PRIMARY KEY (w, d)",
    "customer": "w INT, d INT, c INT, balance INT, deliveries INT, PRIMARY KEY (w, d, c)",
    "orders": "w INT, d INT, o INT, c INT, entered INT, carrier INT, PRIMARY KEY (w, d, o)",
    "new_order": "w INT, d INT, o INT, PRIMARY KEY (w, d, o)",
    "order_line": "w INT, d INT, o INT, number INT, item INT, supplier INT, quantity INT, amount INT, delivered INT, "
    "info TEXT, PRIMARY KEY (w, d, o, number)",
    "stock": "w INT, item INT, quantity INT, sold INT, orders INT, remote INT, info TEXT, PRIMARY KEY (w, item)",
    "item": "item INT PRIMARY KEY, price INT",
}
PLACEMENTS = {"district": "PARTITION BY HASH (w)", "item": "REPLICATED"}
WITH_DISTRICT = "PARTITION BY HASH (w) WITH (colocate = 'district')"
THE_ORDER = "w = :w AND d = :d AND o = :o"

job = p2node.Job("tpcc")


@job.step(table="district", key="w")
def at_home(tx, records):
    for record in records:
        if record["kind"] == "new-order":
            yield from new_order(tx, record)
        else:
            deliver(tx, record)


@job.step(table="stock", key="supplier")
def at_supplier(tx, lines):
    take = """UPDATE stock SET quantity = quantity - :quantity + iif(quantity - :quantity < 10, 91, 0),
                  sold = sold + :quantity, orders = orders + 1, remote = remote + (:w != :supplier)
              WHERE w = :supplier AND item = :item"""
    tx.executemany(take, lines)
    for line in lines:
        (info,) = tx.execute("SELECT info FROM stock WHERE w = :supplier AND item = :item", line).fetchone()
        yield {**line, "info": info}


@job.step(table="order_line", key="w")
def back_home(tx, lines):
    tx.executemany(f"UPDATE order_line SET info = :info WHERE {THE_ORDER} AND number = :number", lines)


def new_order(tx, record):
    (o,) = tx.execute("SELECT next_o FROM district WHERE w = :w AND d = :d", record).fetchone()
    order = {**record, "o": o}
    tx.execute("UPDATE district SET next_o = :o + 1 WHERE w = :w AND d = :d", order)
    tx.execute("INSERT INTO orders VALUES (:w, :d, :o, :c, :at, NULL)", order)
    tx.execute("INSERT INTO new_order VALUES (:w, :d, :o)", order)
    for number, wanted in enumerate(record["lines"], 1):
        if not (found := tx.execute("SELECT price FROM item WHERE item = :item", wanted).fetchone()):
            raise ValueError(f"there is no item {wanted['item']}")  # Undoes this order, and no other.
        line = {"w": order["w"], "d": order["d"], "o": o, "number": number, **wanted}
        insert = "INSERT INTO order_line VALUES (:w, :d, :o, :number, :item, :supplier, :quantity, :amount, NULL, NULL)"
        tx.execute(insert, {**line, "amount": found[0] * line["quantity"]})
        yield line


def deliver(tx, record):
    """The oldest waiting order of each district."""
    for d, o in tx.execute("SELECT d, min(o) FROM new_order WHERE w = :w GROUP BY d", record).fetchall():
        order = {**record, "d": d, "o": o}
        tx.execute(f"DELETE FROM new_order WHERE {THE_ORDER}", order)
        tx.execute(f"UPDATE orders SET carrier = :carrier WHERE {THE_ORDER}", order)
        tx.execute(f"UPDATE order_line SET delivered = :at WHERE {THE_ORDER}", order)
        charge = f"""UPDATE customer SET deliveries = deliveries + 1,
                         balance = balance + (SELECT sum(amount) FROM order_line WHERE {THE_ORDER})
                     WHERE w = :w AND d = :d AND c = (SELECT c FROM orders WHERE {THE_ORDER})"""
        tx.execute(charge, order)


def create(db):
    for name, columns in TABLES.items():
        db.execute(f"CREATE TABLE {name} ({columns}) {PLACEMENTS.get(name, WITH_DISTRICT)}")


def fill(db):
    random = Random(0)
    stock = [(w, item, random.randint(10, 100), f"bin {w}-{item}") for w, item in product(WAREHOUSES, ITEMS)]
    db.executemany("INSERT INTO district VALUES (?, ?, 1)", product(WAREHOUSES, DISTRICTS))
    db.executemany("INSERT INTO customer VALUES (?, ?, ?, 0, 0)", product(WAREHOUSES, DISTRICTS, CUSTOMERS))
    db.executemany("INSERT INTO stock VALUES (?, ?, ?, 0, 0, 0, ?)", stock)
    db.executemany("INSERT INTO item VALUES (?, ?)", [(item, random.randint(100, 10_000)) for item in ITEMS])


def make_records(count, seed):
    """One line in ten draws its supplier from all warehouses, and one order in a hundred names an unknown item."""
    random = Random(seed)
    for at in range(count):
        w = random.choice(WAREHOUSES)
        if random.random() < 0.08:
            yield {"kind": "delivery", "w": w, "at": at, "carrier": random.randint(1, 10)}
            continue
        lines = []
        for item in random.sample(ITEMS, random.randint(5, 15)):
            supplier = random.choice(WAREHOUSES) if random.random() < 0.1 else w
            lines.append({"item": item, "supplier": supplier, "quantity": random.randint(1, 10)})
        if random.random() < 0.01:
            lines[-1]["item"] = 0
        d, c = random.choice(DISTRICTS), random.choice(CUSTOMERS)
        yield {"kind": "new-order", "w": w, "at": at, "d": d, "c": c, "lines": lines}


def main():
    sim = p2node.Simulation(seed=1)
    for name in "abc":
        sim.add(name, join=None if name == "a" else "a")
    sim.run(30)
    db, rejects = sim.connect("a", autocommit=True), []
    create(db)
    fill(db)
    job.run(db, make_records(300, seed=1), run="monday", rejects=rejects)
    for reject in sorted(rejects, key=lambda reject: reject["at"]):
        print(f"record {reject['at']} was rejected: {reject['_error']}")
    for w, orders, delivered in db.execute("SELECT w, count(*), count(carrier) FROM orders GROUP BY w ORDER BY w"):
        print(f"warehouse {w}: {orders} orders, {delivered} delivered")


if __name__ == "__main__":
    main()
