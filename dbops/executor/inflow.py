"""Takes in the rows that a statement asked for, and knows when it has them all, each once."""

from dataclasses import dataclass, field

from dbops.model.errors import SqlError
from dbops.model.needs import Sink
from elements.values import Row


class StreamBroken(Exception):
    """A batch was lost, so the attempt has to start again."""


@dataclass
class _Stream:
    number: int  # A source that is asked twice sends two streams. The first to arrive counts.
    batches: int = 0
    has_ended: bool = False


@dataclass
class Inflow:
    sinks: dict[int, Sink]  # By slot.
    defers_errors: bool = False  # A transaction goes on after one, so nothing may still be under way.
    error: SqlError | None = None
    expected: dict[Row, str] = field(default_factory=dict)  # The sender of each source that is known to stream.
    _streams: dict[Row, _Stream] = field(default_factory=dict)

    def take_piece(self, piece: Row | None) -> None:
        if not piece or self.error:
            return
        try:
            if piece[0] is None:
                raise SqlError(piece[2], piece[1])
            self.sinks[piece[0]](piece[1])
        except SqlError as error:
            if not self.defers_errors:
                raise
            self.error = error

    def take_batch(self, source: Row, stream_number: int, number: int, piece: Row | None, is_last: bool) -> None:
        if source[0] not in self.sinks:
            return  # It is late, and was asked for by an earlier need.
        stream = self._streams.setdefault(source, _Stream(stream_number))
        if stream.number == stream_number:
            if number != stream.batches:
                raise StreamBroken
            stream.batches, stream.has_ended = number + 1, is_last
            self.take_piece(piece)

    def ended(self) -> list[Row]:
        return [source for source, stream in self._streams.items() if stream.has_ended]

    def open_senders(self) -> list[str]:
        """Who has yet to finish. Raises StreamBroken if nobody vouches for the rest of a stream."""
        if any(not stream.has_ended and source not in self.expected for source, stream in self._streams.items()):
            raise StreamBroken
        ended = set(self.ended())
        return list(dict.fromkeys(sender for source, sender in self.expected.items() if source not in ended))
