"""An all-seeing checker of Raft's invariants. It looks at each node whenever one of its steps has been synced."""

import math
import sqlite3

from dbops.storage import copies


class Violation(AssertionError):
    def __init__(self, invariant, evidence):
        super().__init__(f"it does not hold that {invariant}: {evidence}")
        self.invariant = invariant


def require(holds, invariant, evidence):
    if not holds:
        raise Violation(invariant, evidence)


class _Listener(list):
    def __init__(self, callback):
        self.append = callback


class RaftChecker:
    def __init__(self, sim):
        self._violations = []
        self._sim = sim
        self._leaders, self._votes, self._terms, self._applied, self._highest = {}, {}, {}, {}, {}
        self._logs, self._log_terms, self._present_terms = {}, {}, {}
        for name, callback in [
            ("db::log", self._logged),
            ("db::applying", self._applying),
            ("db::term", self._term),
            ("db::leading", self._leading),
        ]:
            sim._recorder.watches[name] = [_Listener(callback)]

    def _require(self, holds, invariant, seen):
        """It runs inside the simulator, so the violation is kept for `check`."""
        if not holds:
            self._violations.append(Violation(invariant, seen))

    def check(self):
        if self._violations:
            raise self._violations[0]

    def _node(self, seen):
        return self._sim._host(seen.node)._identity.node_id

    def _group(self, seen):
        return (self._node(seen), "local") if seen.fields[1] == "local" else seen.fields[1]

    def _logged(self, seen):
        _, _, index, term, entry = seen.fields
        if seen.kind == "insert" and entry.name == "db::entry":
            first = self._logs.setdefault((self._group(seen), index, term), entry)
            self._require(first == entry, "an index and a term fix an entry", seen)
        if seen.kind == "insert":
            self._logs[self._node(seen), self._group(seen), index] = term
            self._log_terms[self._node(seen), self._group(seen)] = term
            self._compare_terms(seen)

    def _compare_terms(self, seen):
        """A step reports its deletes first, so a term that it replaces is absent until the new one is known."""
        key = self._node(seen), self._group(seen)
        holds = self._present_terms.get(key, math.inf) >= self._log_terms.get(key, 0)
        self._require(holds, "no term is below its log's", seen)

    def _applying(self, seen):
        group, index = self._group(seen), seen.fields[2]
        term = self._logs.get((self._node(seen), group, index))
        self._require(term is not None, "only logged entries are applied", seen)
        self._require(
            self._applied.setdefault((group, index), term) == term, "all replicas apply the same entries", seen
        )
        if index > self._highest.get(group, (0,))[0]:
            self._highest[group] = index, self._terms[self._node(seen), group]

    def _term(self, seen):
        _, _, term, vote = seen.fields
        key = self._node(seen), self._group(seen)
        if seen.kind == "delete":
            self._present_terms.pop(key, None)
            return
        self._present_terms[key] = term
        self._compare_terms(seen)
        self._require(term >= self._terms.get(key, 0), "terms never go back", seen)
        self._terms[key] = term
        if vote is not None:
            self._require(self._votes.setdefault((*key, term), vote) == vote, "a node votes once in a term", seen)

    def _leading(self, seen):
        _, _, term, first = seen.fields
        group = self._group(seen)
        if seen.kind == "insert":
            self._require(
                self._leaders.setdefault((group, term), self._node(seen)) == self._node(seen),
                "a term has one leader",
                seen,
            )
            index, applied_in = self._highest.get(group, (0, 0))
            self._require(term < applied_in or first > index, "a leader has every applied entry", seen)

    def compare_copies(self, names):
        """Once the cluster is idle, all copies of a group hold the same rows and memos."""
        states = {}
        for name in names:
            disk: sqlite3.Connection = self._sim._host(name)._disk()
            for _, group, index in self._sim.table(name, "db::applied"):
                chunks, place = [], None
                while not chunks or place is not None:
                    chunk, place = copies.read_chunk(disk, group, place)
                    chunks.append(chunk)
                memos = {row[2:] for row in self._sim.table(name, "db::memo") if row[1] == group}
                if group != "local":
                    first = states.setdefault(group, (index, memos, chunks, name))
                    self._require(first[:2] == (index, memos), "copies have the same memos", (group, name, first[3]))
                    self._require(first[2] == chunks, "copies have the same rows", (group, name, first[3]))
