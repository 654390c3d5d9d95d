"""The one lexer: it cuts a text as SQLite does. Where only some words matter, it skips the rest quickly."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dbops.model.names import fold, unquote

_LETTER = r"[^\x00-#%-/:-@\[-^`{-\x7f]"  # To SQLite, all that is not ASCII is a letter.
_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
_QUOTED = r"""(?:'[^']*')+|(?:"[^"]*")+|(?:`[^`]*`)+|\[[^\]]*\]"""
_PARAMETER = rf"\?[0-9]*|[:@$](?:{_LETTER}|::)+(?:\([^\s)]*\))?"
CLOSERS = {"'": "'", '"': '"', "`": "`", "[": "]", "--": "\n", "/*": "*/"}  # Of each quote and comment.

_FIRST_WORD = re.compile(rf"(?:[\s\ufeff;]|{_COMMENT})*+([A-Za-z]+|.?)", re.DOTALL)
# These are compiled on first use, since most clients need none of them.
_NAMES = rf"(?s){_COMMENT}|{_PARAMETER}|({_QUOTED}|{_LETTER}+)"
_MARKERS = rf"(?s){_COMMENT}|{_QUOTED}|({_PARAMETER})|{_LETTER}+"
_DIGITS = "[0-9][0-9_]*+"
_TOKEN = (
    rf"(?s)(?P<blank>[ \t\n\r\f\ufeff]+|{_COMMENT})"
    rf"|(?P<literal>[xX]'[^']*'|0[xX][0-9a-fA-F_]+|(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?)"
    rf"|(?P<quoted>{_QUOTED})|(?P<parameter>{_PARAMETER})|(?P<bare>{_LETTER}+)"
    r"|(?P<sign>->>|->|\|\||<<|>>|<>|[<>=!]=|.)"
)
_STRING = "(?:'[^']*+')++"
# As SQLite's shell dumps a text with control characters.
_ESCAPED = (
    rf"unistr\({_STRING}\)|replace\((?:replace\({_STRING},'[^']*',char\(13\)\)|{_STRING}),'[^']*',char\(1[03]\)\)"
)
_NUMBER = r"(?:(?<![\w)])-)?(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+"
_VALUE = (
    rf"(?!(?i:'now'|'subsec)){_STRING}|(?:{_NUMBER}|(?i:null))(?!{_LETTER})|[xX]'(?:[0-9a-fA-F]{{2}})*+'|{_ESCAPED}"
)
_UP_TO_VALUE = rf"(?s)((?:(?!{_VALUE})(?:{_LETTER}++|{_COMMENT}|{_QUOTED}|.))*+)({_VALUE}|\Z)"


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
    for match in re.finditer(_TOKEN, sql):
        text, kind = match[0], match.lastgroup or ""
        if kind != "blank" and (words or text != ";"):
            depth -= text == ")"
            words.append(Word(text, fold(text), kind, match.start(), depth))
            depth += text == "("
    while words and words[-1].text == ";":
        words.pop()
    return words


def first_word(text: str) -> tuple[int, str]:
    """Where the statement starts, and that word in capitals. It is empty if there is no statement."""
    match = _FIRST_WORD.match(text)
    assert match
    return match.start(1), match[1].upper()


def outline_of(sql: str) -> str:
    """Its bare words, folded, and its signs, with ? for each other word and one blank between them."""
    return " ".join([bare or sign or "?" for blank, _, _, _, bare, sign in re.findall(_TOKEN, fold(sql)) if not blank])


def names_in(sql: str) -> list[str]:
    """All that could be a name, folded. That includes strings, which SQLite takes for names in some places."""
    return [unquote(name) for name in re.findall(_NAMES, fold(sql)) if name]


def markers_in(sql: str) -> list[tuple[int, str]]:
    """Where each parameter starts, and how it is written."""
    if not any(sign in sql for sign in "?:@$"):
        return []
    return [(match.start(), match[1]) for match in re.finditer(_MARKERS, sql) if match[1]]


def cut_at_values(sql: str) -> list[tuple[str, str]]:
    """Pairs of the text up to a plain literal and that literal, which is empty at the end.

    A number has its minus sign. The strings that stand for the clock's time are not among them.
    """
    return re.findall(_UP_TO_VALUE, sql)


def find_phrase(words: Sequence[Word], *keys: str) -> int | None:
    """Where these keywords first stand in a row."""
    for position, word in enumerate(words):
        if word.key == keys[0] and tuple([word.key for word in words[position : position + len(keys)]]) == keys:
            return position
    return None
