"""A statement as a list of words, for the little that must be known of its text besides what SQLite tells."""

import re
from typing import NamedTuple

from dbops.sql.schema import fold

_TOKEN = re.compile(
    r"""(?P<blank> [ \t\n\r\f]+ | --[^\n]* | /\*.*?(?:\*/|\Z) )
      | '[^']*(?:''[^']*)*' | "[^"]*(?:""[^"]*)*" | `[^`]*(?:``[^`]*)*` | \[[^\]]*\]
      | [\w$\x80-\U0010ffff]+ | .""",
    re.VERBOSE | re.DOTALL,
)


class Word(NamedTuple):
    text: str
    key: str  # In lower case and with any quotes, so that only a bare word equals a keyword.
    start: int
    depth: int  # How many parentheses are around it. A parenthesis is outside its own pair.

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def name(self) -> str:
        """Without its quotes."""
        mark = self.text[0]
        if len(self.text) < 2 or mark not in "'\"`[":
            return self.text
        return self.text[1:-1] if mark == "[" else self.text[1:-1].replace(mark * 2, mark)


def split_words(sql: str) -> list[Word]:
    """Without blanks, comments, and semicolons at either end."""
    words: list[Word] = []
    depth = 0
    for match in _TOKEN.finditer(sql):
        text = match[0]
        if not match.lastgroup and (words or text != ";"):
            depth -= text == ")"
            words.append(Word(text, fold(text), match.start(), depth))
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
