"""What the parts of the reader hand to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from elements.errors import Error
from p2node._terminal import counted

Note: TypeAlias = Callable[[str], None]  # Tells the user of a guess.
_SHOWN_CHARACTERS = 40


class InputError(Error):
    """The input cannot be read any further, or not without a guess that could change its values."""


class NoRecords(InputError):
    """The input is whole, but has no rows and so no columns, as JSON's [] has."""


@dataclass(frozen=True)
class Options:
    """What the user has settled, by the flag of the same name. The rest is detected."""

    format: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    separator: str | None = None  # Empty for a file of one column.
    quote: str = '"'  # Empty if quotes are ordinary text.
    decimal: str | None = None
    skip: int | None = None
    header: bool | None = None
    columns: Sequence[str] = ()
    table_columns: Mapping[str, bool] = field(default_factory=dict)  # No flag. Whether each is declared for numbers.
    shared_columns: Sequence[str] = ()  # No flag. Those of all the files, if there are several and no table yet.
    types: Mapping[str, str] = field(default_factory=dict)
    nulls: frozenset[str] = frozenset()
    pad: bool = False
    raw: bool = False
    only_cells: bool = False
    from_line: int = 1
    to_line: int | None = None


class BadRow(NamedTuple):
    line: int
    problem: str

    def described(self, unit: str) -> str:
        return f"{unit} {self.line}: {self.problem}"


class Chunk(NamedTuple):
    """Records by column, as the file has them."""

    lines: Sequence[int]  # Where each record starts.
    columns: Sequence[Sequence[Any]]
    bad_rows: list[BadRow]
    characters: int = 0  # How much of the file it took.
    is_pause: bool = False  # In a pipe. It has no records, and those before it must not wait for more.


PAUSE = Chunk((), (), [], is_pause=True)


class Batch(NamedTuple):
    """Typed rows, and the records among them that could not be read. Both are in the order of their lines."""

    lines: Sequence[int]
    rows: Sequence[tuple[Any, ...]]
    bad_rows: list[BadRow]
    characters: int = 0  # How much of the file it took.
    is_pause: bool = False


def shown(text: str) -> str:
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def skipped(left_out: Mapping[str, int]) -> str:
    """The end of a summary."""
    counts = [counted(count, noun) for noun, count in left_out.items() if count]
    return f", skipped {', '.join(counts)}" if counts else ""
