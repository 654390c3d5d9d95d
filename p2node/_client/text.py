"""What a client must know about SQL text: where statements end, what kind each is, and its parameters' names."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

_LETTER = r"[^\x00-#%-/:-@\[-^`{-\x7f]"  # To SQLite, all that is not ASCII is a letter.
_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
_QUOTED = r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?"""
_PARAMETER = rf"\?[0-9]+|[:@$](?:{_LETTER}|::)+(?:\([^\s)]*\))?"
_BLANKS = re.compile(rf"(?:[\s\ufeff;]|{_COMMENT})*+", re.DOTALL)
_FIRST_WORD = re.compile(rf"{_BLANKS.pattern}([A-Za-z]*)", re.DOTALL)
_WORDS = re.compile(rf"{_COMMENT}|{_QUOTED}|({_PARAMETER})|({_LETTER}+)", re.DOTALL)
_MARKS = re.compile(r"""[;'"`\[]|--|/\*""")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "[": "]", "--": "\n", "/*": "*/"}
_VERBS = {"BEGIN": "BEGIN", "COMMIT": "COMMIT", "END": "COMMIT", "ROLLBACK": "ROLLBACK"}
_VERBS |= dict.fromkeys(("INSERT", "UPDATE", "DELETE", "REPLACE"), "WRITE")


def _first_word(sql: str) -> str:
    match = _FIRST_WORD.match(sql)
    return match[1].upper() if match else ""


def verb_of(sql: str) -> str:
    """What it means to a transaction: BEGIN, COMMIT, ROLLBACK, WRITE if it changes rows, or else nothing."""
    first = _first_word(sql)
    if first == "WITH":
        return "WRITE" if may_write(sql) else ""
    if first == "ROLLBACK" and any(word.upper() == "TO" for _, word in _WORDS.findall(sql)):
        return ""  # To a savepoint, which ends nothing.
    return _VERBS.get(first, "")


def may_write(sql: str) -> bool:
    """False only if running it twice is sure to be harmless."""
    first = _first_word(sql)
    if first in ("WITH", "EXPLAIN"):
        words = {word.upper() for _, word in _WORDS.findall(sql)}
        is_run = first == "WITH" or "ANALYZE" in words
        return is_run and not words.isdisjoint(("INTO", "UPDATE", "DELETE"))
    return first not in ("SELECT", "VALUES", "PRAGMA")


@lru_cache(128)
def parameter_names(sql: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name[1:] for name, _ in _WORDS.findall(sql) if name))


def has_parameters(sql: str) -> bool:
    return bool(parameter_names(sql)) or "?" in _WORDS.sub("", sql)


def is_blank(sql: str) -> bool:
    return bool(_BLANKS.fullmatch(sql))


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
        return self._closer in ("", "\n") and is_blank("".join(self._parts))

    def feed(self, lines: str) -> Iterator[tuple[int, str]]:
        """Take whole lines, and yield each statement that they complete, with the number of its first line."""
        from sqlite3 import complete_statement

        start = at = 0
        while True:
            if self._closer:
                if (at := lines.find(self._closer, at)) < 0:
                    break
                at, self._closer = at + len(self._closer), ""
            if not (mark := _MARKS.search(lines, at)):
                break
            at, self._closer = mark.end(), _CLOSERS.get(mark[0], "")
            if mark[0] == ";":
                self._parts.append(lines[start:at])
                start = at
                # A trigger's body has semicolons of its own.
                if complete_statement("".join(self._parts).replace("\0", " ").encode(errors="replace").decode()):
                    yield from self.finish()
        self._parts.append(lines[start:])

    def finish(self) -> Iterator[tuple[int, str]]:
        """Yield what is left, since the last statement needs no semicolon."""
        text, first_line = "".join(self._parts), self._first_line
        self._parts, self._closer = [], ""
        self._first_line += text.count("\n")
        blanks = _BLANKS.match(text)
        if blanks and blanks.end() < len(text):
            yield first_line + blanks[0].count("\n"), text[blanks.end() :]


def _is_command(line: str, splitter: Splitter) -> bool:
    return line.lstrip().startswith(".") and splitter.is_between_statements


def steps_in(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Statements and dot commands, each with the number of its first line."""
    splitter = Splitter()
    for number, line in enumerate(lines, 1):
        if _is_command(line, splitter):
            splitter.skip_line()
            yield number, line.strip()
        else:
            yield from splitter.feed(line)
    yield from splitter.finish()


def is_complete(text: str) -> bool:
    """Whether the text ends between two statements or dot commands."""
    splitter = Splitter()
    for line in text.splitlines(keepends=True):
        if not _is_command(line, splitter):
            list(splitter.feed(line))
    return splitter.is_between_statements


def split(script: str) -> list[str]:
    splitter = Splitter()
    return [sql for _, sql in [*splitter.feed(script), *splitter.finish()]]
