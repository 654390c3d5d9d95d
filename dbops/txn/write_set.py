"""A transaction's write set: what its statements have changed, until it commits.

A group's share is kept at the gateway while it is small, and travels with the commit. A read by whole keys finds it
here. Any other read takes it along, to show to the leader. A share that grows is staged instead: it goes through the
group's log in slices, as provisional changes. Every change has its statement's number, and a mark is such a number.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dbops.model import keys
from dbops.model.catalog import OWN_ROWS, Group, is_imaginary
from dbops.model.needs import (
    MAX_CHANGE_BYTES,
    WRITING,
    Commit,
    Dismiss,
    Fetch,
    Lock,
    Need,
    Part,
    Progress,
    Read,
    Restart,
    Stage,
    Steps,
    Work,
)
from dbops.model.packing import length, pack
from dbops.model.schema import Table
from dbops.storage import patches
from dbops.storage.changes import pack_changes
from dbops.txn import slices
from dbops.txn.edits import Edit, Postponed, TooLarge, are_many, parts_of, with_postponed
from dbops.txn.net_changes import NetChanges
from dbops.txn.requests import RowImages, SentSlice, SpooledSlice, part_for
from dbops.txn.shares import Kept, Share

_Result = TypeVar("_Result")

_SHARE_SLICES = 2  # How much one share may keep,
_ALL_SLICES = 16  # and all of them.
_SLICES_AT_ONCE = 4  # How much of some Patches one job makes.


class KeyedRead(Read):
    """Of whole keys, and without those whose rows the write set has given already."""

    __slots__ = ()


class Spooled(NamedTuple):
    """A statement's changes, which the leaders have cut into slices and hold in an execution."""

    table: Table
    execution: int
    counts: Mapping[Group, int]
    row_count: int


class Patches(NamedTuple):
    """A statement's changes of one table, which are made at the gateway, a slice at a time."""

    table: Table
    groups: Sequence[Group]  # Where they may go.
    slices: Iterable[tuple[Group, bytes, bytes | None]]  # Each with its changes and its guesses.
    has_guesses: bool = False  # They are about the rows before any of these slices.


class Collision(Exception):
    """A row that a patch inserts has the key or the unique values of another."""


Bulk: TypeAlias = Spooled | Patches


def send_reads(reads: Sequence[Read]) -> Steps[Any]:
    return (yield Fetch(reads, is_last=False))


