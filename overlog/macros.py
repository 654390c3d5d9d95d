"""Macros, expanded token by token so that errors still point at the line that the author wrote."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from elements.values import show, to_value
from overlog.errors import File, Position, RuleError
from overlog.tokens import Token, tokenize

_MAX_DEPTH = 50
_MAX_EXPANDED_TOKENS = 500_000
_MAX_INNER_USES = 5000  # Of macros within one macro.


class _Macro(NamedTuple):
    parameters: tuple[str, ...] | None
    body: Sequence[Token]
    position: Position | None = None  # None for -D.

    @property
    def meaning(self) -> object:
        return self.parameters, [token.text for token in self.body]


def _is_word(token: Token) -> bool:
    return token.kind in ("NAME", "VARIABLE")


def _defined_as(name: str, value: object) -> list[Token]:
    """The tokens of a -D value. Text that is not a literal or a list of them is a string."""
    try:
        text = value if isinstance(value, str) else "infinity" if value == math.inf else show(to_value(value))
    except TypeError as error:
        raise RuleError(None, f"cannot define {name}: {error}") from None
    file = File(f"-D {name}", text)
    try:
        tokens = tokenize(file)
    except RuleError:
        tokens = []
    kinds = [token.kind for token in tokens]
    is_list = kinds[:1] == ["["] and kinds[-1] == "]" and set(kinds) <= {"[", "]", ",", "-", "LITERAL"}
    is_whole = "".join(token.text for token in tokens).replace(" ", "") == text.replace(" ", "")  # No "comment" in it.
    is_literal = kinds in (["LITERAL"], ["-", "LITERAL"]) or text == "infinity"
    if not isinstance(value, str) or (is_whole and (is_literal or is_list)):
        return tokens
    if re.fullmatch(r'\[[^]["]+]', text):  # A shell takes the quotes out of ["a","b"].
        start = Position(file, 1, 1)
        items = [[*_defined_as(name, item.strip()), Token(",", ",", start)] for item in text[1:-1].split(",")]
        return [Token("[", "[", start), *[token for item in items for token in item][:-1], Token("]", "]", start)]
    return [Token("LITERAL", show(text), Position(file, 1, 1), text)]


class Macros:
    def __init__(self, defines: Mapping[str, object]) -> None:
        self._macros = {name: _Macro(None, _defined_as(name, value)) for name, value in defines.items()}
        self._produced = self._inner_uses = 0

    def __contains__(self, name: str) -> bool:
        return name in self._macros

    def __iter__(self) -> Iterator[str]:
        return iter(self._macros)

    def body(self, name: str) -> list[Token] | None:
        return self.expand(self._macros[name].body, (name,)) if name in self._macros else None

    def define(self, directive: Token, line: Sequence[Token]) -> Position | None:
        """Return the place of an earlier #define that wins over this one and differs from it."""
        if not line or not _is_word(line[0]):
            raise RuleError(directive.position, "#define needs a name")
        name, body, parameters = line[0], line[1:], None
        if body and body[0].kind == "(" and body[0].position.column == name.position.column + len(name.text):
            arguments, end = self._arguments(name, line, 1)
            if not all(len(argument) == 1 and _is_word(argument[0]) for argument in arguments):
                raise RuleError(name.position, f"the parameters of {name.text} must be names")
            parameters, body = tuple(argument[0].text for argument in arguments), line[end:]
        macro = _Macro(parameters, body, name.position)
        first = self._macros.setdefault(name.text, macro)
        return first.position if first.meaning != macro.meaning else None

    def expand(self, tokens: Sequence[Token], within: tuple[str, ...] = ()) -> list[Token]:
        result: list[Token] = []
        place = 0
        while place < len(tokens):
            token = tokens[place]
            place += 1
            macro = self._macros.get(token.text) if _is_word(token) else None
            if macro is None:
                result.append(token)
                continue
            if token.text in within:
                raise RuleError(
                    token.position, f"the macro {token.text} is a cycle: {' -> '.join((*within, token.text))}"
                )
            values: dict[str, list[Token]] = {}
            if len(within) > _MAX_DEPTH:
                raise RuleError(token.position, f"macros are nested over the limit of {_MAX_DEPTH} deep")
            self._inner_uses = self._inner_uses + 1 if within else 0
            if self._inner_uses > _MAX_INNER_USES:
                raise RuleError(token.position, f"a macro uses others over the limit of {_MAX_INNER_USES} times")
            if macro.parameters is not None:
                arguments, place = self._arguments(token, tokens, place)
                if len(arguments) != len(macro.parameters):
                    raise RuleError(token.position, f"the macro {token.text} takes {len(macro.parameters)} arguments")
                expanded = [self.expand(argument, (*within, "")) for argument in arguments]
                values = dict(zip(macro.parameters, expanded, strict=True))
            body = [new for old in macro.body for new in values.get(old.text, [old._replace(position=token.position)])]
            self._produced += len(body) + 1
            if self._produced > _MAX_EXPANDED_TOKENS:
                raise RuleError(token.position, f"macros expand to over the limit of {_MAX_EXPANDED_TOKENS} tokens")
            result += self.expand(body, (*within, token.text))
        return result

    @staticmethod
    def _arguments(name: Token, tokens: Sequence[Token], start: int) -> tuple[list[list[Token]], int]:
        """The arguments in the parentheses at `start`, and the place after them."""
        arguments: list[list[Token]] = [[]]
        depth = 0
        if start < len(tokens) and tokens[start].kind == "(":
            for place in range(start + 1, len(tokens)):
                kind = tokens[place].kind
                depth += (kind in ("(", "[", "{")) - (kind in (")", "]", "}"))
                if depth < 0:
                    return arguments if arguments != [[]] else [], place + 1
                if kind == "," and not depth:
                    arguments.append([])
                else:
                    arguments[-1].append(tokens[place])
        raise RuleError(name.position, f"the macro {name.text} needs its arguments in parentheses")
