"""What a private schema needs of a write set that is kept whole at the gateway."""

from dbops.txn.write_set import WriteSet as Plain


class _Redefinable(Plain):
    def __init__(self, *, is_shown=False):
        super().__init__(is_shown=is_shown)
        self._steps, self._numbers = [], {}

    def mark(self):
        return len(self._steps), getattr(self, "debt", None)

    def add(self, edits):
        yield from super().add(edits)
        self._steps.append(edits)

    def roll_back(self, mark):
        count, self.debt = mark
        if count < len(self._steps):
            del self._steps[count:]
            self._rebuild()
        yield from ()

    def redefine(self, tables):
        self._steps.append(tables)
        if tables.keys() & self.table_ids:
            self._rebuild()
        yield from ()

    def unplaced(self):
        return {group: 100 * len(rows.new) for (group, _), rows in self._rows.items() if group != "local" and group < 0}

    def regroup(self, numbers):
        self._numbers |= numbers
        self._rebuild()

    def _rebuild(self):
        latest = {at: table for step in self._steps if isinstance(step, dict) for at, table in step.items()}
        self.table_ids, self._rows, self._size_bytes = set(), {}, 0
        for edits in [step for step in self._steps if not isinstance(step, dict)]:
            kept = [(edit, table) for edit in edits if (table := latest.get(edit.table.id, edit.table))]
            self._merge([self._reshaped(edit, table) for edit, table in kept])

    def _reshaped(self, edit, table):
        ids = [column.id for column in edit.table.columns]

        def shaped(row):
            return *(row[ids.index(c.id)] if c.id in ids else c.default for c in table.columns), *row[len(ids) :]

        old, new = (list(map(shaped, rows)) for rows in (edit.old_rows, edit.new_rows))
        return edit._replace(table=table, group=self._numbers.get(edit.group, edit.group), old_rows=old, new_rows=new)


WriteSet = Plain if hasattr(Plain, "regroup") else _Redefinable
