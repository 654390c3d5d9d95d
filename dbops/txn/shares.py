"""One group's share of a write set."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from dbops.model import keys
from dbops.model.catalog import Group
from dbops.model.needs import EXCLUSIVE, WHOLE, Lock, Part, Read, Sink
from dbops.model.schema import Table
from dbops.storage.changes import Change, pack_changes
from dbops.txn import slices
from dbops.txn.edits import Edit, change_of, guesses_of, images_of, written_keys
from dbops.txn.net_changes import NetChanges
from dbops.txn.requests import SentSlice, Slicing, TrimmedSlice, part_for
from dbops.txn.showing import Show

Definitions: TypeAlias = Mapping[int, Table | None]  # By id, of the tables that the transaction altered or dropped.


class Kept(NamedTuple):
    statement: int
    edit: Edit
    size_bytes: int


class Staged(NamedTuple):
    """A slice in the group's log."""

    last_statement: int
    is_patch: bool


class Share:
    """Its edits are in three runs, oldest first: staged, then kept and shown to the leader, then only kept.

    The overlay gets a patch only when something has to see it, which often nothing has.
    """

    def __init__(self, group: Group, definitions: Definitions) -> None:
        self.group, self._definitions = group, definitions
        self.staged: list[Staged] = []
        self._laid = 0  # How many of those the overlay has.
        self.staged_tables: dict[int, Table] = {}
        self.kept: list[Kept] = []
        self.kept_bytes = 0
        self.unshown: dict[int, NetChanges] = {}  # By table id.
        self.is_overlaid = False
        self._shown = 0
        self._locked: set[int] = set()

    def keep(self, kept: Kept) -> None:
        self.kept.append(kept)
        self.kept_bytes += kept.size_bytes
        self._merge([kept], self.unshown)

    def recount(self) -> None:
        self.unshown = self._merge(self.kept[self._shown :], {})

    def _merge(self, some: Iterable[Kept], into: dict[int, NetChanges]) -> dict[int, NetChanges]:
        for _, edit, _ in some:
            if table := self._definitions.get(edit.table.id, edit.table):
                if table.id not in into:
                    into[table.id] = NetChanges(table)
                into[table.id].merge(edit if table is edit.table else _as_altered(edit, table))
        return into

    def net_edits(self) -> list[Edit]:
        """Of all that it keeps. The guesses of what was shown have been checked."""
        if not self._shown:
            return [each.as_edit(self.group) for each in self.unshown.values()]
        guessed = {table_id: list(each.absent.values()) for table_id, each in self.unshown.items()}
        merged = self._merge(self.kept, {}).items()
        return [each.as_edit(self.group)._replace(absent=guessed.get(table_id, ())) for table_id, each in merged]

    def _guessing(self) -> list[Edit]:
        found = self.unshown.values()
        return [Edit(each.table, self.group, (), (), list(each.absent.values())) for each in found if each.absent]

    def hides_from(self, locks: Sequence[Lock]) -> bool:
        """Whether a read under these locks could miss a change."""
        unshown = self.unshown
        return any(int.from_bytes(keys.widened(key)) in unshown if key != WHOLE else unshown for key, _ in locks)

    def show(self, on_collision: Sink) -> Read:
        guessing, changes = self._guessing(), [change_of(each.edit) for each in self.kept[self._shown :]]
        self._shown, self.unshown, self.is_overlaid = len(self.kept), {}, True
        locks = [Lock(key, EXCLUSIVE) for edit in guessing for key in written_keys(edit)]
        show = Show(pack_changes(changes), images_of(guessing).guesses if guessing else None)
        return Read(self.group, locks, show, on_collision, is_small=True)

    def spill(self, *, is_overlaid: bool) -> Iterator[Part]:
        """Stages all that it keeps."""
        kept, guessing = self.kept, self._guessing()
        self.kept, self.kept_bytes, self.unshown, self._shown = [], 0, {}, 0
        return self.sliced(guessing, [(each.statement, each.edit) for each in kept], is_overlaid=is_overlaid)

    def sliced(self, guessing: Sequence[Edit], edits: Sequence[tuple[int, Edit]], is_overlaid: bool) -> Iterator[Part]:
        self.staged_tables |= {edit.table.id: edit.table for _, edit in edits}
        guesses = guesses_of(guessing)
        yield from self.lay() if guesses or is_overlaid else ()
        for piece in slices.cut(guesses, edits):
            self._laid += is_overlaid
            yield self.stage(SentSlice(len(self.staged), *piece, is_overlaid), max(piece.statements, default=0))

    @property
    def is_laid(self) -> bool:
        return self._laid == len(self.staged)

    def lay(self) -> Iterator[Part]:
        """Brings the overlay up to all that is staged."""
        while not self.is_laid:
            number, self._laid = self._laid, self._laid + 1
            yield part_for(self.group, (), TrimmedSlice(number, self.staged[number].last_statement, is_replayed=True))

    def patch(self, table: Table, piece: Slicing, statement: int) -> Part:
        self.staged_tables[table.id] = table
        return self.stage(piece, statement, is_patch=True)

    def stage(self, piece: Slicing, last_statement: int, *, is_patch: bool = False) -> Part:
        """So many rows are locked by their tables."""
        self.staged.append(Staged(last_statement, is_patch))
        self.is_overlaid = True
        tables = [table for table_id, table in self.staged_tables.items() if table_id not in self._locked]
        self._locked.update(self.staged_tables)
        return part_for(self.group, [Lock(keys.lock_prefix(table), EXCLUSIVE) for table in tables], piece)

    def roll_back(self, mark: int, *, starts_anew: bool) -> tuple[Show | None, list[Part]]:
        """Returns what undoes the rest at the leader, in this order.

        Old row images undo a change in the overlay, unless the table had other columns then. So after a change of the
        schema, the overlay `starts_anew`. It also does if it has a patch to give up.
        """
        count = bisect_right(self.kept, mark, key=attrgetter("statement"))
        undone = [change_of(each.edit) for each in reversed(self.kept[count : self._shown])]
        trimmed = [number for number, each in enumerate(self.staged) if each.last_statement > mark]
        starts_anew |= any(self.staged[number].is_patch for number in trimmed if number < self._laid)
        starts_anew &= self.is_overlaid
        if count < len(self.kept) or starts_anew:
            self.kept_bytes -= sum(each.size_bytes for each in self.kept[count:])
            del self.kept[count:]
            self._shown = 0 if starts_anew else min(self._shown, count)
            self.recount()
        for number in trimmed:
            self.staged[number] = Staged(mark, is_patch=False)
        self._laid = 0 if starts_anew else self._laid
        parts = [
            part_for(self.group, (), TrimmedSlice(at, mark, is_undone=at < self._laid)) for at in reversed(trimmed)
        ]
        if starts_anew:
            return Show(pack_changes(()), starts_anew=True), parts
        return Show(pack_changes([Change(at, new, old) for at, old, new in undone])) if undone else None, parts


def _as_altered(edit: Edit, table: Table) -> Edit:
    """Columns go by their ids. A hidden key stays last."""
    places = {column.id: at for at, column in enumerate(edit.table.columns)}
    if list(places) == [column.id for column in table.columns]:
        return edit
    old_rows, new_rows = (
        [
            (
                *(row[places[each.id]] if each.id in places else each.default for each in table.columns),
                *row[len(places) :],
            )
            for row in rows
        ]
        for rows in (edit.old_rows, edit.new_rows)
    )
    return edit._replace(table=table, old_rows=old_rows, new_rows=new_rows)