class WriteSet:
    def __init__(self, *, is_shown: bool = False) -> None:
        """`is_shown`: a client sees each statement's outcome, so none may rest on a guess."""
        self.is_shown = is_shown
        self.table_ids: set[int] = set()
        self._shares: dict[Group, Share] = {}
        self.postponed: list[Postponed] = []
        self._statement = self._kept_bytes = 0
        self._first_writes: dict[int, int] = {}  # By table id. These three have the statements of their changes.
        self._debts: list[tuple[int, Any]] = [(0, None)]
        self._redefinitions: list[tuple[int, Mapping[int, Table | None]]] = []
        self._definitions: dict[int, Table | None] = {}

    @property
    def debt(self) -> Any:
        """An immutable value that must be settled before the commit. A rollback restores it."""
        return self._debts[-1][1]

    @debt.setter
    def debt(self, value: Any) -> None:
        if value != self.debt:
            self._debts.append((self._begin(), value))

    def mark(self) -> int:
        """Where it stands now. Marks nest, and one stays good until a rollback to an earlier one."""
        return self._statement

    def _begin(self, tables: Iterable[Table] = ()) -> int:
        self._statement += 1
        for table in tables:
            self._first_writes.setdefault(table.id, self._statement)
            self.table_ids.add(table.id)
        return self._statement

    def _share(self, group: Group) -> Share:
        return self._shares.get(group) or self._shares.setdefault(group, Share(group, self._definitions))

    def add(self, edits: Sequence[Edit], at_leaders: Sequence[Bulk] = ()) -> Steps[None]:
        """The edits of a statement, or of a part of one. Their guesses are about the rows before any of them."""
        for each in at_leaders:
            yield from self._add_bulk(each)
        if not edits:
            return
        statement = self._begin(edit.table for edit in edits)
        large = yield from _sized(edits, partial(self._keep, statement, edits))
        if large is None:
            yield Restart("collision")
        yield from _stage([self._sliced(group, statement, own) for group, own in (large or {}).items()])
        yield from self._spill(self._overfull({edit.group for edit in edits}))

    def postpone(self, updates: Sequence[Postponed]) -> None:
        """Nothing else may use their tables, and no rollback undoes them."""
        self._begin(each.table for each in updates)
        self.postponed += updates

    def add_all(self, runs: Iterable[Sequence[Edit]]) -> Steps[None]:
        """Each run of edits is made outside the step, and only when the last has been added."""
        rest = iter(runs)
        while runs and (edits := (yield Work(partial(next, rest, None)))) is not None:
            yield from self.add(edits)
            yield Progress("writing", sum(len(edit.new_rows) or len(edit.old_rows) for edit in edits))

    def _keep(self, statement: int, edits: Sequence[Edit]) -> dict[Group, list[Edit]] | None:
        """Returns the edits that are too large for that. None if a guess contradicts an earlier edit."""
        by_group: dict[Group, list[Kept]] = {}
        for edit in edits:
            if edit.absent and (known := self.unshown(edit.group, edit.table)) and known.contradicts(edit.absent):
                return None
            size_bytes = len(pack((edit.old_rows, edit.new_rows))) + 16 * len(edit.table.columns)  # With its layout.
            by_group.setdefault(edit.group, []).append(Kept(statement, edit, size_bytes))
        large = {}
        for group, own in by_group.items():
            share, size_bytes = self._share(group), sum(each.size_bytes for each in own)
            if size_bytes > slices.SLICE_BYTES // 2 and not is_imaginary(group):
                large[group] = [each.edit for each in own]
                continue
            self._kept_bytes += size_bytes
            for each in own:
                share.keep(each)
        return large

    def _sliced(self, group: Group, statement: int, edits: Sequence[Edit], is_overlaid: bool = True) -> Iterator[Part]:
        share = self._share(group)
        yield from self._spilled(share)
        yield from share.sliced(edits, [(statement, edit) for edit in edits], is_overlaid)

    def _overfull(self, groups: Iterable[Group]) -> list[Share]:
        if self._kept_bytes <= _SHARE_SLICES * slices.SLICE_BYTES:
            return []
        if self._kept_bytes > _ALL_SLICES * slices.SLICE_BYTES:
            return list(self._shares.values())
        return [
            self._shares[each] for each in groups if self._shares[each].kept_bytes > _SHARE_SLICES * slices.SLICE_BYTES
        ]

    def _spilled(self, share: Share, is_overlaid: bool = True) -> Iterator[Part]:
        self._kept_bytes -= share.kept_bytes
        return share.spill(is_overlaid=is_overlaid)

    def _spill(self, shares: Iterable[Share], is_overlaid: bool = True) -> Steps[None]:
        placed = [share for share in shares if share.kept and not is_imaginary(share.group)]
        yield from _stage([self._spilled(share, is_overlaid) for share in placed])

    def _add_bulk(self, bulk: Bulk) -> Steps[None]:
        statement = self._begin([bulk.table])
        groups = bulk.counts if isinstance(bulk, Spooled) else bulk.groups
        yield from self._spill([self._share(group) for group in groups])
        if isinstance(bulk, Spooled):
            yield from self._add_spooled(bulk, statement)
            return
        yield from self._lay(groups if bulk.has_guesses else ())
        try:
            yield from self._add_patches(bulk, statement)
        except Collision:
            yield Restart("collision")

    def _add_spooled(self, spooled: Spooled, statement: int) -> Steps[None]:
        table, execution, counts, row_count = spooled

        def parts(share: Share) -> Iterator[Part]:
            for place in range(counts[share.group]):
                yield share.patch(table, SpooledSlice(len(share.staged), statement, execution, place), statement)

        row_count //= sum(counts.values())
        yield from _stage([parts(self._shares[group]) for group in counts], are_ready=True, rows_in=lambda _: row_count)
        yield Dismiss(execution)

    def _add_patches(self, made: Patches, statement: int) -> Steps[None]:
        def parts(share: Share, listed: Sequence[tuple[Group, bytes, bytes | None]]) -> Iterator[Part]:
            for group, changes, guesses in listed:
                if group == share.group:
                    piece = SentSlice(len(share.staged), [statement], changes, guesses, is_overlaid=False)
                    yield share.patch(made.table, piece, statement)

        rest, is_done = iter(made.slices), False
        while not is_done:
            listed, is_done = yield Work(partial(_first_slices, rest))
            shares = [self._shares[group] for group in dict.fromkeys(group for group, _, _ in listed)]
            yield from _stage([parts(share, listed) for share in shares], are_ready=True, rows_in=_patched_rows)

    def _lay(self, groups: Iterable[Group]) -> Steps[None]:
        shares = filter(None, map(self._shares.get, dict.fromkeys(groups)))
        return _stage([share.lay() for share in shares if not share.is_laid], are_ready=True)

    def unshown(self, group: Group, table: Table) -> NetChanges | None:
        """The changes that the group's leader does not know of."""
        share = self._shares.get(group)
        return share.unshown.get(table.id) if share else None

    def fetch(self, reads: Sequence[Read], send: Callable[[Sequence[Read]], Steps[_Result]]) -> Steps[_Result]:
        """Has `send` do these reads, so that they see the changes. Only guesses cost a further round."""
        collisions: list[bytes] = []
        shows = []
        yield from self._lay(read.group for read in reads) if self._shares else ()
        for read in reads if self._shares else ():
            share = self._shares.get(read.group)
            if share and not (isinstance(read, KeyedRead) or is_imaginary(read.group)) and share.hides_from(read.locks):
                shows.append(share.show(collisions.append))
        if any(show.scan.guesses for show in shows):  # After the error of another read, no answer would be heard.
            yield from send(shows)
            if collisions:
                yield Restart("collision")
            shows = []
        return (yield from send([*shows, *reads]))

    def meet(self, need: Need) -> Steps[Any]:
        """For `intercepted`, where one statement is all the transaction and reads what it has written."""
        return (yield from self.fetch(need.reads, send_reads)) if isinstance(need, Fetch) else (yield need)

    def show_own_rows(self) -> Steps[None]:
        """For a survey, which goes to no leader."""
        yield from self._lay([OWN_ROWS])
        if (share := self._shares.get(OWN_ROWS)) and share.unshown:
            collisions: list[bytes] = []
            yield from send_reads([share.show(collisions.append)])
            if collisions:
                yield Restart("collision")

    def roll_back(self, mark: int) -> Steps[None]:
        """Drop all that was added since the mark. Locks stay."""
        if mark >= self._statement:
            return
        while self._debts[-1][0] > mark:
            self._debts.pop()
        crosses_schema = bool(self._redefinitions) and self._redefinitions[-1][0] > mark
        self._first_writes = {table_id: first for table_id, first in self._first_writes.items() if first <= mark}
        self._redefinitions = [each for each in self._redefinitions if each[0] <= mark]
        self._define(recounts=crosses_schema)
        undoing = {group: share.roll_back(mark, starts_anew=crosses_schema) for group, share in self._shares.items()}
        self._kept_bytes = sum(share.kept_bytes for share in self._shares.values())
        if shows := [Read(group, (), show, _ignore, is_small=True) for group, (show, _) in undoing.items() if show]:
            yield from send_reads(shows)
        yield from _stage([iter(parts) for _, parts in undoing.values()], are_ready=True)

    def redefine(self, tables: Mapping[int, Table | None]) -> Steps[None]:
        """These tables are new, altered, or with None dropped. Rows follow by the ids of their columns."""
        self._redefinitions.append((self._begin(), dict(tables)))
        self._define(recounts=False)
        for share in self._shares.values():
            if share.unshown.keys() & tables.keys():
                yield from _sized([each.edit for each in share.kept], share.recount)

    def _define(self, *, recounts: bool) -> None:
        self._definitions.clear()
        for _, tables in self._redefinitions:
            self._definitions.update(tables)
        self.table_ids = {each for each in self._first_writes if self._definitions.get(each, True)}
        for share in self._shares.values() if recounts else ():
            share.recount()

    def unplaced(self) -> dict[int, int]:
        """About how many bytes of rows each imaginary group has."""
        shares = [share for share in self._shares.values() if share.unshown and is_imaginary(share.group)]
        return {int(share.group): share.kept_bytes for share in shares}

    def regroup(self, numbers: Mapping[int, int]) -> None:
        """The rows of these imaginary groups are in those real ones from now on, whatever is rolled back."""
        for old, new in numbers.items():
            if share := self._shares.pop(old, None):
                share.group, self._shares[new] = new, share

    def commit(self, last: Sequence[Edit] = (), at_leaders: Sequence[Bulk] = ()) -> Steps[None]:
        """With the changes of a last statement, which nothing will read. If there are none, it validates the reads."""
        for each in at_leaders:
            yield from self._add_bulk(each)
        if self._shares:
            apart = [edit for edit in last if edit.lock]  # Merged with others, one would lose that lock.
            yield from self.add([edit for edit in last if not edit.lock])
            overfull = self._overfull(self._shares)
            yield from self._spill([each for each in self._shares.values() if each.staged or each in overfull], False)
            last = [edit for share in self._shares.values() for edit in share.net_edits()] + apart
            parts = yield from _sized(last, partial(parts_of, last))
        else:
            parts, large = yield from _sized(last, partial(_divided, last))
            if large:
                statement = self._begin(edit.table for own in large.values() for edit in own)
                yield from _stage([self._sliced(group, statement, own, False) for group, own in large.items()])
        for share in self._shares.values():
            tables = [table for table_id, table in share.staged_tables.items() if table_id in self.table_ids]
            if locks := [Lock(keys.lock_prefix(table), WRITING) for table in tables]:
                parts.append(part_for(share.group, locks, RowImages(pack_changes(()))))
        parts = with_postponed(parts, self.postponed) if self.postponed else parts
        # The first part's group is the home, which the others must be able to call.
        yield Commit(sorted(parts, key=lambda part: part.group == OWN_ROWS))


