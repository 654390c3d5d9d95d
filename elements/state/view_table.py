"""A table that also holds derived rows."""

from collections.abc import Collection

from elements.program import Relation
from elements.state.indexes import add_to_buckets
from elements.state.table import Ledger, Table, call
from elements.values import Row, Value


class ViewTable(Table):
    """A derivable row is either held, or waits because a direct row or another derived one has its key."""

    __slots__ = ("_key_is_row", "_waiting", "stratum", "support", "vacated")

    def __init__(self, relation: Relation, ledger: Ledger) -> None:
        super().__init__(relation, ledger)
        self.support: dict[Row, int] = {}  # How many ways the rules that are not recursive derive each row.
        self._waiting: dict[Value, dict[Row, None]] = {}
        self.vacated: list[Value] = []
        self.stratum = 0  # Its bit.
        self._key_is_row = relation.key_is_row

    def _is_direct(self, key: Value) -> bool:
        return self._ages is not None and key in self._ages

    def _displace(self, key: Value, row: Row) -> None:
        self._waiting[key] = {row: None} | self._waiting.get(key, {})

    def _delete_key(self, key: Value) -> None:
        super()._delete_key(key)
        if key in self._waiting:
            self.vacated.append(key)
            self._ledger.stale_strata |= self.stratum

    @property
    def is_set(self) -> bool:
        """Whether no rows compete for a key, and new ones may be added together."""
        return self._key_is_row and not (self._ages or self._waiting or (self.hooks and self.hooks.row_by_row))

    def offer(self, rows: Collection[Row]) -> int:
        """Take these derivable rows, and return how many were not held before and now are."""
        if len(rows) > 4 and self.is_set:
            return self.add_all({row: row for row in rows if row not in self.rows})
        added = 0
        for row in rows:
            key = self._key(row) if self._key else row
            held = self.rows.get(key)
            if held is None:
                if self._waiting:
                    self._stop_waiting(key, row)
                self.change(key, None, row)
                added += 1
            elif held != row or self._is_direct(key):
                self._waiting.setdefault(key, {})[row] = None
        return added

    def add_all(self, new: dict[Row, Row]) -> int:
        """For a set: take rows that it lacks, each under itself, and return their number."""
        batch = list(new)
        if hooks := self.hooks:
            self._ledger.stale_strata |= hooks.strata
            call(hooks.before_add, batch)
        self.rows.update(new)
        self._empty_ladders()
        for _, fields, buckets in self._hashed:
            add_to_buckets(buckets, fields, new)
        for index in self._ordered.values():
            index.add_all(new)
        if self.announced:
            for row in batch:
                self._note(row, None)
        if hooks:
            call(hooks.after_add, batch)
        return len(batch)

    def withdraw(self, row: Row) -> bool:
        """Stop counting this row as derivable, and return whether it was."""
        key = self._key(row) if self._key else row
        held = self.rows.get(key)
        if held is None or held != row or self._is_direct(key):
            return self._stop_waiting(key, row)
        self.change(key, held, None)
        if key in self._waiting:
            self.vacated.append(key)
        return True

    def _stop_waiting(self, key: Value, row: Row) -> bool:
        waiting = self._waiting.get(key)
        if not waiting or row not in waiting:
            return False
        del waiting[row]
        if not waiting:
            del self._waiting[key]
        return True

    def fill_vacancies(self) -> None:
        """The row that has waited longest takes over. Views across nodes need that fairness to converge."""
        while self.vacated:
            vacated = self.vacated[:]
            self.vacated.clear()
            for key in vacated:
                if key in self._waiting and key not in self.rows:
                    self.offer([next(iter(self._waiting[key]))])


class AnnotatedTable(ViewTable):
    """A view in a cycle across nodes. It mirrors a table whose rows end with what they rest on.

    A direct row goes there too, resting on nothing, so that it takes part in the cycle.
    """

    annotated: Table

    def insert(self, row: Row, now: float) -> Value:
        return self.annotated.insert((*row, ()), now)

    def delete(self, row: Row) -> None:
        self.annotated.delete((*row, ()))
