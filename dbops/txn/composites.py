"""Which commits may share a composite (composites.olg), and what that then asks of each group."""

from collections.abc import Sequence
from itertools import repeat

from dbops.model.catalog import CATALOG, OWN_ROWS, Group
from dbops.model.keys import TABLE_BYTES
from dbops.model.needs import MAX_KEY_LOCKS
from dbops.model.packing import concatenated
from dbops.txn.locks import Locks
from dbops.txn.requests import KeyedUpdates, RowImages, as_fact, read_write
from elements.registry import add_function
from elements.values import Fact, Row

_COMPONENT_BYTES = 16 * 2**10
_COMPONENT_LOCKS = 2 * MAX_KEY_LOCKS
_GROUP_LOCKS = 4 * MAX_KEY_LOCKS  # A leader computes a composite's share within one step.
_MOST_COMPONENTS = 32

Writes = Sequence[tuple[Group, Row, Locks, Fact]]  # As groupWrite.


def _taken_apart(fact: Fact) -> tuple[Sequence[bytes], RowImages | None] | None:
    match read_write(fact):
        case RowImages() as images:
            return (), images
        case KeyedUpdates(updates, beside):
            return updates, RowImages(*beside.fields) if beside else None
    return None


def f_isComposable(writes: Writes) -> bool:
    """Whether they are a few small changes of rows in fragments, under locks on their keys."""
    size_bytes = count = 0
    for group, _, locks, fact in writes:
        if group in (CATALOG, OWN_ROWS) or not (parts := _taken_apart(fact)):
            return False
        if any(len(key) <= TABLE_BYTES for key, _ in locks):
            return False
        updates, images = parts
        size_bytes += sum(map(len, updates)) + (len(images.changes) if images else 0)
        count += len(locks)
    return 0 < count <= _COMPONENT_LOCKS and size_bytes <= _COMPONENT_BYTES


class _Share:
    """One group's part of a composite."""

    def __init__(self, planned_on: Row) -> None:
        self.planned_on = planned_on
        self.locks: dict[bytes, int] = {}
        self._facts: list[Fact] = []

    def admits(self, planned_on: Row, locks: Locks) -> bool:
        if planned_on != self.planned_on or len(self.locks) + len(locks) > _GROUP_LOCKS:
            return False
        taken, wanted = tuple(self.locks), tuple([key for key, _ in locks])
        return not (_any_starts_with(wanted, taken) or _any_starts_with(taken, wanted))

    def add(self, locks: Locks, fact: Fact) -> None:
        self.locks.update(locks)
        self._facts.append(fact)

    def write(self) -> Fact:
        parts = list(filter(None, map(_taken_apart, self._facts)))
        updates, images = [each for own, _ in parts for each in own], [each for _, each in parts if each]
        guesses = [each.guesses for each in images if each.guesses]
        changes = concatenated([each.changes for each in images])
        beside = as_fact(RowImages(changes, concatenated(guesses) if guesses else None))
        return as_fact(KeyedUpdates(tuple(updates), beside if images else None)) if updates else beside


def _any_starts_with(keys: Sequence[bytes], starts: tuple[bytes, ...]) -> bool:
    return any(map(bytes.startswith, keys, repeat(starts)))


class _Composite:
    def __init__(self) -> None:
        self.components: list[Row] = []
        self.shares: dict[Group, _Share] = {}
        self.entries_alone = 0

    def admits(self, writes: Writes) -> bool:
        return len(self.components) < _MOST_COMPONENTS and all(
            group not in self.shares or self.shares[group].admits(planned_on, locks)
            for group, planned_on, locks, _ in writes
        )

    def add(self, txn: Row, writes: Writes) -> None:
        self.components.append(txn)
        self.entries_alone += _entries(len(writes))
        for group, planned_on, locks, fact in writes:
            self.shares.setdefault(group, _Share(planned_on)).add(locks, fact)

    @property
    def pays(self) -> bool:
        """In one group it would commit in one phase, and could not disband while it waited for a lock."""
        return len(self.shares) > 1 and _entries(len(self.shares)) < self.entries_alone

    def composed(self) -> Row:
        """The largest shares come first, since the home's is logged and not also kept as a promise."""
        shares = sorted(self.shares.items(), key=lambda item: -len(item[1].locks))
        writes = [(group, each.planned_on, tuple(each.locks.items()), each.write()) for group, each in shares]
        return tuple(self.components), tuple([group for group, _ in shares]), tuple(writes)


def _entries(groups: int) -> int:
    """That a commit logs: one at its home, and a vote and an outcome elsewhere."""
    return 2 * groups - 1


def f_composites(waiting: Sequence[tuple[Row, Writes]]) -> Row:
    """The components, the groups and the writes of each. One that is to go alone is a single component, without writes.

    Those that are left out wait for the next composite.
    """
    composites, alone = [_Composite()], []
    for txn, writes in waiting:
        if composites[-1].admits(writes):
            composites[-1].add(txn, writes)
        elif len(composites[-1].components) < _MOST_COMPONENTS // 2:
            alone.append(txn)
        else:
            composites.append(_Composite())
            composites[-1].add(txn, writes)
    if composites[0].pays and len(alone) < len(composites[0].components):
        alone.clear()
    alone += [txn for each in composites if not each.pays for txn in each.components]
    return *[each.composed() for each in composites if each.pays], *[((txn,), (), ()) for txn in alone]


add_function(f_isComposable)
add_function(f_composites)
