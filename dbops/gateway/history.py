"""What a transaction has done so far, so that a later attempt can do it again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from dbops.executor.scope import Mark
from dbops.gateway.scripts import Burst
from dbops.model.errors import SqlError
from dbops.model.needs import Allotments, Options
from dbops.model.schema import fold
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings

MAX_HISTORY_BYTES = 64 * 2**20
_ENTRY_BYTES = 500  # What an entry takes beyond its text and parameters.


class Sent(NamedTuple):
    id: Any
    parsed: Parsed
    parameter_sets: Sequence[Bindings]
    is_many: bool
    options: Options
    size_bytes: int
    allotments: Allotments
    burst: Burst | None = None  # Of a script, which runs in its place.


@dataclass
class Performed:
    """A statement, with all that could differ when it runs again."""

    sent: Sent
    now: float
    seed: int
    outcome: object = None
    has_read: bool = False  # Stored rows, or the schema for a query. Its client may have acted on what it saw.
    has_defined: bool = False
    collisions: int | None = None  # The attempt's, when it last ran to its end. They decide how a write runs.


@dataclass(eq=False)
class Savepoint:
    name: str
    mark: Mark  # In the latest attempt.


class RolledBack(NamedTuple):
    to: Savepoint


Entry: TypeAlias = Performed | Savepoint | RolledBack


@dataclass
class History:
    entries: list[Entry] = field(default_factory=list)
    savepoints: list[Savepoint] = field(default_factory=list)  # The open ones, the innermost last.
    is_whole: bool = True  # Past the limit it keeps no entries, and the transaction cannot outlive its attempt.
    _size_bytes: int = 0

    @property
    def has_statements(self) -> bool:
        return any(isinstance(entry, Performed) for entry in self.entries)

    def add(self, entry: Entry) -> None:
        self._size_bytes += _size_of(entry)
        if self.is_whole and self._size_bytes <= MAX_HISTORY_BYTES:
            self.entries.append(entry)
        else:
            self.entries, self.is_whole = [], False

    def open(self, savepoint: Savepoint) -> None:
        self.savepoints.append(savepoint)
        self.add(savepoint)

    def release(self, name: str) -> None:
        at = self._find(name)
        for savepoint in reversed(self.savepoints[at:]):
            if self.entries and self.entries[-1] is savepoint:
                self._pop()
        del self.savepoints[at:]

    def roll_back(self, name: str) -> Savepoint:
        """Forgets the latest statements, back to the last that has read: what that saw must still be checked."""
        del self.savepoints[self._find(name) + 1 :]
        savepoint = self.savepoints[-1]
        while self.entries and (last := self.entries[-1]) is not savepoint:
            if isinstance(last, Performed) and last.has_read:
                self.add(RolledBack(savepoint))
                break
            self._pop()
        return savepoint

    def _find(self, name: str) -> int:
        for at in reversed(range(len(self.savepoints))):
            if fold(self.savepoints[at].name) == fold(name):
                return at
        raise SqlError(f"no such savepoint: {name}", "OperationalError")

    def _pop(self) -> None:
        self._size_bytes -= _size_of(self.entries.pop())


def _size_of(entry: Entry) -> int:
    return _ENTRY_BYTES + (entry.sent.size_bytes if isinstance(entry, Performed) else 0)
