"""A table that also holds derived rows."""

from collections.abc import Collection

from elements.program import Relation
from elements.state.table import Ledger, Table
from elements.values import Row, Value


class ViewTable(Table):
    """A derivable row is either held, or waits because a direct row or another derived one has its key."""

    def __init__(self, relation: Relation, ledger: Ledger) -> None:
        super().__init__(relation, ledger)
        self.support: dict[Row, int] = {}  # How many ways the rules that are not recursive derive each row.
        self._waiting: dict[Value, dict[Row, None]] = {}
        self.vacated: list[Value] = []

    def _is_direct(self, key: Value) -> bool:
        return self._ages is not None and key in self._ages

    def _displace(self, key: Value, row: Row) -> None:
        self._waiting[key] = {row: None} | self._waiting.get(key, {})

    def _delete_key(self, key: Value) -> None:
        super()._delete_key(key)
        if key in self._waiting:
            self.vacated.append(key)
            self._ledger.views_are_stale = True

    def offer(self, rows: Collection[Row]) -> int:
        """Take these derivable rows, and return how many were not held before and now are."""
        whole_row_key = self.relation.key_is_row and not self._ages and not self._waiting
        if whole_row_key and len(rows) > 4 and not (self.hooks and self.hooks.row_by_row):
            return self._add_all(rows)
        added = 0
        for row in rows:
            key = self._key(row) if self._key else row
            held = self.rows.get(key)
            if held is None:
                self._stop_waiting(key, row)
                self._add(key, row)
                added += 1
            elif held != row or self._is_direct(key):
                self._waiting.setdefault(key, {})[row] = None
        return added

    def _add_all(self, rows: Collection[Row]) -> int:
        held = self.rows
        new = {row: row for row in rows if row not in held}
        batch = list(new)
        if self.hooks:
            self._run(self.hooks.before_add, batch)
        held.update(new)
        for index in self._indexes.values():
            index.add_all(new)
        if self.announced:
            for row in batch:
                self._note(row, None)
        if self.hooks:
            self._run(self.hooks.after_add, batch)
        return len(batch)

    def withdraw(self, row: Row) -> bool:
        """Stop counting this row as derivable, and return whether it was."""
        key = self._key(row) if self._key else row
        held = self.rows.get(key)
        if held is None or held != row or self._is_direct(key):
            return self._stop_waiting(key, row)
        self._remove(key, held)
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
