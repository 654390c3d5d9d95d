"""What the reader asks of each format: records from a `Parser`, and their meaning from `Cells`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from p2node._loading.conversion import Column, Type
from p2node._loading.records import Chunk

# Gives a column's values, and whether its type holds them all. A value that cannot be stored is a Misfit.
Convert: TypeAlias = Callable[[Sequence[Any]], tuple[Sequence[Any], bool]]


class Parser(Protocol):
    headings: list[str]  # Empty texts if there is no header.
    left_out: Counter[str]  # So far, for the summary. Each key is a noun, such as "title row".

    def chunks(self) -> Iterator[Chunk]: ...


class Cells(Protocol):
    """Columns go by their place in the file. It outlives a parser if the file is read twice."""

    def see(self, chunk: Chunk) -> None:
        """Take it as evidence of the types."""

    def decide(self, wanted: Mapping[int, Column], chunks: Sequence[Chunk]) -> None:
        """After `see` and before types are used. A column's type is UNKNOWN unless a flag or a table gives it."""

    def type(self, place: int) -> Type: ...

    def explain(self, inferred: Mapping[int, Column], first: Chunk) -> None:
        """Give any notes on the types that were not given."""

    def converters(self, columns: Mapping[int, Column]) -> dict[int, Convert]: ...

    def finish(self, last: Chunk) -> None:
        """Give any notes on the last records."""


class Format(NamedTuple):
    parser: Parser
    cells: Cells
    unit: str = "line"  # What the numbers in `Chunk.lines` count.
