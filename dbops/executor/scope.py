"""What makes several statements one transaction: their locks stay, and their edits and schema wait for one commit."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from dbops.cluster import commits
from dbops.cluster.private import PrivateSchema
from dbops.executor import key_checks
from dbops.executor.counters import Ledger, Tops
from dbops.executor.executions import Pin
from dbops.model.catalog import CATALOG, Catalog, Group, is_imaginary
from dbops.model.errors import SqlError
from dbops.model.keys import widened
from dbops.model.needs import (
    GLANCE,
    WHOLE,
    Attempt,
    Commit,
    Define,
    Dismiss,
    Enlist,
    Fetch,
    Found,
    Lock,
    Need,
    Read,
    Refresh,
    Restart,
    Revisit,
    Steps,
    Survey,
    intercepted,
)
from dbops.model.schema import Schema, Table
from dbops.syntax.statement import Parsed
from dbops.syntax.text import with_views
from dbops.txn.write_set import WriteSet

_Result = TypeVar("_Result")

_MAX_LOCKS = 256  # In one group. Beyond that, it locks the tables there.
_MAX_UNPLACED_BYTES = 2**20  # Of rows in imaginary fragments.


class Mark(NamedTuple):
    written: int
    schema: Schema | None  # None: the shared one.
    tops: Tops


class Scope:
    def __init__(self, attempt: Attempt, *, is_shown: bool) -> None:
        self._attempt = attempt
        self.written = attempt.written = WriteSet(is_shown=is_shown)
        self.rests_on_schema = False  # Its client has seen something that depends on the schema.
        self._held: dict[Group, set[Lock]] = {}
        self._pinned: dict[Group, Found] | None = None
        self._private: PrivateSchema | None = None

    @property
    def has_own_schema(self) -> bool:
        return bool(self._private and self._private.must_commit)

    @property
    def has_changes(self) -> bool:
        return bool(self.written.table_ids) or self.has_own_schema

    def is_new(self, table: Table) -> bool:
        return bool(self._private and table.id >= self._private.shared.next_table_id)

    @property
    def is_frozen(self) -> bool:
        return self._pinned is not None

    @property
    def holds_locks(self) -> bool:
        return bool(self._held)

    def freeze(self) -> Steps[None]:
        """Pin every fragment, and let go of all locks. From now on it reads that snapshot, and cannot write."""
        attempt, number = self._attempt, self._attempt.next_execution()
        groups = [n for n, each in attempt.catalog.fragments.items() if n != CATALOG and each.start is not None]
        pins = [Read(group, [Lock(WHOLE, GLANCE)], Pin(number), lambda _: None) for group in groups]
        pinned: dict[Group, Found] = yield Fetch(pins, is_last=True)
        yield Enlist(number, [each.address for each in pinned.values()])
        self._pinned, self._held, attempt.snapshot = pinned, {}, number

    def make_way(self) -> Steps[None]:
        """Moves to a snapshot that agrees with all it has read."""
        yield from commits.hold_schema(self._attempt)
        yield Refresh()  # On an old catalog, it would lose its locks before it had the snapshot.
        yield from self.freeze()

    def meet(self, need: Need) -> Steps[Any]:
        """For `intercepted`."""
        if isinstance(need, Fetch):
            reads = need.reads
            return (yield from self._revisit(reads) if self.is_frozen else self.written.fetch(reads, self._lock))
        if isinstance(need, Define):
            return (yield from self._define(need.schema))
        if isinstance(need, Refresh):
            return (yield from self._refresh())
        answer = yield need
        if self._private and isinstance(need, Survey):  # Another's new LOCAL table may have the id of one of its own.
            yield from self._refresh()
        return answer

    def _refresh(self) -> Steps[bool]:
        attempt, before = self._attempt, self._attempt.catalog
        is_fresh: bool = yield Refresh()
        if attempt.catalog.version != before.version and self._is_overtaken(before, attempt.catalog):
            yield Restart("stale")
        if self._private and is_fresh:
            self._private.rebase(attempt.catalog)
        return is_fresh

    def _is_overtaken(self, old: Catalog, new: Catalog) -> bool:
        """Whether what it has done so far was planned on anything that has changed."""
        if new.schema.version != old.schema.version:
            return bool(self._held or self.written.table_ids or self.is_frozen or self._private or self.rests_on_schema)
        written = [group for at in self.written.table_ids for group in old.fragments_of(old.schema.by_id[at])]
        used = {*self._held, *(self._pinned or ()), *written}
        return any(  # The drafts of a table that it has dropped again are not in `old`.
            number not in new.fragments or new.span_epoch(number) != fragment.span_epoch
            for number, fragment in old.fragments.items()
            if number in used and not is_imaginary(number)
        )

    def _lock(self, reads: Sequence[Read]) -> Steps[Any]:
        found = {}
        if self._private:  # An imaginary fragment is empty.
            found = {at: Found(self._attempt.address, 0, 0) for at, *_ in reads if is_imaginary(at)}
        if real := [read._replace(locks=self._missing(read)) for read in reads if read.group not in found]:
            found |= yield Fetch(real, is_last=False)
        return found

    def _missing(self, read: Read) -> list[Lock]:
        held = self._held.setdefault(read.group, set())
        wanted = read.locks if len(held) < _MAX_LOCKS else [Lock(widened(key), mode) for key, mode in read.locks]
        missing = [lock for lock in dict.fromkeys(wanted) if lock not in held]
        held.update(missing)
        return missing

    def _revisit(self, reads: Sequence[Read]) -> Steps[Any]:
        assert self._pinned is not None
        found = {read.group: self._pinned[read.group] for read in reads}
        wanted = [each for each in reads if each.cached_version != found[each.group].version]
        if wanted:
            yield Revisit(self._attempt.snapshot, [(found[read.group].address, read) for read in wanted])
        return found

    def _define(self, schema: Schema) -> Steps[None]:
        old, self._private = self._attempt.catalog.schema, self._private or PrivateSchema(self._attempt)
        self._private.define(schema)
        before, after = old.by_id, schema.by_id
        altered = [
            at for at in before | after if before.get(at) is not after.get(at) and before.get(at) != after.get(at)
        ]
        yield from self.written.redefine({at: after.get(at) for at in altered})

    def make_room(self, statement: Parsed | None = None) -> Steps[None]:
        """Gives new tables their groups: those that have many rows, and those that a statement uses with old ones."""
        if not self._private:
            return
        catalog, unplaced = self._attempt.catalog, self.written.unplaced()
        are_many = sum(unplaced.values()) > _MAX_UNPLACED_BYTES
        families = {catalog.fragments[at].family for at in unplaced} if are_many else set()
        if statement and "select" in statement.mentions:
            named = list(filter(None, map(catalog.schema.table, with_views(catalog.schema, statement)[1])))
            if not all(map(catalog.is_imaginary, named)):
                entries = [catalog.schema.by_id[index.entries] for table in named for index in table.global_indexes]
                families |= {table.family for table in named + entries if catalog.is_imaginary(table)}
        yield from self._found(families)

    def place(self, table: Table, starts: Sequence[bytes]) -> Steps[None]:
        """Gives a new range table, which has no rows yet, fragments that start at these positions."""
        assert self._private
        self._private.split(table.family, starts[1:])
        return self._found({table.family})

    def _found(self, families: set[int]) -> Steps[None]:
        if self._private and families:
            if CATALOG not in self._held:
                yield from self._lock([commits.claim()])
            self.written.regroup((yield from self._private.found(families)))

    def mark(self) -> Mark:
        schema = self._private.schema if self._private and self.has_own_schema else None
        return Mark(self.written.mark(), schema, Ledger.of(self._attempt).tops)

    def roll_back(self, mark: Mark) -> Steps[None]:
        """Its locks stay."""
        yield from self.written.roll_back(mark.written)
        Ledger.of(self._attempt).roll_back(mark.tops)
        if self._private:
            self._private.roll_back(mark.schema or self._private.shared)

    def abandon(self, mark: Mark | None, first_execution: int) -> Steps[None]:
        """After a statement has failed: frees the executions since that one, and rolls back unless there is no mark."""
        for execution in range(first_execution + 1, self._attempt.next_execution()):
            yield Dismiss(execution)
        if mark:
            yield from self.roll_back(mark)

    def run(self, steps: Steps[_Result]) -> Steps[_Result]:
        """These are all of the transaction. Whatever the attempt does afterwards commits by itself."""
        attempt = self._attempt
        try:
            result = yield from intercepted(steps, self.meet)
            yield from self.check_keys()
        except SqlError:
            if self._held and not attempt.is_cancelled:
                yield Commit(())  # An error shows what was read, so that must be validated first.
            raise
        else:
            yield from self.commit()
        finally:
            attempt.written, attempt.catalog = None, attempt.committed
        return result

    def check_keys(self) -> Steps[None]:
        """Before `commit`. After an error here, the transaction can go on."""
        return intercepted(key_checks.before_commit(self._attempt), self.meet)

    def commit(self) -> Steps[None]:
        private, ledger = self._private, Ledger.of(self._attempt)
        yield from ledger.secure()
        if not (private and private.must_commit):
            if self._held or self.written.table_ids:
                yield from commits.hold_schema(self._attempt)
                yield from self.written.commit()
            return
        if self.written.table_ids:  # It may have taken long, and the fragments to fence may have changed.
            yield from self._refresh()
        yield from self._found({self._attempt.catalog.fragments[at].family for at in self.written.unplaced()})
        private.define(ledger.with_sequences(private.schema))

        def meet(need: Need) -> Steps[Any]:
            return (yield from private.commit(need.parts)) if isinstance(need, Commit) else (yield need)

        yield from intercepted(self.written.commit(), meet)
