"""Plain tables that survive a pipe: one line for each row, whatever the terminal's width."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from p2node._terminal import printable

Cell: TypeAlias = str | int | float | None

_WIDEST_PADDING = 200  # One huge value must not make every line huge.


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def pad(text: str, width: int, to_right: bool = False) -> str:
    padding = " " * (width - width_of(text))
    return padding + text if to_right else text + padding


class Layout:
    """Columns that fit these rows, as `show` words their values. Numbers go to the right, and text to the left."""

    def __init__(self, names: Sequence[str], rows: Sequence[Sequence[Any]], show: Callable[[Any], str]) -> None:
        self._show = show
        values = [[row[place] for row in rows] for place in range(len(names))]
        self.widths = [
            min(max(width_of(show(value)) for value in (name, *column)), _WIDEST_PADDING)
            for name, column in zip(names, values, strict=True)
        ]
        kinds = [{type(value) for value in column if value is not None} for column in values]
        self._are_numbers = [bool(each) and each <= {int, float} for each in kinds]

    def line(self, row: Iterable[Any]) -> str:
        return "  ".join(map(pad, map(self._show, row), self.widths, self._are_numbers)).rstrip(" ")


def _figure(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.2f}" if abs(cell) >= 0.1 else f"{cell:.2g}"
    return "" if cell is None else printable(cell) if isinstance(cell, str) else f"{cell:,}"


def columns(names: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """A report, with its numbers rounded."""
    return "\n".join(map(Layout(names, rows, _figure).line, [names, *rows]))
