"""Clients that move money between accounts and read the total, and the check of their history.

A transfer appends its tag to the trail of both accounts, so the final trails give the order of all writes. A read notes
only the length and the end of a trail, which keeps a long history small.
"""

import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import accumulate, count

import networkx

import p2node

ACCOUNTS, OPENING = 16, 1000
TOTAL = ACCOUNTS * OPENING
TAG_LENGTH = 8
_TIMEOUT_S, _THINKING_S = 6, 0.1
_STATE = f"k, length(trail) / {TAG_LENGTH}, substr(trail, -{TAG_LENGTH}), balance"
_MOVE = "UPDATE account SET balance = balance + iif(k = :payer, -:amount, :amount), trail = trail || :tag"


@dataclass
class Operation:
    tag: str
    started: float
    finished: float = 0.0
    outcome: str = "failed"  # Or "done", or "unknown".
    changes: dict = field(default_factory=dict)  # Of the balance, by account.
    has_receipt: bool = False
    seen: list = field(default_factory=list)  # Account, number of transfers, last tag, balance. With its own changes.
    total: int | None = None
    node: str = ""
    error: str = ""


def create(db):
    db.execute("CREATE TABLE account (k INTEGER PRIMARY KEY, balance INTEGER, trail TEXT)")
    db.execute("CREATE TABLE receipt (tag TEXT PRIMARY KEY) PARTITION BY RANGE (tag)")  # It splits as it grows.
    db.executemany("INSERT INTO account VALUES (?, ?, '')", [(k, OPENING) for k in range(ACCOUNTS)])


def final_state(db):
    accounts = {k: (balance, trail) for k, balance, trail in db.execute("SELECT * FROM account")}
    return accounts, {tag for (tag,) in db.execute("SELECT tag FROM receipt")}


class Client:
    """It stays with one node until that fails it, so that nodes that are cut off are asked too."""

    def __init__(self, letter, rng, connect, *, writes):
        self.operations = []
        self._tags = (f"{letter}{number:0{TAG_LENGTH - 1}}" for number in count())
        self._rng, self._connect = rng, connect
        self._kinds = [self._transfer, self._transfer_at_once] if writes else [self._sum, self._list, self._look_up]

    def run(self, stop):
        while not stop.wait(_THINKING_S):
            with suppress(p2node.OperationalError), closing(self._connect(timeout=_TIMEOUT_S, autocommit=True)) as db:
                while not stop.wait(self._rng.uniform(0, 2 * _THINKING_S)):
                    self._attempt(db)

    def _attempt(self, db):
        self.operations.append(operation := Operation(next(self._tags), time.monotonic(), node=db.node))
        try:
            self._rng.choice(self._kinds)(db, operation)
            operation.outcome = "done"
        except p2node.OperationalError as error:
            operation.outcome = "unknown" if isinstance(error, p2node.OutcomeUnknown) else "failed"
            operation.error = repr(error)
            raise
        finally:
            operation.finished = time.monotonic()

    def _order(self, operation):
        (payer, payee), amount = self._rng.sample(range(ACCOUNTS), 2), self._rng.randint(1, 50)
        operation.changes = {payer: -amount, payee: amount}
        return {"payer": payer, "payee": payee, "amount": amount, "tag": operation.tag}

    def _transfer(self, db, operation):
        order, operation.has_receipt = self._order(operation), True
        db.execute("BEGIN")
        for side in "payer", "payee":
            operation.seen += db.execute(f"{_MOVE} WHERE k = :{side} RETURNING {_STATE}", order)
        db.execute("INSERT INTO receipt VALUES (:tag)", order)
        db.commit()

    def _transfer_at_once(self, db, operation):
        """The cluster retries this one by itself, and must apply it once."""
        operation.seen += db.execute(f"{_MOVE} WHERE k IN (:payer, :payee) RETURNING {_STATE}", self._order(operation))

    def _sum(self, db, operation):
        ((operation.total,),) = db.execute("SELECT coalesce(sum(balance), 0) FROM account")

    def _list(self, db, operation):
        operation.seen += db.execute(f"SELECT {_STATE} FROM account")
        operation.total = sum(balance for *_, balance in operation.seen)

    def _look_up(self, db, operation):
        (row,) = db.execute(f"SELECT {_STATE} FROM account WHERE k = ?", (self._rng.randrange(ACCOUNTS),))
        operation.seen.append(row)


def check_history(operations, accounts, receipts):
    """No acknowledged transfer is lost, no other is half done, and the history is strictly serializable."""
    assert sorted(accounts) == list(range(ACCOUNTS)), "an account was lost"
    trails = {
        k: [trail[start : start + TAG_LENGTH] for start in range(0, len(trail), TAG_LENGTH)]
        for k, (_, trail) in accounts.items()
    }
    _check_effects(operations, trails, receipts)
    changes = {operation.tag: operation.changes for operation in operations}
    balances = {k: list(accumulate((changes[tag][k] for tag in tags), initial=OPENING)) for k, tags in trails.items()}
    assert all(balances[k][-1] == balance for k, (balance, _) in accounts.items()), "a balance differs from its trail"
    graph = networkx.DiGraph()
    for tags in trails.values():
        networkx.add_path(graph, tags, why="write-write")
    for operation in operations:
        if operation.outcome == "done":
            assert operation.total in (None, TOTAL), f"a wrong total: {operation}"
            _add_reads(graph, operation, trails, balances)
    _add_real_time(graph, operations)
    assert networkx.is_directed_acyclic_graph(graph), (
        f"a cycle: {[(*edge, graph.edges[edge]['why']) for edge in networkx.find_cycle(graph)]}"
    )


def _check_effects(operations, trails, receipts):
    found = Counter([*((tag, k) for k, tags in trails.items() for tag in tags), *((tag, None) for tag in receipts)])
    for operation in operations:
        counts = {found.pop((operation.tag, k), 0) for k in [*operation.changes, *[None] * operation.has_receipt]}
        allowed = {"done": [{1}], "failed": [{0}], "unknown": [{0}, {1}]}[operation.outcome]
        assert not counts or counts in allowed, f"its writes took effect {counts} times: {operation}"
    assert not found, f"nobody wrote {found}"


def _add_reads(graph, operation, trails, balances):
    tag = operation.tag
    for k, length, last, balance in operation.seen:
        tags = trails[k]
        assert length <= len(tags) and (last, balance) == (tags[length - 1] if length else "", balances[k][length]), (
            f"a state of account {k} that never was: {operation}"
        )
        assert (last == tag) == (k in operation.changes), f"it is wrong about its own write: {operation}"
        if last not in ("", tag):
            graph.add_edge(last, tag, why="write-read")
        if length < len(tags):
            graph.add_edge(tag, tags[length], why="read-write")


def _add_real_time(graph, operations):
    """A chain of instants. What was never acknowledged has no end: it may take effect at any later time."""
    starts = [(each.started, 0, each.tag) for each in operations]
    ends = [(each.finished, 1, each.tag) for each in operations if each.outcome == "done"]
    networkx.add_path(graph, sorted(starts + ends), why="real time")
    graph.add_edges_from([*((each, each[2]) for each in starts), *((each[2], each) for each in ends)], why="real time")
