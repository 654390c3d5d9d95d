"""A job of payments on a simulated cluster, and ways to interrupt its client."""

import random
from collections import Counter

import p2node
from tests.dbops.clusters import cluster


def payments_job():
    job = p2node.Job("payments")

    @job.step(table="customer", key="customer")
    def find_account(tx, records):
        for record in records:
            (account,) = tx.execute("SELECT account FROM customer WHERE id = ?", (record["customer"],)).fetchone()
            yield {"account": account, "amount": record["amount"]}

    @job.step(table="account", key="account")
    def debit(tx, records):
        tx.executemany("UPDATE account SET balance = balance - :amount WHERE id = :account", records)
        tx.executemany("INSERT INTO history VALUES (:account, :amount)", records)

    return job


class Bank:
    def __init__(self, placement="HASH", seed=1, size=100, nodes=1):
        (self.sim, self.db), self.job, self.size = cluster(nodes, seed), payments_job(), size
        self.rng = random.Random(seed)
        self.db.executescript(f"""
            CREATE TABLE customer (id INTEGER PRIMARY KEY, account INT) PARTITION BY {placement} (id);
            CREATE TABLE account (id INTEGER PRIMARY KEY, balance INT) PARTITION BY {placement} (id);
            CREATE TABLE history (account INT, amount) PARTITION BY {placement} (account)
                WITH (colocate = 'account')""")
        self.db.executemany("INSERT INTO customer VALUES (?, ?)", [(n, n * 7 % size) for n in range(size)])
        self.db.executemany("INSERT INTO account VALUES (?, 0)", [(n,) for n in range(size)])

    def payments(self, count):
        return [{"customer": self.rng.randrange(self.size), "amount": n} for n in range(count)]

    def check(self, payments):
        paid, balances = [(each["customer"] * 7 % self.size, each["amount"]) for each in payments], Counter()
        for account, amount in paid:
            balances[account] -= amount
        assert sorted(self.db.execute("SELECT * FROM history")) == sorted(paid)
        assert sorted(self.db.execute("SELECT * FROM account")) == [(n, balances[n]) for n in range(self.size)]


class ClientDied(BaseException):
    pass


def before(runner, verb, action, count=1):
    """Calls `action` before the runner's request with that verb and count."""
    ask, seen = runner._ask, Counter()

    def asking(name, *fields):
        seen[name] += 1
        if (name, seen[name]) == (verb, count):
            action()
        return ask(name, *fields)

    runner._ask = asking
    return runner


def dying(*_):
    raise ClientDied
