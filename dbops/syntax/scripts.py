"""Cuts a script into its statements and dot commands."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, count

from dbops.syntax.words import CLOSERS, first_word, outline_of

_MARKS = re.compile("|".join(map(re.escape, [";", *CLOSERS])))
_TRIGGER = r"(explain (query plan )?)?create (temp |temporary )?trigger "


class Splitter:
    """Cuts a script into statements as its lines arrive, reading each character once."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._closer = ""  # What ends the quote or comment that is open.
        self._first_line = 1

    def skip_line(self) -> None:
        self._parts.append("\n")

    @property
    def is_between_statements(self) -> bool:
        return self._closer in ("", "\n") and not first_word("".join(self._parts))[1]

    def feed(self, lines: str) -> Iterator[tuple[int, str]]:
        """Take whole lines, and yield each statement that they complete, with the number of its first line."""
        start = at = 0
        while True:
            if self._closer:
                if (at := lines.find(self._closer, at)) < 0:
                    break
                at, self._closer = at + len(self._closer), ""
            if not (mark := _MARKS.search(lines, at)):
                break
            at, self._closer = mark.end(), CLOSERS.get(mark[0], "")
            if mark[0] == ";":
                self._parts.append(lines[start:at])
                start = at
                if _is_whole("".join(self._parts)):
                    yield from self.finish()
        self._parts.append(lines[start:])

    def finish(self) -> Iterator[tuple[int, str]]:
        """Yield what is left, since the last statement needs no semicolon."""
        text, first_line = "".join(self._parts), self._first_line
        self._parts, self._closer = [], ""
        self._first_line += text.count("\n")
        start, verb = first_word(text)
        if verb:
            yield first_line + text.count("\n", 0, start), text[start:]


def _is_whole(text: str) -> bool:
    """For one that ends in a semicolon. A trigger's body has semicolons of its own, and ends in `; END;`."""
    if first_word(text)[1] not in ("CREATE", "EXPLAIN") or "trigger" not in text.lower():
        return True
    outline = outline_of(text).lstrip("; ")
    return not re.match(_TRIGGER, outline) or outline.endswith("; end ;")


def _is_command(line: str, splitter: Splitter) -> bool:
    return line.lstrip().startswith(".") and splitter.is_between_statements


def steps_in(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return chain.from_iterable(steps_by_block([lines]))


def steps_by_block(blocks: Iterable[Iterable[str]]) -> Iterator[list[tuple[int, str]]]:
    """The statements and dot commands that each block of lines completes, each with the number of its first line."""
    splitter, numbers = Splitter(), count(1)
    for lines in blocks:
        steps = []
        for line, number in zip(lines, numbers, strict=False):
            if _is_command(line, splitter):
                splitter.skip_line()
                steps.append((number, line.strip()))
            else:
                steps += splitter.feed(line)
        yield steps
    yield list(splitter.finish())


def is_complete(text: str) -> bool:
    """Whether the text ends between two statements or dot commands."""
    splitter = Splitter()
    for line in text.splitlines(keepends=True):
        if not _is_command(line, splitter):
            list(splitter.feed(line))
    return splitter.is_between_statements


def statements_in(script: str) -> list[tuple[int, str]]:
    """Each with the number of its first line."""
    splitter = Splitter()
    return [*splitter.feed(script), *splitter.finish()]


def split(script: str) -> list[str]:
    return [sql for _, sql in statements_in(script)]
