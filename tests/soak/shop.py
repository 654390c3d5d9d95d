"""A mixed load that leaves the data the size it was. Names and texts keep changing, to show up caches with no bound."""

from collections import Counter
from contextlib import ExitStack, closing

import pytest

import p2node

CUSTOMERS, ORDERS, REGIONS = 100, 1000, 5
_BY_REGION = "SELECT region, count(*), sum(amount) FROM orders JOIN customer ON customer.k = customer GROUP BY region"


class Shop(ExitStack):
    def __init__(self, addresses, rng):
        super().__init__()
        self.counts = Counter()
        self._addresses, self._rng = addresses, rng
        self._connections = [self.enter_context(self._connect(address)) for address in addresses]
        self._weights = {
            self._read: 36,
            self._write: 20,
            self._replace: 5,
            self._transfer: 8,
            self._roll_back: 2,
            self._join: 4,
            self._aggregate: 4,
            self._watch: 3,
            self._visit: 6,
            self._vanish: 2,
            self._leave_rows_unread: 2,
            self._fail: 6,
            self._time_out: 0.5,
            self._define: 0.5,
        }

    def fill(self):
        db = self._connections[0]
        db.execute("CREATE TABLE customer (k INTEGER PRIMARY KEY, region INTEGER, balance INTEGER, note TEXT)")
        db.execute("CREATE TABLE orders (k INTEGER PRIMARY KEY, customer INTEGER, amount INTEGER)")
        db.execute("CREATE INDEX by_customer ON orders (customer)")
        db.executemany("INSERT INTO customer VALUES (?, ?, 0, '')", [(k, k % REGIONS) for k in range(CUSTOMERS)])
        db.executemany("INSERT INTO orders VALUES (?, ?, 1)", [(k, k % CUSTOMERS) for k in range(ORDERS)])

    def do_each(self):
        for action in self._weights:
            self._do(action)

    def fill_caches(self, rounds):
        """With texts and tables that never come again. In the usual mix, that would take an hour."""
        for _ in range(rounds):
            for action in [self._aggregate] * 4 + [self._watch] * 3 + [self._fail, self._define]:
                action(self._rng.choice(self._connections), self._rng.randrange(CUSTOMERS))

    def do_one(self):
        self._do(*self._rng.choices(list(self._weights), list(self._weights.values())))

    def _do(self, action):
        action(self._rng.choice(self._connections), self._rng.randrange(CUSTOMERS))
        self.counts[action.__name__.strip("_")] += 1

    def _connect(self, address=None, **options):
        return closing(p2node.connect(address or self._rng.choice(self._addresses), autocommit=True, **options))

    def _fresh(self):
        return f"x{self._rng.getrandbits(64):016x}"

    def _read(self, db, k):
        assert db.execute("SELECT region FROM customer WHERE k = ?", (k,)).fetchall() == [(k % REGIONS,)]

    def _write(self, db, k):
        assert db.execute("UPDATE customer SET note = ? WHERE k = ?", (self._fresh() * 20, k)).rowcount == 1

    def _replace(self, db, k):
        ((old,),) = db.execute("SELECT min(k) FROM orders WHERE customer = ?", (k,))
        db.execute("DELETE FROM orders WHERE k = ?", (old,))
        db.execute("INSERT INTO orders VALUES (?, ?, 1)", (old + ORDERS, k))

    def _transfer(self, db, k):
        def move(db):
            db.execute("UPDATE customer SET balance = balance - 1 WHERE k = ?", (k,))
            db.execute("UPDATE customer SET balance = balance + 1 WHERE k = ?", (self._rng.randrange(CUSTOMERS),))

        db.transact(move)

    def _hold(self, db, k):
        db.execute("BEGIN")
        db.execute("UPDATE customer SET balance = balance + 1 WHERE k = ?", (k,))

    def _roll_back(self, db, k):
        self._hold(db, k)
        db.rollback()

    def _join(self, db, k):
        assert sorted(db.execute(_BY_REGION)) == [(each, *[ORDERS // REGIONS] * 2) for each in range(REGIONS)]

    def _aggregate(self, db, k):
        assert db.execute(f"SELECT count(*), sum(balance) AS {self._fresh()} FROM customer").fetchall() == [
            (CUSTOMERS, 0)
        ]

    def _watch(self, db, k):
        with db.watch(f"SELECT note AS {self._fresh()} FROM customer WHERE k = {k}") as watch:
            assert watch.poll(30)
            self._write(db, k)
            assert watch.poll(30)

    def _visit(self, db, k):
        with self._connect() as visitor:
            self._read(visitor, k)

    def _vanish(self, db, k):
        """With a watch and a transaction open, and no goodbye."""
        with self._connect() as visitor, visitor.watch(_BY_REGION):
            self._hold(visitor, k)
            visitor._channel.abort()

    def _leave_rows_unread(self, db, k):
        with closing(db.execute("SELECT * FROM orders, customer WHERE customer.k < 20")) as cursor:
            assert cursor.fetchone()

    def _fail(self, db, k):
        statements = [
            f"SELECT * FROM {self._fresh()}",
            f"{self._fresh()} is not SQL",
            f"INSERT INTO customer (k) VALUES ({k})",
            "SELECT json(note || '{') FROM customer",
        ]
        with pytest.raises(p2node.DatabaseError):
            db.execute(self._rng.choice(statements)).fetchall()

    def _time_out(self, db, k):
        """Behind a lock, or in the middle of its work."""
        waiting = f"UPDATE customer SET note = '' WHERE k = {k}"
        endless = "SELECT max(a.k + b.k + c.k + d.k) FROM orders a, orders b, orders c, orders d"
        self._hold(db, k)
        with self._connect(timeout=1) as hasty, pytest.raises(p2node.OperationalError):
            hasty.execute(self._rng.choice([waiting, endless])).fetchall()
        db.rollback()

    def _define(self, db, k):
        name = self._fresh()
        db.execute(f"CREATE TABLE {name} (k INTEGER PRIMARY KEY, v)")
        db.execute(f"INSERT INTO {name} VALUES (1, 1), (2, 2), (3, 3)")
        db.execute(f"CREATE INDEX {name}_v ON {name} (v)")
        db.execute(f"ALTER TABLE {name} ADD COLUMN w")
        assert db.execute(f"SELECT k, w FROM {name} WHERE v = 2").fetchall() == [(2, None)]
        db.execute(f"DROP TABLE {name}")
