"""Says what the parser expected, and how habits from other languages are spelt here."""

from collections.abc import Sequence
from itertools import pairwise

from overlog.errors import RuleError
from overlog.tokens import Token, bad_token

NEGATION_HINT = "To test that a table has no such row, write notin before it."
BRACES_HINT = "Fields by name go in braces: name{@N, Field: Value}."
LINK_HINT = "A link relation needs no # here: drop it."
QUERY_HINT = "To see a relation's tuples, write watch(name)."
_MEMBER_HINT = "`in` takes an interval such as (A, B]. For a list, use f_member(List, X) or `for X in List`."
_NOTIN_HINT = "notin is a term of its own. Write a comma for and, and a rule for each case for or."
_CONNECTIVES = {"and": "Write && between conditions, or a comma between terms.", "or": "Write || between conditions."}


def _open_brackets(tokens: Sequence[Token]) -> list[int]:
    places: list[int] = []
    for place, token in enumerate(tokens):
        if token.kind in ("(", "[", "{"):
            places.append(place)
        elif token.kind in (")", "]", "}"):
            del places[-1:]
    return places


def _is_after_notin(before: Sequence[Token]) -> bool:
    """Whether these end with `notin name(...)`."""
    opened = _open_brackets(before[:-1])
    return before[-1].kind == ")" and bool(opened) and before[max(opened[-1] - 2, 0)].text == "notin"


def _foreign(before: Sequence[Token], found: Token) -> str | None:
    last = before[-1]
    if last.text.lower() == "not":
        is_atom = found.kind == "NAME" and not found.text.startswith("f_")
        return NEGATION_HINT if is_atom else "Write ! before a condition, or notin before a table."
    if found.text == "notin" or (found.kind in ("&&", "||") and _is_after_notin(before)):
        return _NOTIN_HINT
    if found.text.lower() in _CONNECTIVES:
        return _CONNECTIVES[found.text.lower()]
    if found.kind == "CHANGE" and last.kind != "NAME":
        return LINK_HINT
    if before[0].text == "Query" and len(before) == 1:
        return QUERY_HINT
    if last.text == "in" and len(before) > 1 and before[-2].kind != "NAME":
        return _MEMBER_HINT
    if found.kind in (",", "]", ")") and any(before[place - 1].text == "in" for place in _open_brackets(before)[-1:]):
        return _MEMBER_HINT
    return None


def _in_fields(tokens: Sequence[Token], place: int) -> str | None:
    opened = _open_brackets(tokens[:place])
    bracket, last, found = tokens[opened[-1]].kind if opened else "", tokens[place - 1], tokens[place]
    if bracket == "{" and (last.kind in ("{", ",") or found.kind in ("=", ":=", ":")):
        return "In braces, write @N for the location, and Field: Value or a bare Field for each of the others."
    if bracket == "(" and last.kind == ":" and tokens[place - 3].kind in ("(", ","):
        return BRACES_HINT
    if found.kind in ("*", "NAME") and any(a.kind == ">" and b.text == "of" for a, b in pairwise(tokens[place - 2 :])):
        return "An aggregate's terms go in parentheses: X := count<*> of (terms)."
    return None


def _expected(before: Sequence[Token], found: Token) -> str:
    if before[-1].kind not in ("NAME", "VARIABLE", "LITERAL", ")", "]", "}", ">", "FIELD"):
        return "Expected a value or an atom."
    if _open_brackets(before):
        return "Expected ',' or a closing bracket."
    if before[-1].kind == "VARIABLE" and found.kind == "(":
        return "A relation's name starts with a small letter."
    marks = "',' or '.'" if any(token.kind == ":-" for token in before) else "':-' or '.'"
    if found.position.line > before[-1].position.line:
        return f"Is {marks} missing at the end of line {before[-1].position.line}?"
    return f"Expected {marks}."


def syntax_error(tokens: Sequence[Token], place: int) -> RuleError:
    before, token = tokens[:place], tokens[place]
    if token.kind == "BAD":
        return bad_token(token)
    cause = "the file ends within a statement" if token.kind == "END" else f"unexpected {token.text[:40]}"
    hint = "A statement starts with a name."
    if before:
        hint = _foreign(before, token) or _in_fields(tokens, place) or _expected(before, token)
    return RuleError(token.position, f"syntax error: {cause}", hint)
