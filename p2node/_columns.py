"""Plain tables that survive a pipe: one line for each row, whatever the terminal's width."""

from collections.abc import Sequence
from typing import TypeAlias

from p2node._terminal import printable

Cell: TypeAlias = str | int | float | None


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.2f}" if abs(cell) >= 0.1 else f"{cell:.2g}"
    return "" if cell is None else printable(cell) if isinstance(cell, str) else f"{cell:,}"


def columns(names: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """Numbers go to the right of their column, and text to the left."""
    lines = [list(names), *([_text(cell) for cell in row] for row in rows)]
    for place in range(len(names)):
        width = max(len(line[place]) for line in lines)
        pad = str.ljust if any(isinstance(row[place], str) for row in rows) else str.rjust
        for line in lines:
            line[place] = pad(line[place], width)
    return "\n".join("  ".join(line).rstrip() for line in lines)
