"""The order-entry workload: its tables, its five transactions, and what must hold after them.

The client numbers its orders, quotes from the price list and keeps each order's lines, so every short transaction
can name all its keys at once. Money is in cents.
"""

import sqlite3
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any, NamedTuple, TypeAlias

from p2node import Conflict, Connection, IntegrityError, OutcomeUnknown, Unavailable
from p2node._bench.harness.command import require

NEW_ORDER, SHIPPED, PAYMENT = SHORT_KINDS = "New-Order", "Order-Shipped", "Payment"
MIX = {NEW_ORDER: 332, SHIPPED: 332, PAYMENT: 332, "Suggested-Order": 1, "Store-Layout": 3}
SHORT_MIX = dict.fromkeys(SHORT_KINDS, 1)

Program: TypeAlias = list[tuple[str, Any]]  # A list as parameters means executemany.

_ITEMS_EACH, _ORDERS_EACH = 5, 3
_STOCK, _CREDIT = 1_000_000, 10**12
_NO_CREDIT_EVERY = 100  # One customer in so many fails every credit check.
_AISLES = 20
_BATCH_ROWS = 20_000
_WITH_CUSTOMER = "PARTITION BY HASH (customer) WITH (colocate = 'customers')"
# By name: the columns, and the placement if it is not a hash of the key.
_TABLES = {
    "customers": ("customer INTEGER PRIMARY KEY, credit INTEGER, balance INTEGER, CHECK (balance <= credit)", ""),
    "items": (
        "item INTEGER PRIMARY KEY, aisle INTEGER, price INTEGER, stock INTEGER, reserved INTEGER, "
        "CHECK (reserved BETWEEN 0 AND stock)",
        "",
    ),
    "orders": (
        "customer INTEGER, number INTEGER, total INTEGER, paid INTEGER, shipped INTEGER, "
        "PRIMARY KEY (customer, number)",
        _WITH_CUSTOMER,
    ),
    "lines": (
        "customer INTEGER, number INTEGER, item INTEGER, quantity INTEGER, PRIMARY KEY (customer, number, item)",
        _WITH_CUSTOMER,
    ),
}
_QUERIES = {
    "Suggested-Order": "SELECT item, sum(quantity) AS sold FROM lines GROUP BY item ORDER BY sold DESC, item LIMIT 20",
    "Store-Layout": "SELECT aisle, count(*), sum(quantity * price) FROM lines JOIN items USING (item) GROUP BY aisle",
}
_CHARGE = "UPDATE customers SET balance = balance + ? WHERE customer = ?"
_THE_ORDER = "WHERE customer = ? AND number = ?"


class Order(NamedTuple):
    customer: int
    number: int
    total: int
    quantities: dict[int, int]  # By item.

    def lines(self) -> list[tuple[int, ...]]:
        return [(self.customer, self.number, *line) for line in self.quantities.items()]


@dataclass
class Transaction:
    kind: str
    program: Program
    order: Order | None = None
    outcome: str = ""  # Once it has ended: its kind if it committed, and otherwise what stopped it.


