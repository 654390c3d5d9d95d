"""A stopped node's copy of a group, brought to the end of its log as a new leader would bring it.

An acknowledged write may be only in the log: followers hear of a commit later, and applying one is never waited for.
So the stock rules apply the rest of the log, on a *stand-in*: a node that starts from a temporary copy of this one
group. It is a member of nothing, nobody delivers what it sends, and its timers never fire.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from random import Random

import apsw

from dbops.model.catalog import Group
from dbops.storage import copies
from elements.codec import Encoder
from elements.errors import StoreError
from elements.runtime.node import Node
from elements.runtime.workspace import Identity
from elements.state.sqlite import temporary
from elements.state.store import Store
from elements.values import ID, Fact, Row, Value
from p2node._backup.stores import StoppedNode
from p2node._programs import STOCK_RULES, shared_program

_STAND_IN = Identity("stand-in", ID(0), landmark="nowhere")


class Replica:
    def __init__(self, node: StoppedNode, group: Group, applied: int, log: Sequence[Row], memos: Sequence[Row]) -> None:
        """`log` has an (Index, Term, Entry) for each entry, in order, and `memos` a (Kind, Key, Value) for each."""
        self.node, self.group = node, group
        self.recency = log[-1][1], log[-1][0]  # As in an election.
        self.voters: Sequence[ID] = [entry for _, _, entry in log if entry.name == "db::members"][-1].fields[1]
        self._applied, self._log, self._memos = applied, list(log), memos
        self._noted = applied  # The index at which the next ones were read from the memos.
        self.outcomes: dict[Value, str] = {}
        self.homes: dict[Value, Group] = {}  # Of the transactions that are prepared.
        self.spans: dict[int, Row] = {}  # The changes of each span epoch that it has been through.
        self._note(memos, memos)

    def _note(self, seen: Sequence[Row], last: Sequence[Row]) -> None:
        self.outcomes |= {txn: outcome for kind, txn, outcome in seen if kind == "outcome"}
        self.spans |= dict(span for kind, _, span in seen if kind == "span")
        self.memos = {(kind, key): value for kind, key, value in last}
        self.homes = {txn: part[0] for kind, txn, part in last if kind == "prepared"}
        committed = {txn for kind, txn, _ in last if kind == "settling"}
        staged = [(txn, range(*counts)) for kind, txn, counts in last if kind == "staged" and txn in committed]
        self._unsettled = [Fact("db::settle", (txn, number, (1, 1))) for txn, numbers in staged for number in numbers]

    def catch_up(self, decided: Mapping[Value, str] | None = None) -> None:
        """Learn the memos at the end of the log, after logging these outcomes as the group's leader would."""
        self._append([Fact("db::finish", each) for each in (decided or {}).items()])
        if self._noted < self._log[-1][0]:
            with closing(temporary()) as private:  # No memo depends on a row, so it need not copy any.
                stand_in = self._replay(private)
                seen = [each.fields[2:] for each in stand_in.effects.observations if self._is_own(each.fields)]
                self._note(seen, [memo[2:] for memo in stand_in.table("db::memo") if self._is_own(memo)])
            self._noted = self._log[-1][0]
        if unsettled := self._unsettled:  # The slices of a large commit, which its leader had yet to have applied.
            self._append(unsettled)
            self.catch_up()

    def _append(self, commands: Sequence[Fact]) -> None:
        index, term, _ = self._log[-1]
        self._log += [(at, term, Fact("db::entry", (None, None, each))) for at, each in enumerate(commands, index + 1)]

    def _is_own(self, row: Row) -> bool:
        return bool(row[1] == self.group)

    @contextmanager
    def store(self) -> Iterator[apsw.Connection]:
        """A database that has the group's rows: the node's own, or a temporary copy if entries must be applied."""
        if self._applied == self._log[-1][0]:
            yield self.node.connection
            return
        with closing(temporary()) as private:
            chunk, place = copies.read_chunk(self.node.connection, self.group, None)
            copies.receive(private, self.group, chunk)
            while place:
                chunk, place = copies.read_chunk(self.node.connection, self.group, place)
                copies.receive(private, self.group, chunk)
            copies.finish(private, self.group)
            self._replay(private)
            yield private

    def _replay(self, private: apsw.Connection) -> Node:
        here = _STAND_IN.address, self.group
        for (sql,) in self.node.connection.execute("SELECT sql FROM sqlite_master WHERE name GLOB 'durable_*'"):
            private.execute(sql)
        state = {"db::log": self._log, "db::memo": self._memos, "db::applied": [(self._applied,)]}
        for name, rows in (state | {"db::term": [(self._log[-1][1], None)]}).items():
            private.execute("INSERT INTO durable_tables VALUES (?, 0)", (name,))
            encoded = [(name, Encoder().encode((*here, *row))) for row in rows]
            private.executemany("INSERT INTO durable_rows VALUES (NULL, ?, ?, 9e999)", encoded)
        private.execute("COMMIT")  # The node begins its own transactions.
        stand_in = Node(_STAND_IN, Random(0), Store(lambda: private, is_durable=True))
        stand_in.watch("db::memo")
        stand_in.load(0, shared_program([STOCK_RULES]))
        for index in range(self._applied, self._log[-1][0]):  # One at a time, since a step is bounded.
            stand_in.receive(0, "db::commitTo", (*here, index + 1), None)
        stand_in.store.sync()
        if (*here, self._log[-1][0]) not in stand_in.table("db::applied"):
            raise StoreError(f"the log of fragment {self.group} cannot be applied to its end")
        return stand_in


def replicas_of(node: StoppedNode) -> Iterator[Replica]:
    logs: dict[Group, list[Row]] = {}
    memos: dict[Group, list[Row]] = {}
    for table, by_group in (("log", logs), ("memo", memos)):
        for row in node.rows(table):
            by_group.setdefault(row[1], []).append(row[2:])
    for _, group, applied in node.rows("applied"):
        if group in logs:
            yield Replica(node, group, applied, sorted(logs[group], key=lambda row: row[0]), memos.get(group, ()))
