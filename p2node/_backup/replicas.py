"""A stopped node's copy of a group, brought to the end of its log as a new leader would bring it.

An acknowledged write may be only in the log: followers hear of a commit later, and applying one is never waited for.
`_replay` follows the rules under "Applying" in dbops/txn/participant.olg.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import apsw

from dbops.model.catalog import CATALOG, Group
from dbops.storage import changes, copies
from elements.state.sqlite import temporary
from elements.values import ID, Fact, Row, Value
from p2node._backup.stores import StoppedNode


class Replica:
    def __init__(self, node: StoppedNode, group: Group, applied: int, log: Sequence[Row], memos: Sequence[Row]) -> None:
        """`log` has an (Index, Term, Entry) for each entry, in order, and `memos` a (Kind, Key, Value) for each."""
        self.node, self.group = node, group
        self.recency = log[-1][1], log[-1][0]  # As in an election.
        self.voters: Sequence[ID] = [entry for _, _, entry in log if entry.name == "db::members"][-1].fields[1]
        self.outcomes: dict[Row, str] = {key: value for kind, key, value in memos if kind == "outcome"}
        self.prepared: dict[Row, Row] = {key: value for kind, key, value in memos if kind == "prepared"}
        self.spans: list[Row] = [value for kind, _, value in memos if kind == "span"]  # [Epoch, Changes]
        self._unapplied: list[bytes] = []
        for index, _, entry in log:
            if index > applied and entry.name == "db::entry" and group != CATALOG:
                self._replay(entry.fields[2])

    @property
    def span_epoch(self) -> int:
        return int(self.spans[-1][0])

    def _replay(self, command: Value) -> None:
        parts: Row = (command.name, *command.fields) if isinstance(command, Fact) else ()
        match parts:
            case "db::commit", txn, _, written if txn not in self.outcomes:
                self.outcomes[txn] = "commit"
                self._store(written)
            case "db::prepare", txn, part if txn not in self.outcomes:
                self.prepared[txn] = part
            case "db::decide", txn, _, outcome, _:
                self.conclude(txn, self.outcomes.setdefault(txn, outcome))
            case "db::finish", txn, outcome:
                self.conclude(txn, outcome)

    def conclude(self, txn: Row, outcome: str) -> None:
        if (part := self.prepared.pop(txn, None)) and outcome == "commit":
            self._store(part[2])

    def _store(self, written: Row) -> None:
        self._unapplied.append(written[0])
        if written[1] is not None:
            self.spans.append(written[1])

    @contextmanager
    def store(self) -> Iterator[apsw.Connection]:
        """A database that has the group's rows: the node's own, or a temporary copy if entries must be applied."""
        if not self._unapplied:
            yield self.node.connection
            return
        with closing(temporary()) as private:
            chunk, place = copies.read_chunk(self.node.connection, self.group, None)
            copies.stage(private, self.group, chunk)
            while place:
                chunk, place = copies.read_chunk(self.node.connection, self.group, place)
                copies.stage(private, self.group, chunk)
            copies.finish(private, self.group)
            for data in self._unapplied:
                changes.apply(private, self.group, data)
            yield private


def replicas_of(node: StoppedNode) -> Iterator[Replica]:
    logs: dict[Group, list[Row]] = {}
    memos: dict[Group, list[Row]] = {}
    for table, by_group in (("log", logs), ("memo", memos)):
        for row in node.rows(table):
            by_group.setdefault(row[1], []).append(row[2:])
    for _, group, applied in node.rows("applied"):
        if group in logs:
            yield Replica(node, group, applied, sorted(logs[group], key=lambda row: row[0]), memos.get(group, ()))
