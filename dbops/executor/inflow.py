"""Takes in the rows that a statement asked for, and knows when it has them all, each once."""

from dataclasses import dataclass, field

from dbops.model.errors import SqlError
from dbops.model.needs import Progress, Sink
from dbops.model.packing import length
from elements.values import Row, Value

_NO_ROWS = Progress("reading", 0)


class StreamBroken(Exception):
    """A batch was lost, so the attempt has to start again."""


@dataclass
class _Stream:
    tag: int  # A source that is asked twice sends two streams. The first to arrive counts.
    batches: int = 0
    has_ended: bool = False


@dataclass
class Inflow:
    """A source is the number of a stream's execution, and the group or member that it reads."""

    sinks: dict[int, Sink]  # By slot.
    defers_errors: bool = False  # A transaction goes on after one, so nothing may still be under way.
    error: SqlError | None = None
    expected: dict[Row, str] = field(default_factory=dict)  # The sender of each source that is known to stream.
    progress: Progress = _NO_ROWS  # That of the last piece.
    _streams: dict[Row, _Stream] = field(default_factory=dict)

    def take_piece(self, slot: int, rows: bytes | Row) -> None:
        self.progress = _NO_ROWS
        if not rows or self.error:
            return
        try:
            if isinstance(rows, tuple):
                raise SqlError(rows[1], rows[0])
            told = self.sinks[slot](rows)
            self.progress = told if isinstance(told, Progress) else Progress("reading", length(rows))
        except SqlError as error:
            if not (self.defers_errors or error.is_of_invalid_text):  # A query then goes on with another plan.
                raise
            self.error = error

    def take_batch(self, source: Row, tag: int, place: Row, slot: int, rows: bytes | Row) -> bool:
        """Returns whether that was the end of its source."""
        stream, (number, is_last) = self._streams.setdefault(source, _Stream(tag)), place
        if stream.tag != tag:
            self.progress = _NO_ROWS
            return False
        if number != stream.batches:
            raise StreamBroken
        stream.batches, stream.has_ended = number + 1, is_last
        self.take_piece(slot, rows)
        return bool(is_last)

    def ended(self) -> set[Row]:
        return {source for source, stream in self._streams.items() if stream.has_ended}

    def open_streams(self) -> list[tuple[Value, str]]:
        """The execution and the sender of each. Raises StreamBroken if nobody vouches for the rest of one."""
        if not (self._streams or self.expected):
            return []
        ended = self.ended()
        if not self._streams.keys() - ended <= self.expected.keys():
            raise StreamBroken
        return [(source[0], sender) for source, sender in self.expected.items() if source not in ended]