def _divided(edits: Sequence[Edit]) -> tuple[list[Part], dict[Group, list[Edit]]]:
    """Into the parts of a commit, and by group the edits that are too large for one."""
    parts, large = list[Part](), dict[Group, list[Edit]]()
    for edit in edits:
        large.setdefault(edit.group, []).append(edit)
    for group, own in list(large.items()):
        if own[0].is_blind:  # Its request bounds it.
            parts += parts_of(large.pop(group))
            continue
        with suppress(TooLarge):
            parts += parts_of(own, _SHARE_SLICES * slices.SLICE_BYTES)
            del large[group]
    return parts, large


def _stage(
    streams: Sequence[Iterator[Part]], *, are_ready: bool = False, rows_in: Callable[[Part], int] | None = None
) -> Steps[None]:
    """Each stream is one group's. Unless the slices `are_ready`, they are cut outside the step."""

    def take() -> list[Part]:
        return [part for stream in streams if (part := next(stream, None))]

    while streams and (parts := take() if are_ready else (yield Work(take))):
        yield Stage(parts)
        if rows_in:
            yield Progress("writing", sum(map(rows_in, parts)))


def _first_slices(rest: Iterator[tuple[Group, bytes, bytes | None]]) -> tuple[list[Any], bool]:
    """And whether they are all."""
    listed, size_bytes = [], 0
    for group, changes, guesses in rest:
        if guesses and len(changes) + len(guesses) > MAX_CHANGE_BYTES:  # One huge key, which is in both.
            listed += [(group, pack_changes(()), guesses), (group, changes, None)]
        else:
            listed.append((group, changes, guesses))
        if (size_bytes := size_bytes + len(changes)) > _SLICES_AT_ONCE * slices.SLICE_BYTES:
            return listed, False
    return listed, True


def _patched_rows(part: Part) -> int:
    listed = patches.read(SentSlice(*part.write.fields).changes)
    return sum(length(each.rows) for each in listed if isinstance(each, patches.Patch))


def _sized(edits: Sequence[Edit], call: Callable[[], _Result]) -> Steps[_Result]:
    """Calls this within the step, unless it has to go through many rows."""
    return (yield Work(call)) if are_many(edits) else call()


def _ignore(_: bytes) -> None:
    pass
