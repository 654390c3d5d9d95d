"""What makes several statements one transaction: their locks stay, and their edits wait for one commit."""

from collections.abc import Sequence
from typing import Any

from dbops.executor.executions import Pin
from dbops.model.catalog import CATALOG, Group
from dbops.model.needs import (
    GLANCE,
    WHOLE,
    Attempt,
    Commit,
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
)
from dbops.txn.write_set import WriteSet

_MAX_LOCKS = 256  # In one group. Beyond that, it locks the tables there.


class Scope:
    def __init__(self, attempt: Attempt, *, is_shown: bool) -> None:
        self._attempt = attempt
        self.written = attempt.written = WriteSet(is_shown=is_shown)
        self._held: dict[Group, set[Lock]] = {}
        self._pinned: dict[Group, Found] | None = None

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

    def meet(self, need: Need) -> Steps[Any]:
        """For `intercepted`."""
        if isinstance(need, Fetch):
            return (yield from self._revisit(need.reads) if self.is_frozen else self._lock(need.reads))
        if not isinstance(need, Refresh):
            return (yield need)
        before = self._attempt.catalog
        is_fresh = yield need
        if self._attempt.catalog.version != before.version and (self._held or self.written.table_ids or self.is_frozen):
            yield Restart("stale")  # What it has done so far was planned on the older one.
        return is_fresh

    def _lock(self, reads: Sequence[Read]) -> Steps[Any]:
        if not reads:
            return {}
        return (yield Fetch([read._replace(locks=self._missing(read)) for read in reads], is_last=False))

    def _missing(self, read: Read) -> list[Lock]:
        held = self._held.setdefault(read.group, set())
        wanted = read.locks if len(held) < _MAX_LOCKS else [Lock(key[:4], mode) for key, mode in read.locks]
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

    def commit(self) -> Steps[None]:
        if self._held or self.written.table_ids:
            yield from self.written.commit()

    def confirm(self) -> Steps[None]:
        """Let go, once it is known that all that was read was current."""
        yield Commit(())
