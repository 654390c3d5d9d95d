"""A result as CSV that `p2node load` reads back exactly."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from p2node._loading.conversion import type_for
from p2node._loading.quoting import FORMULA, NULL_ROW, heading_needs_quotes, needs_guard, needs_quotes

FORMULA_NOTE = "text that a spreadsheet would run as a formula has an apostrophe before it. --raw leaves it out."
_NULL_AS_EMPTY = {"None": ""}


def as_csv(
    names: Sequence[str],
    batches: Iterable[Sequence[Sequence[Any]]],
    *,
    declared: Sequence[str | None] = (),
    separator: str = ",",
    raw: bool = False,
    on_formula: Callable[[], None] = lambda: None,
) -> Iterator[str]:
    """Unless `raw`, text that a spreadsheet would run gets an apostrophe, and the first such calls `on_formula`.

    In a column whose `declared` type is for numbers, all text is in quotes, since the load refuses any other.
    """
    has_guarded = False

    def guarded(text: str, is_for_numbers: bool = False) -> str:
        nonlocal has_guarded
        if not needs_guard(text, is_for_numbers, raw):
            return text
        if not has_guarded and not raw and FORMULA.match(text):
            has_guarded = True
            on_formula()
        return "'" + text

    yield separator.join(_quoted(name) if heading_needs_quotes(name) else name for name in map(guarded, names)) + "\n"

    def cell(value: Any, name: str, is_for_numbers: bool) -> str:
        if isinstance(value, str):
            text = guarded(value, is_for_numbers)
            return _quoted(text) if is_for_numbers or needs_quotes(text, name) else text
        return "" if value is None else repr(value) if isinstance(value, int | float) else "\\x" + value.hex()

    columns = [
        partial(cell, name=name.strip(), is_for_numbers=type_for(declaration or "").is_number)
        for name, declaration in zip_longest(names, declared)
    ]
    blank = separator * (len(names) - 1)
    for batch in filter(None, batches):
        lines = map(separator.join, zip(*map(_cells, columns, zip(*batch, strict=True)), strict=True))
        yield "\n".join([NULL_ROW + blank if line == blank else line for line in lines]) + "\n"


def _cells(cell: Callable[[Any], str], values: Sequence[Any]) -> Iterable[str]:
    """As `cell` of each, with shortcuts for a column of one type."""
    kinds = set(map(type, values))
    if kinds <= {str, type(None)}:
        return map({value: cell(value) for value in set(values)}.__getitem__, values)
    if kinds <= {int, float, type(None)}:
        texts = list(map(repr, values))
        return map(_NULL_AS_EMPTY.get, texts, texts)
    return map(cell, values)


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