class Shop:
    """It makes up transactions, and keeps track of how each one ended."""

    def __init__(self, customers: int, seed: int) -> None:
        self.customers, self.seed, self.random = customers, seed, Random(seed)
        self._prices = [self.random.randrange(100, 10_000) for _ in range(_ITEMS_EACH * customers)]
        self._numbers = count()
        self._waiting = {SHIPPED: deque[Order](), PAYMENT: deque[Order]()}
        self._committed, self._in_doubt = Counter[str](), Counter[str]()

    def _credit(self, customer: int) -> int:
        return _CREDIT if customer % _NO_CREDIT_EVERY else 0

    def _order(self, customer: int) -> Order:
        items = self.random.sample(range(len(self._prices)), self.random.randint(5, 15))
        quantities = {item: self.random.randint(1, 10) for item in items}
        total = sum(self._prices[item] * quantity for item, quantity in quantities.items())
        return Order(customer, next(self._numbers), total, quantities)

    def fill(self, db: Connection | sqlite3.Connection, fragments: int | None) -> None:
        """With orders that are yet to be shipped and paid. One SQLite file has no fragments."""
        customers = range(self.customers)
        orders = [self._order(each) for _ in range(_ORDERS_EACH) for each in customers if self._credit(each)]
        self.random.shuffle(orders)
        balances, reserved = Counter[int](), Counter[int]()
        for order in orders:
            balances[order.customer] += order.total
            reserved.update(order.quantities)
            self._commit(Transaction(NEW_ORDER, [], order))
        self.random.shuffle(self._waiting[PAYMENT])  # Or an order would be shipped and paid at the same moment.
        rows: dict[str, Sequence[tuple[int, ...]]] = {
            "customers": [(each, self._credit(each), balances[each]) for each in customers],
            "items": [(item, item % _AISLES, price, _STOCK, reserved[item]) for item, price in enumerate(self._prices)],
            "orders": [(order.customer, order.number, order.total, 0, 0) for order in orders],
            "lines": sorted(line for order in orders for line in order.lines()),
        }
        for name, (columns, placement) in _TABLES.items():
            clause = (placement or f"WITH (fragments = {fragments})") if fragments else ""
            db.execute(f"CREATE TABLE {name} ({columns}) WITHOUT ROWID {clause}")
            insert = f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[name][0]))})"
            for start in range(0, len(rows[name]), _BATCH_ROWS):
                db.executemany(insert, rows[name][start : start + _BATCH_ROWS])
        db.commit()

    def transactions(self, mix: dict[str, int]) -> Iterator[Transaction]:
        """Dealt from a deck, so that a short run has its share of the rare and costly ones."""
        deck = list(Counter(mix).elements())
        while True:
            self.random.shuffle(deck)
            yield from map(self.transaction, deck)

    def transaction(self, kind: str) -> Transaction:
        if kind in _QUERIES:
            return Transaction(kind, [(_QUERIES[kind], ())])
        if not self._waiting.get(kind):
            kind, order = NEW_ORDER, self._order(self.random.randrange(self.customers))
        else:
            order = self._waiting[kind].popleft()
        return Transaction(kind, _program(kind, order), order)

    @contextmanager
    def attempt(self, transaction: Transaction) -> Iterator[Transaction]:
        """Wraps the running of its program."""
        kind, order = transaction.kind, transaction.order
        try:
            yield transaction
        except (IntegrityError, sqlite3.IntegrityError):
            is_right = kind == NEW_ORDER and order and not self._credit(order.customer)
            require(is_right, f"a sound {kind} broke a constraint")
            transaction.outcome = "no credit"
        except (Conflict, Unavailable) as error:  # It changed nothing.
            if kind in self._waiting and order:
                self._waiting[kind].append(order)
            other = "refused" if "overloaded" in str(error) else "failed"
            transaction.outcome = "conflict" if isinstance(error, Conflict) else other
        except OutcomeUnknown:
            self._in_doubt[kind] += 1
            transaction.outcome = "failed"
        else:
            self._commit(transaction)
            transaction.outcome = kind

    def _commit(self, transaction: Transaction) -> None:
        self._committed[transaction.kind] += 1
        if transaction.kind == NEW_ORDER and transaction.order:
            require(self._credit(transaction.order.customer), "a customer without credit placed an order")
            for waiting in self._waiting.values():
                waiting.append(transaction.order)

    def audit(self, db: Connection | sqlite3.Connection) -> None:
        """The sums are taken here, so that they do not depend on the planner under test."""
        customers, items, orders, lines = (db.execute(f"SELECT * FROM {name}").fetchall() for name in _TABLES)
        shipments = {(customer, number): shipped for customer, number, _, _, shipped in orders}
        totals, owed = Counter[tuple[int, int]](), Counter[int]()
        reserved, gone = Counter[int](), Counter[int]()
        for customer, number, item, quantity in lines:
            require((customer, number) in shipments, "a line has no order")
            totals[customer, number] += quantity * self._prices[item]
            (gone if shipments[customer, number] else reserved)[item] += quantity
        for customer, number, total, paid, shipped in orders:
            require(total == totals[customer, number], "an order's total differs from its lines")
            require(paid in (0, total) and shipped in (0, 1), "an order was paid or shipped twice")
            owed[customer] += total - paid
        require(len(customers) == self.customers and len(items) == len(self._prices), "customers or items were lost")
        for customer, credit, balance in customers:
            require(balance == owed[customer] <= credit, "a balance differs from the customer's unpaid orders")
        for item, _, _, stock, held in items:
            require((stock, held) == (_STOCK - gone[item], reserved[item]), "an item's stock differs from its orders")
        stored = len(orders), sum(shipments.values()), sum(paid > 0 for _, _, _, paid, _ in orders)
        for kind, found in zip(SHORT_KINDS, stored, strict=True):
            told = self._committed[kind]
            require(told <= found <= told + self._in_doubt[kind], f"{told} of {kind} committed, but {found} are stored")


def _program(kind: str, order: Order) -> Program:
    key = order.customer, order.number
    amounts = [(quantity, item) for item, quantity in order.quantities.items()]
    if kind == NEW_ORDER:
        return [
            (_CHARGE, (order.total, order.customer)),
            ("INSERT INTO orders VALUES (?, ?, ?, 0, 0)", (*key, order.total)),
            ("INSERT INTO lines VALUES (?, ?, ?, ?)", order.lines()),
            ("UPDATE items SET reserved = reserved + ? WHERE item = ?", amounts),
        ]
    if kind == SHIPPED:
        take = "UPDATE items SET stock = stock - ?, reserved = reserved - ? WHERE item = ?"
        return [
            (f"UPDATE orders SET shipped = shipped + 1 {_THE_ORDER}", key),
            (take, [(quantity, quantity, item) for quantity, item in amounts]),
        ]
    return [
        (_CHARGE, (-order.total, order.customer)),
        (f"UPDATE orders SET paid = paid + ? {_THE_ORDER}", (order.total, *key)),
    ]
