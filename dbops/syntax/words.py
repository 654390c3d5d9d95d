"""A statement as a list of words, cut as SQLite cuts it."""

import re
from typing import NamedTuple

from dbops.model.schema import fold
from dbops.syntax.text import COMMENT, LETTER, PARAMETER, QUOTED, unquote

_DIGITS = "[0-9][0-9_]*+"
_TOKEN = re.compile(
    rf"(?P<blank>[ \t\n\r\f\ufeff]+|{COMMENT})"
    rf"|(?P<literal>[xX]'[^']*'|0[xX][0-9a-fA-F_]+|(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?)"
    rf"|(?P<quoted>{QUOTED})|(?P<parameter>{PARAMETER})|(?P<bare>{LETTER}+)"
    r"|(?P<sign>->>|->|\|\||<<|>>|<>|[<>=!]=|.)",
    re.DOTALL,
)


class Word(NamedTuple):
    text: str
    key: str  # In lower case and with any quotes, so that only a bare word equals a keyword.
    kind: str  # literal, quoted (a string too), parameter, bare or sign
    start: int
    depth: int  # How many parentheses are around it. A parenthesis is outside its own pair.

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def name(self) -> str:
        """Without its quotes."""
        return unquote(self.text) if self.kind == "quoted" else self.text


def split_words(sql: str) -> list[Word]:
    """Without blanks, comments, and semicolons at either end."""
    words: list[Word] = []
    depth = 0
    for match in _TOKEN.finditer(sql):
        text, kind = match[0], match.lastgroup or ""
        if kind != "blank" and (words or text != ";"):
            depth -= text == ")"
            words.append(Word(text, fold(text), kind, match.start(), depth))
            depth += text == "("
    while words and words[-1].text == ";":
        words.pop()
    return words


def find_phrase(words: list[Word], *keys: str) -> int | None:
    """Where these keywords first stand in a row."""
    for position, word in enumerate(words):
        if word.key == keys[0] and tuple([word.key for word in words[position : position + len(keys)]]) == keys:
            return position
    return None
