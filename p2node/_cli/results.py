"""Writes a result as it arrives, as a table, CSV or JSON."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import IO, Any

from p2node._cli.copying import note
from p2node._columns import Layout, pad, width_of
from p2node._exporting.csv_text import FORMULA_NOTE, as_csv
from p2node._exporting.json_text import as_json, as_json_lines
from p2node._exporting.rows import Batches
from p2node._terminal import printable

FORMATS = "table", "csv", "tsv", "json", "jsonl"


class Writer:
    """The format of a command's results."""

    def __init__(self, format_name: str, raw: bool = False) -> None:
        self.format_name, self._raw = format_name, raw
        self._has_noted = False

    def texts(
        self, names: Sequence[str], batches: Batches, terminal_width: int | None, declared: Sequence[str | None]
    ) -> Iterator[str]:
        match self.format_name:
            case "table":
                return as_table(names, batches, terminal_width)
            case "json":
                return as_json(names, batches)
            case "jsonl":
                return as_json_lines(names, batches)
        separator = "," if self.format_name == "csv" else "\t"
        texts = as_csv(
            names, batches, declared=declared, separator=separator, raw=self._raw, on_formula=self._note_formula
        )
        return map(printable, texts) if terminal_width else texts

    def _note_formula(self) -> None:
        if not self._has_noted:
            self._has_noted = True
            note(FORMULA_NOTE)


def width_of_terminal(file: IO[Any]) -> int | None:
    """None for a pipe or a file."""
    return shutil.get_terminal_size().columns if file.isatty() else None


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else printable(value).replace("\n", "\\n").replace("\t", "\\t")
    return "NULL" if value is None else f"x'{value.hex()}'" if isinstance(value, bytes) else repr(value)


def as_table(names: Sequence[str], batches: Batches, terminal_width: int | None) -> Iterator[str]:
    """The first batch sets the widths. No value is cut: rows too wide for the terminal get a line for each column."""
    batches, titles = iter(batches), [_cell(name) for name in names]
    first = next(batches, ())
    layout = Layout(names, first, _cell)
    widths = layout.widths
    if terminal_width and first and len(names) > 1 and sum(widths) + 2 * (len(widths) - 1) > terminal_width:
        yield from _as_records(titles, chain([first], batches))
        return
    rules = ["-" * min(width, terminal_width or width) for width in widths]
    yield f"{layout.line(titles)}\n{layout.line(rules)}\n"
    for batch in chain([first], batches):
        yield "".join(f"{layout.line(row)}\n" for row in batch)


def _as_records(titles: Sequence[str], batches: Batches) -> Iterator[str]:
    width = max(map(width_of, titles))
    for number, row in enumerate(chain.from_iterable(batches), 1):
        lines = (f"{pad(title, width)}  {_cell(value)}\n" for title, value in zip(titles, row, strict=True))
        yield f"-- row {number}\n" + "".join(lines)
