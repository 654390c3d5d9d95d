"""Splits text into tokens."""

import re
from typing import NamedTuple

from elements.codec import MAX_INTEGER_BITS
from elements.values import ID, Value
from overlog.errors import File, Position, RuleError


class Token(NamedTuple):
    kind: str  # NAME, VARIABLE, LITERAL, CHANGE, DIRECTIVE, NEWLINE, or the punctuation itself.
    text: str
    position: Position
    value: Value = None


_TOKEN = re.compile(
    r"""
    (?P<blank> (?:[^\S\n]|[\ufeff\u200b\x1a])+ | \\[ \t]*\n | //[^\n]* | %%[^\n]* | /\*.*?\*/ )
  | (?P<NEWLINE> \n )
  | (?P<string> b?"(?:[^"\\\n]|\\[^\n])*" )
  | (?P<float> [0-9]+\.[0-9]+(?:[eE][-+]?[0-9]+)? | [0-9]+[eE][-+]?[0-9]+ )
  | (?P<integer> (?:0[xX][0-9a-fA-F]+|[0-9]+)(?:I|[uU]?[lL]{0,2})(?!\w) )
  | (?P<word> [A-Za-z_][A-Za-z0-9_]*(?:::[a-z][A-Za-z0-9_]*)? )
  | (?P<hash> \#[ \t]*[a-z]+ )
  | (?P<unclosed> /\* | " )
  | (?P<punctuation> :- | := | == | != | <> | <= | >= | << | >> | && | \|\| | [-+*/%&|^~!<>=?:.,@()\[\]{}] )
  | (?P<other> \w+ | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-7]{1,3}|.)")
_SIMPLE_ESCAPES = dict(zip("abfnrtv\\'\"?", "\a\b\f\n\r\t\v\\'\"?", strict=True))
_WORDS = {"null": None, "NULL": None, "true": True, "TRUE": True, "false": False, "FALSE": False}


def _string(text: str, position: Position) -> str | bytes:
    def unescape(match: re.Match[str]) -> str:
        escape = match[1]
        if escape in _SIMPLE_ESCAPES:
            return _SIMPLE_ESCAPES[escape]
        try:
            return chr(int(escape[1:], 16) if escape[0] in "xuU" else int(escape, 8))
        except (ValueError, OverflowError):
            raise RuleError(
                position, f"unknown escape {match[0]!r} in a string", "Write a backslash as \\\\."
            ) from None

    if text[0] == '"':
        return _ESCAPE.sub(unescape, text[1:-1])
    try:
        return _ESCAPE.sub(unescape, text[2:-1]).encode("latin-1")
    except UnicodeEncodeError:
        raise RuleError(position, "a bytes literal holds only characters up to \\xff") from None


def _integer(text: str, position: Position) -> int:
    digits = text.rstrip("IuUlL")
    if len(digits) > MAX_INTEGER_BITS // 4:
        raise RuleError(position, f"this integer is over the limit of {MAX_INTEGER_BITS // 4} digits")
    value = int(digits, 16 if digits[:2].lower() == "0x" else 10)
    return ID(value) if text.endswith("I") else value


def _token(kind: str, text: str, position: Position, starts_line: bool) -> Token:
    match kind:
        case "string":
            return Token("LITERAL", text, position, _string(text, position))
        case "float":
            return Token("LITERAL", text, position, float(text))
        case "integer":
            return Token("LITERAL", text, position, _integer(text, position))
        case "word" if text in _WORDS:
            return Token("LITERAL", text, position, _WORDS[text])
        case "word":
            return Token("NAME" if text[0].islower() else "VARIABLE", text, position)
        case "hash":
            return Token("DIRECTIVE" if starts_line else "CHANGE", text, position, text[1:].strip())
        case "punctuation":
            return Token(text, text, position)
        case "NEWLINE":
            return Token(kind, text, position)
    return Token("BAD", text, position)  # An error only if it is not in a part that #ifdef leaves out.


def bad_token(token: Token) -> RuleError:
    if isinstance(token.value, RuleError):
        return token.value
    if token.text in ("/*", '"'):
        return RuleError(token.position, f"this {'comment' if token.text == '/*' else 'string'} is never closed")
    hint = 'Strings take straight double quotes: "text".' if token.text in "'\u2018\u2019\u201c\u201d" else None
    return RuleError(token.position, f"unexpected {token.text[:40]!r}", hint)


def tokenize(file: File) -> list[Token]:
    tokens: list[Token] = []
    line, line_start = 1, 0
    for match in _TOKEN.finditer(file.text):
        kind, text = match.lastgroup or "", match[0]
        if kind != "blank":
            position = Position(file, line, match.start() - line_start + 1)
            try:
                tokens.append(_token(kind, text, position, not tokens or tokens[-1].kind == "NEWLINE"))
            except RuleError as error:
                tokens.append(Token("BAD", text, position, error))
            if text == "/*":
                raise bad_token(tokens[-1])
        if "\n" in text:
            line += text.count("\n")
            line_start = match.start() + text.rindex("\n") + 1
    return tokens
