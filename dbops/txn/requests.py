"""What a transaction asks of one group's leader. The leader makes row images of each kind, and logs only those."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, get_args

from dbops.model.catalog import Group, SpanChange
from dbops.model.needs import Lock, Part
from elements.registry import function
from elements.values import Fact


class RowImages(NamedTuple):
    changes: bytes  # For storage.patches.read.
    guesses: bytes | None = None  # Keys that the writer took to be absent, without looking.


class Replacements(NamedTuple):
    changes: bytes  # Only new rows. The leader looks up those that they replace.


class KeyedUpdates(NamedTuple):
    updates: Sequence[bytes]  # For the leader to run (executor/keyed_updates.py).
    beside: Fact | None  # RowImages of other tables.


class NewSpan(NamedTuple):
    changes: bytes
    span: tuple[int, Sequence[SpanChange]]  # The group's new span epoch, and what the catalog must hear.


class WithCommand(NamedTuple):
    write: Fact | None  # Another kind.
    command: Fact  # For the group's log, to be applied with the rows.
    is_last: bool  # The group goes when this commits.


class SentSlice(NamedTuple):
    """It and the next two are provisional changes, for Stage."""

    number: int
    statements: Sequence[int]  # One for each change.
    changes: bytes
    guesses: bytes | None
    is_overlaid: bool  # A scan or a guess may follow that has to see it.


class SpooledSlice(NamedTuple):
    """A patch that the leader has made itself, in an execution."""

    number: int
    statement: int
    execution: int
    place: int  # Among those of the execution.


class TrimmedSlice(NamedTuple):
    """One that is in the log already, without the changes of the statements after a mark."""

    number: int
    mark: int
    is_replayed: bool = False  # The overlay gets what stays.
    is_undone: bool = False  # The overlay gives up what goes.


Slicing: TypeAlias = SentSlice | SpooledSlice | TrimmedSlice
Write: TypeAlias = RowImages | Replacements | KeyedUpdates | NewSpan | WithCommand | Slicing

_NAMES = {kind: f"db::{kind.__name__[0].lower()}{kind.__name__[1:]}" for kind in get_args(Write)}
_KINDS = {name: kind for kind, name in _NAMES.items()}


def part_for(group: Group, locks: Sequence[Lock], write: Write) -> Part:
    return Part(group, locks, as_fact(write))


def as_fact(write: Write) -> Fact:
    return Fact(_NAMES[type(write)], tuple(write))


def read_write(fact: Fact) -> Write:
    write: Write = _KINDS[fact.name](*fact.fields)
    return write


@function
def f_isLast(fact: Fact) -> bool:
    """Whether the group goes when this write commits."""
    kind = _KINDS.get(fact.name)
    if kind is NewSpan:
        return SpanChange(*NewSpan(*fact.fields).span[1][0]).is_retired
    return kind is WithCommand and WithCommand(*fact.fields).is_last
