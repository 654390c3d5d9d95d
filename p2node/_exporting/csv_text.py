"""A result as CSV that `p2node load` reads back exactly."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from p2node._loading.quoting import FORMULA, MIXED_ROWS, NULL_ROW, heading_needs_quotes, needs_quotes

FORMULA_NOTE = "text that a spreadsheet would run as a formula has an apostrophe before it. --raw leaves it out."
_NULL_AS_EMPTY = {"None": ""}


def as_csv(
    names: Sequence[str],
    batches: Iterable[Sequence[Sequence[Any]]],
    *,
    separator: str = ",",
    raw: bool = False,
    on_formula: Callable[[], None] = lambda: None,
) -> Iterator[str]:
    """Unless `raw`, text that a spreadsheet would run gets an apostrophe, and the first such calls `on_formula`."""
    has_guarded = False

    def guarded(text: str) -> str:
        nonlocal has_guarded
        if raw or not FORMULA.match(text):
            return text
        if not has_guarded:
            has_guarded = True
            on_formula()
        return "'" + text

    yield separator.join(_quoted(name) if heading_needs_quotes(name) else name for name in map(guarded, names)) + "\n"
    columns, blank = [_Column(name, guarded) for name in names], separator * (len(names) - 1)
    for batch in filter(None, batches):
        cells = [column.cells(values) for column, values in zip(columns, zip(*batch, strict=True), strict=True)]
        lines = map(separator.join, zip(*cells, strict=True))
        yield "\n".join([NULL_ROW + blank if line == blank else line for line in lines]) + "\n"


class _Column:
    def __init__(self, name: str, guarded: Callable[[str], str]) -> None:
        self._name, self._guarded = name.strip(), guarded
        self._rows = 0
        self._has_numbers = False  # Then all its text is quoted, or a column of numbers would refuse it.

    def cells(self, values: Sequence[Any]) -> Iterable[str]:
        kinds, ahead = set(map(type, values)), values[: max(MIXED_ROWS - self._rows, 0)]
        self._rows += len(values)
        self._has_numbers |= any(isinstance(value, int | float) for value in ahead)
        if kinds <= {str, type(None)}:
            return map({value: self._cell(value) for value in set(values)}.__getitem__, values)
        if kinds <= {int, float, type(None)}:
            self._has_numbers = True
            texts = list(map(repr, values))
            return map(_NULL_AS_EMPTY.get, texts, texts)
        return list(map(self._cell, values))

    def _cell(self, value: Any) -> str:
        if isinstance(value, str):
            text = self._guarded(value)
            return _quoted(text) if self._has_numbers or needs_quotes(text, self._name) else text
        if isinstance(value, int | float):
            self._has_numbers = True
            return repr(value)
        return "" if value is None else "\\x" + value.hex()


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
