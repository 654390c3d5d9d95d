"""Keeps a watched query's result, and shows it as a table."""

import heapq
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, repeat, takewhile
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dbops.syntax.words import find_phrase, split_words
from p2node._cli.results import as_table
from p2node._client.statement import SqlRow
from p2node._client.subscription import Change
from p2node._terminal import counted

_RANKS = {type(None): 0, int: 1, float: 1, str: 2, bytes: 3}  # SQLite's order.
_OTHER_LINES = 4  # The titles, their underline, the count, and the cursor's.


@dataclass
class _Descending:
    key: tuple[Any, ...]

    def __lt__(self, other: "_Descending") -> bool:
        return other.key < self.key


def order_of(query: str, names: Sequence[str]) -> list[tuple[int, bool]]:
    """The first terms of ORDER BY, as far as they name result columns: each one's place, and whether it descends."""
    words = [word for word in split_words(query) if not word.depth]
    start = find_phrase(words, "order", "by")
    if start is None:
        return []
    places = {"".join(name.lower().split()): at for at, name in enumerate(names)}
    places |= {str(at + 1): at for at in range(len(names))}
    clause = takewhile(lambda word: word.key != "limit", words[start + 2 :])
    order = []
    for term in [list(run) for is_comma, run in groupby(clause, lambda word: word.text == ",") if not is_comma]:
        is_descending = term[-1].key == "desc"
        term = term[: -1 if term[-1].key in ("asc", "desc") else None]
        is_column = len(term) == 1 or (len(term) == 3 and term[1].text == ".")
        text = term[-1].name if is_column else query[term[0].start : term[-1].end]
        if (place := places.get("".join(text.lower().split()))) is None:
            break
        order.append((place, is_descending))
    return order


class Result:
    """Without the initial result it holds only net changes, and shows each with its diff."""

    def __init__(self, names: Sequence[str], has_initial: bool, order: Sequence[tuple[int, bool]] = ()) -> None:
        self._names, self._has_initial, self._order = names if has_initial else ("diff", *names), has_initial, order
        self._counts: dict[tuple[Any, ...], int] = {}  # By a key that sorts, and keeps 1 and 1.0 apart.

    def apply(self, change: Change) -> None:
        for diff, row in change:
            key = tuple((_RANKS[type(value)], value, type(value) is float) for value in row)
            if count := self._counts.pop(key, 0) + diff:
                self._counts[key] = count

    def _shown_for(self, key: tuple[Any, ...]) -> Iterator[SqlRow]:
        row, count = tuple(value for _, value, _ in key), self._counts[key]
        return repeat(row, count) if self._has_initial else repeat((count, *row), 1)

    def _place(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        return *(_Descending(key[at][:2]) if descends else key[at][:2] for at, descends in self._order), key

    def text(self, most_rows: int = sys.maxsize) -> str:
        keys = heapq.nsmallest(most_rows, self._counts, self._place if self._order else None)
        rows = list(islice(chain.from_iterable(map(self._shown_for, keys)), most_rows))
        total = sum(self._counts.values()) if self._has_initial else len(self._counts)
        part = f"the first {len(rows):,} of " if len(rows) < total else ""
        return "".join(as_table(self._names, [rows], None)) + f"({part}{counted(total, 'row')})"


def show_table(query: str, names: Sequence[str], changes: Iterator[Change], has_initial: bool) -> None:
    result, console = Result(names, has_initial, order_of(query, names)), Console()
    if sys.stdout.isatty() and console.is_interactive:
        _redraw(result, changes, console)
        return
    for number, change in enumerate(changes):
        if change or not number:
            result.apply(change)
            print(result.text(), end="\n\n", flush=True)


def _redraw(result: Result, changes: Iterator[Change], console: Console) -> None:
    size = None
    # Warnings for the same terminal must go above the table, or it would be drawn over them.
    with Live(console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
        for change in changes:
            if change or size != console.size:
                result.apply(change)
                size = console.size
                text = result.text(max(size.height - _OTHER_LINES, 1))
                live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
