"""Reads `table`, `event`, `tuple`, `record` and `enum` statements. None of these words is reserved."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from elements.expressions import NODE_CONSTANTS
from elements.suggestions import did_you_mean, similar
from overlog.errors import File, RuleError
from overlog.syntax import Applied, Declaration, FieldDeclaration, Owner
from overlog.tokens import Token, bad_token

_Item = TypeVar("_Item")
_FORMS = {
    "table": "table name(@Node, Field: type) key(Field) lifetime(Seconds) size(Rows) durable owned by other(Field).",
    "event": "event name(@Node, Field: type) serial batched early.",
    "tuple": "tuple name(Field: type, Other).",
    "record": "record name(Field: type, Other).",
    "enum": "enum Name = one | other.",
}
EVENT_OPTIONS = "serial", "batched", "early"
_OPTIONS = {"table": ("key", "keyless", "lifetime", "size", "durable", "deferred", "owned"), "event": EVENT_OPTIONS}


def is_declaration(tokens: Sequence[Token], in_declaring_file: bool = False) -> bool:
    """Otherwise the word is the label of a rule or, in a file that declares nothing, of a fact with a value in it."""
    kinds = [token.kind for token in tokens] if tokens[0].text in _FORMS else []
    if len(kinds) < 4:
        return False
    if tokens[0].text == "enum":
        return kinds[2] == "=" or (kinds[2] == "{" and ":-" not in kinds)
    if kinds[1:3] != ["NAME", "("] or ")" not in kinds:
        return kinds[2] == "{" and ":-" not in kinds
    end = kinds.index(")")
    if kinds[end + 1 :][:1] == ["NAME"] and "(" not in kinds[3:end]:
        return True
    if ":-" in kinds:
        return False
    fields = tokens[3:end]
    has_value = any(token.kind in ("LITERAL", "(") or token.text in (*NODE_CONSTANTS, "infinity") for token in fields)
    return in_declaring_file or (not has_value and (":" in kinds or "[" not in kinds))


def declaring_files(statements: Sequence[Sequence[Token]]) -> set[File]:
    """The files that name fields. Only there can `event start(@Me).` be told from a fact with a label."""
    files: set[File] = set()
    doubtful: list[Sequence[Token]] = []
    for tokens in statements:
        kinds = [token.kind for token in tokens if token.kind != "@"]
        if is_declaration(tokens) and kinds[2:] == ["(", "VARIABLE", ")", "."]:
            doubtful.append(tokens)
        elif is_declaration(tokens) or "{" in kinds:
            files.add(tokens[0].position.file)
    for word, *_, field, _, _ in doubtful:
        if word.position.file not in files:
            hint = f"For a declaration, give the field a type, as in {field.text}: any. For a fact, drop the label."
            raise RuleError(word.position, f"this could be a declaration, or a fact with the label {word.text}", hint)
    return files


def meant_word(word: str) -> str | None:
    """The word of a declaration that this one may be a slip for."""
    return similar(word, _FORMS, 0.75)


class _Reader:
    def __init__(self, tokens: Sequence[Token], parse_call: Callable[[Sequence[Token]], Applied]) -> None:
        self._tokens, self._place, self._parse_call = tokens, 1, parse_call
        self._kind = tokens[0].text

    def _error(self, token: Token, message: str) -> RuleError:
        return RuleError(token.position, message, f"The form is {_FORMS[self._kind]}")

    def _skip(self, kind: str) -> bool:
        found = self._tokens[self._place].kind == kind
        self._place += found
        return found

    def _take(self, *kinds: str) -> Token:
        token = self._tokens[self._place]
        if token.kind == "BAD":
            raise bad_token(token)
        if token.kind not in kinds:
            raise self._error(token, f"syntax error: unexpected {token.text[:40] or 'end of the file'}")
        self._place += 1
        return token

    def _listed(self, read: Callable[[], _Item]) -> tuple[_Item, ...]:
        self._take("(")
        items = [read()]
        while self._take(",", ")").kind == ",":
            items.append(read())
        return tuple(items)

    def _field(self) -> FieldDeclaration:
        is_location, name = self._skip("@"), self._take("VARIABLE")
        if not self._skip(":"):
            return FieldDeclaration(name, is_location)
        depth = 0
        while self._skip("["):
            depth += 1
        type_name = self._take("NAME", "VARIABLE")
        for _ in range(depth):
            self._take("]")
        return FieldDeclaration(name, is_location, type_name, depth)

    def _link(self) -> tuple[Token | None, Token]:
        first = self._take("VARIABLE")
        return (first, self._take("VARIABLE")) if self._skip(":") else (None, first)

    def _owner(self) -> Owner:
        name = self._take("NAME")
        return Owner(name, self._listed(self._link) if self._tokens[self._place].kind == "(" else ())

    def _call(self) -> Applied:
        start, depth = self._place - 1, 1
        self._take("(")
        while depth and self._place < len(self._tokens) - 1:
            kind = self._tokens[self._place].kind
            depth += (kind == "(") - (kind == ")")
            self._place += 1
        call = self._parse_call([*self._tokens[start : self._place], self._tokens[-1]])
        if len(call.parts) != 1:
            raise self._error(self._tokens[start], f"{call.name} takes one number")
        return call

    def _enum(self) -> Declaration:
        name = self._take("NAME", "VARIABLE")
        self._take("=")
        members = [self._take("NAME")]
        while self._take("|", ".").kind == "|":
            members.append(self._take("NAME"))
        return Declaration("enum", name, members=tuple(members))

    def read(self) -> Declaration:
        if self._kind == "enum":
            return self._enum()
        declaration = Declaration(self._kind, self._take("NAME"), self._listed(self._field))
        name, marks = declaration.name, sum(field.is_location for field in declaration.fields)
        if marks != (self._kind in _OPTIONS):
            what = "needs one field marked with @" if self._kind in _OPTIONS else "has no location"
            hint = "A tuple that is only ever a value is declared with `tuple`." if self._kind == "event" else None
            raise RuleError(name.position, f"the {self._kind} {name.text} {what}", hint)
        while not self._skip("."):
            self._option(declaration, self._take("NAME"))
        return declaration

    def _option(self, declaration: Declaration, word: Token) -> None:
        known = _OPTIONS.get(self._kind, ())
        if word.text not in known:
            hint = did_you_mean(word.text, known) or f"Is a full stop missing? The form is {_FORMS[self._kind]}"
            raise RuleError(word.position, f"{word.text} is not an option of the {self._kind}", hint)
        if word.text == "owned":
            if (by := self._take("NAME")).text != "by":
                raise self._error(by, f"syntax error: unexpected {by.text[:40]}")
            declaration.owners.append(self._owner())
            while self._skip(","):
                declaration.owners.append(self._owner())
            return
        if word.text in declaration.options or {"key", "keyless"} <= {word.text, *declaration.options}:
            raise RuleError(word.position, f"{word.text} repeats or contradicts an earlier option")
        declaration.options[word.text] = self._call().parts[0] if word.text in ("lifetime", "size") else None
        if word.text == "key":
            if [token.kind for token in self._tokens[self._place : self._place + 2]] == ["(", ")"]:
                hint = "For one row at each node, name the location. To make every insert a new row, write keyless."
                raise RuleError(word.position, "key needs a field", hint)
            declaration.key += self._listed(lambda: self._take("VARIABLE"))


def parse_declaration(tokens: Sequence[Token], parse_call: Callable[[Sequence[Token]], Applied]) -> Declaration:
    return _Reader(tokens, parse_call).read()
