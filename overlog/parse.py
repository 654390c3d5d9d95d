"""From tokens to statements, by the grammar in grammar.lark."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import lark

from elements.aggregates import KINDS
from elements.expressions import (
    NODE_CONSTANTS,
    Compound,
    Constant,
    Expression,
    MakeList,
    NodeConstant,
    Operation,
    Variable,
)
from elements.suggestions import similar
from overlog.conditions import check_conditions
from overlog.errors import Position, RuleError
from overlog.parse_declaration import declaring_files, is_declaration, meant_word, parse_declaration
from overlog.syntax import (
    Aggregated,
    Applied,
    Atom,
    Bind,
    Condition,
    Field,
    Fold,
    Interval,
    Label,
    Loop,
    Statement,
    Symbol,
    Term,
)
from overlog.syntax_errors import QUERY_HINT, syntax_error
from overlog.tokens import Token

_MAX_DEPTH = 64
_MAX_TERMS = 200
_MAX_FOLDS = 8
_CLAIMS = "never", "sometimes", "finally never"
_BEFORE_WHOLE, _AFTER_WHOLE = frozenset([*"(,[{@", ":-", ":="]), frozenset(",)]}.")
_AFTER_FIRST = frozenset([*"({@", "NAME", "VARIABLE", "CHANGE"])  # What may follow a statement's first word.
_AGGREGATE = re.compile(rf"(?:a_)?(?:mk(?=list|set))?({'|'.join(KINDS)})", re.IGNORECASE)


class _Word(lark.Token):
    """What lark passes around: a terminal's name, and our own token as its value."""

    value: Token


class _Located(NamedTuple):
    expression: Expression


def as_atom(applied: Applied, negated: bool = False) -> Atom:
    if len(applied.marks) > 1:
        raise RuleError(applied.position, f"{applied.name} has more than one field marked with @")
    location = applied.marks[0] if applied.marks else None
    return Atom(applied.name, applied.parts, applied.position, location, applied.change, negated, applied.labels)


def _term(parsed: Term | Expression) -> Term:
    if isinstance(parsed, Applied) and not parsed.name.startswith("f_"):
        return as_atom(parsed)
    return Condition(parsed) if isinstance(parsed, Expression) else parsed


def _bare(keyword: Token, names: Sequence[Token]) -> Applied:
    symbols = tuple([Symbol((), name.position, name.text) for name in names])
    return Applied(symbols, keyword.position, keyword.text, (), None)


@lark.v_args(inline=True)
class _Builder(lark.Transformer[_Word, Any]):
    """Runs as the parser reduces, so no depth of nesting makes it recurse."""

    def rule(self, head: dict[str, Any], body: tuple[Term, ...]) -> dict[str, Any]:
        return head | {"body": body}

    def labelled_rule(self, label: _Word, head: dict[str, Any], body: tuple[Term, ...]) -> dict[str, Any]:
        return head | {"body": body, "label": label.value.text}

    def property(self, claim: _Word, name: _Word, body: tuple[Term, ...]) -> dict[str, Any]:
        return {"head": _bare(name.value, ()), "body": body, "claim": claim.value.value}

    def fact(self, head: Applied) -> dict[str, Any]:
        return {"head": head}

    def labelled_fact(self, label: _Word, head: Applied) -> dict[str, Any]:
        if label.value.text == "Query":
            raise RuleError(label.value.position, "there is no Query statement", QUERY_HINT)
        return {"head": head, "label": label.value.text}

    def declaration(self, keyword: _Word, names: Sequence[Token] = ()) -> dict[str, Any]:
        return {"head": _bare(keyword.value, names), "bare": True}

    def names(self, *words: _Word) -> list[Token]:
        return [word.value for word in words]

    def heads(self, first: tuple[Applied, bool], *others: tuple[Applied, bool]) -> dict[str, Any]:
        return {"head": first[0], "delete": first[1], "others": others}

    def head(self, delete: _Word | None, atom: Applied) -> tuple[Applied, bool]:
        return atom, delete is not None

    def body(self, *terms: Term | Expression) -> tuple[Term, ...]:
        return tuple(map(_term, terms))

    def negation(self, _: _Word, atom: Applied) -> Atom:
        return as_atom(atom, negated=True)

    def history(self, negation: _Word | None, _: _Word, atom: Applied) -> Atom:
        return replace(as_atom(atom, negated=negation is not None), ever=True)

    def binding(self, pattern: Expression, value: Expression) -> Bind:
        return Bind(pattern, value)

    def loop(self, _: _Word, pattern: Expression, __: _Word, items: Expression) -> Loop:
        return Loop(pattern, items)

    def atom(self, name: _Word, change: _Word | None, at: _Word | None, fields: Sequence[Any] | None) -> Applied:
        parts = tuple([field.expression if isinstance(field, _Located) else field for field in fields or ()])
        marks = tuple([place for place, field in enumerate(fields or ()) if isinstance(field, _Located)])
        if at is not None:  # P2's first spelling: name@X(X, ...).
            if Variable(at.value.text) not in parts:
                raise RuleError(at.value.position, f"the location {at.value.text} is not a field of {name.value.text}")
            marks += (parts.index(Variable(at.value.text)),)
        return Applied(
            parts, name.value.position, name.value.text, marks, None if change is None else change.value.value
        )

    def fold(self, pattern: Expression, aggregate: Aggregated, _: _Word, body: tuple[Term, ...]) -> Fold:
        return Fold(pattern, aggregate.kind, aggregate.parts[0], body, aggregate.position)

    def named_atom(self, name: _Word, change: _Word | None, fields: Sequence[tuple[Label, Any]] | None) -> Applied:
        applied = self.atom(name, change, None, [value for _, value in fields or ()])
        return replace(applied, labels=tuple([label for label, _ in fields or ()]))

    def bare_field(self, word: _Word) -> tuple[Label, Expression]:
        return word.value.value, self.alone(word)

    def named_field(self, word: _Word, value: Expression) -> tuple[Label, Expression]:
        return word.value, value

    def place_field(self, place: _Located) -> tuple[Label, _Located]:
        return None, place

    def access(self, whole: Expression, word: _Word) -> Field:
        return Field((whole,), word.value.position, word.value.text)

    def fields(self, *fields: Any) -> tuple[Any, ...]:
        return fields

    items = fields

    def located(self, expression: Expression) -> _Located:
        return _Located(expression)

    def typed(self, expression: Expression, _: _Word) -> Expression:
        return expression

    def count_all(self, word: _Word) -> Aggregated:
        if word.value.value != "count":
            raise RuleError(word.value.position, f"{word.value.text} needs a variable; only count takes *")
        return self.aggregate(word, Constant(1))

    def aggregate(self, word: _Word, argument: Expression) -> Aggregated:
        return Aggregated((argument,), word.value.position, word.value.value)

    def located_aggregate(self, word: _Word, argument: Expression) -> _Located:
        return _Located(self.aggregate(word, argument))

    def choice(self, *parts: Expression) -> Operation:
        return Operation(parts, "?:")

    def binary(self, left: Expression, symbol: _Word, right: Expression) -> Operation:
        if isinstance(left, Operation) and left.operator == symbol.value.text and left.operator in ("&&", "||"):
            return Operation((*left.parts, right), left.operator)  # So that a long chain is not a deep one.
        return Operation((left, right), "!=" if symbol.value.text == "<>" else symbol.value.text)

    def interval(self, value: Expression, *rest: Any) -> Interval:
        word, opening, low, _, high, closing = rest
        return Interval((value, low, high), word.value.position, f"in{opening.value.text}{closing.value.text}")

    def unary(self, word: _Word, operand: Expression) -> Expression:
        symbol = word.value.text
        if symbol == "-" and isinstance(operand, Constant) and type(operand.value) in (int, float):
            return Constant(-operand.value)
        return Operation((operand,), {"-": "negate", "+": "number"}.get(symbol, symbol))

    def index(self, container: Expression, position: Expression) -> Operation:
        return Operation((container, position), "index")

    def literal(self, word: _Word) -> Constant:
        return Constant(word.value.value)

    def variable(self, word: _Word) -> Expression:
        token = word.value
        if token.text in NODE_CONSTANTS:
            return NodeConstant(token.text)
        return Variable(f"_#{word.start_pos}" if token.text == "_" else token.text)

    def alone(self, word: _Word) -> Expression:
        token = word.value.value
        return Constant(token.value) if token.kind == "LITERAL" else self.variable(word)

    def symbol(self, word: _Word) -> Expression:
        token = word.value
        return Constant(float("inf")) if token.text == "infinity" else Symbol((), token.position, token.text)

    def make_list(self, items: tuple[Expression, ...] | None) -> Expression:
        return MakeList(items or ())


@cache
def _parser() -> tuple[lark.Lark, dict[str, str]]:
    """The parser, and lark's name for each punctuation mark."""
    grammar = Path(__file__).with_name("grammar.lark").read_text()
    parser = lark.Lark(grammar, parser="lalr", lexer="basic", start="statement", transformer=_Builder())
    return parser, {terminal.pattern.value: terminal.name for terminal in parser.terminals}


def _ends_field(tokens: Sequence[Token], start: int) -> bool:
    """Whether the field that goes on at `start` ends with `>`, as no comparison can."""
    depth = 0
    for place in range(start, len(tokens)):
        kind = tokens[place].kind
        depth += (kind in ("(", "[", "{")) - (kind in (")", "]", "}"))
        if depth < 0 or (kind == "," and not depth):
            return tokens[place - 1].kind == ">"
    return False


def _is_of(tokens: Sequence[Token], place: int) -> bool:
    return [token.text for token in tokens[max(place - 1, 0) : place + 2]] == [">", "of", "("]


def _starts_fold(tokens: Sequence[Token], start: int) -> bool:
    """Whether the term that goes on at `start` has `> of (`."""
    depth = 0
    for place in range(start, len(tokens)):
        kind = tokens[place].kind
        depth += (kind in ("(", "[", "{")) - (kind in (")", "]", "}"))
        if depth < 0 or (not depth and (kind == "," or tokens[place].text == "of")):
            return _is_of(tokens, place)
    return False


def _with_one_arrow(tokens: Sequence[Token]) -> Iterator[Token]:
    """In `C ? 1 :-1` there is a colon and a minus."""
    open_choices = 0
    for token in tokens:
        if token.kind == ":-" and open_choices:
            yield token._replace(kind=":", text=":")
            yield Token("-", "-", token.position._replace(column=token.position.column + 1))
        else:
            yield token
        open_choices = max(0, open_choices + (token.kind == "?") - (token.kind in (":", ":-")))


def _whole_expressions(kinds: Sequence[str]) -> dict[int, str]:
    """The places of the words and atoms that are an expression by themselves, each with its mark."""
    marks: dict[int, str] = {}
    opened: list[int] = []
    is_body = False

    def starts(place: int) -> bool:
        before = kinds[place - 1] if place > 0 else ""
        return before in _BEFORE_WHOLE or (before == ":" and bool(opened) and kinds[opened[-1]] == "{")

    for place, kind in enumerate(kinds):
        if kind in ("VARIABLE", "LITERAL"):
            if opened and kinds[place + 1] in _AFTER_WHOLE and starts(place):
                marks[place] = "ALONE"
        elif kind in ("(", "[", "{"):
            opened.append(place)
        elif kind in (")", "]", "}") and opened:
            name = opened.pop() - 1
            is_atom = kind != "]" and kinds[name] == "NAME"
            if is_atom and (is_body or opened) and kinds[place + 1] in _AFTER_WHOLE and starts(name):
                marks[name] = "WHOLE"
        elif kind == ":-":
            is_body = True
    return marks


def _with_keywords(tokens: Sequence[Token]) -> Iterator[Token]:
    kinds = [token.kind for token in tokens] + ["END"]
    has_fold, marks = False, _whole_expressions(kinds)
    for place, token in enumerate(tokens):
        before, after = kinds[place - 1] if place else "", kinds[place + 1]
        if mark := marks.get(place):
            yield Token(mark, token.text, token.position, token)
        elif token.kind not in ("NAME", "VARIABLE"):
            yield token
        elif after == "<" and ((is_fold := _starts_fold(tokens, place + 1)) or _ends_field(tokens, place + 1)):
            if not (match := _AGGREGATE.fullmatch(token.text)):
                raise RuleError(token.position, f"unknown aggregate {token.text}", f"There are {', '.join(KINDS)}.")
            has_fold |= is_fold
            if is_fold and before not in (":=", "="):
                hint = f"Bind it first: X := {token.text}<...> of (...)."
                raise RuleError(token.position, "an aggregate in a body is a term of its own", hint)
            yield token._replace(kind="FOLD" if is_fold else "AGGREGATE", value=match[1].lower())
        elif (
            (token.text in ("delete", "notin") and after == "NAME")
            or (token.text == "ever" and after == "NAME" and before in (":-", ",", "(", "NAME") and place > 1)
            or (token.text == "for" and after in ("VARIABLE", "[", "NAME") and place > 0)
            or (token.text == "in" and before in ("VARIABLE", "LITERAL", ")", "]", "}", "FIELD"))
            or (token.text == "of" and _is_of(tokens, place) and has_fold)
        ):
            yield token._replace(kind=token.text.upper())
        else:
            yield token


def _check_size(statement: Statement, position: Position) -> None:
    terms, count = statement.body or (), len(statement.others)
    for _ in range(_MAX_FOLDS):
        count += len(terms)
        terms = tuple([inner for term in terms if isinstance(term, Fold) for inner in term.body])
    if terms:
        raise RuleError(position, f"aggregates are nested over the limit of {_MAX_FOLDS - 1} deep")
    if count > _MAX_TERMS:
        raise RuleError(position, f"this rule is over the limit of {_MAX_TERMS} terms")
    level: list[Expression] = [statement.head, *(head for head, _ in statement.others)]
    level += [part for term in statement.body or () for part in term.expressions]
    for _ in range(_MAX_DEPTH):
        level = [part for each in level if isinstance(each, Compound) for part in each.parts]
        if not level:
            return
    raise RuleError(position, f"an expression is nested over the limit of {_MAX_DEPTH} deep")


def _claim(tokens: Sequence[Token]) -> str | None:
    """The words that start a property. No rule starts so, since its head has fields."""
    arrow = next((place for place, token in enumerate(tokens[:4]) if token.kind == ":-"), 0)
    words = [token.text for token in tokens[:arrow] if token.kind in ("NAME", "VARIABLE")]
    if not words or len(words) < arrow:
        return None
    if " ".join(words) in _CLAIMS:
        raise RuleError(tokens[arrow].position, "a property needs a name", f"Write {' '.join(words)} name :- ...")
    claim = " ".join(words[:-1])
    if claim not in _CLAIMS and (words[0] in ("always", "eventually", "finally") or similar(claim, _CLAIMS)):
        raise RuleError(tokens[0].position, f"unknown property {claim}".strip(), f"There are {', '.join(_CLAIMS)}.")
    return claim if claim in _CLAIMS else None


def _statement(tokens: Sequence[Token], in_declaring_file: bool = False) -> Statement:
    if is_declaration(tokens, in_declaring_file):
        declaration = parse_declaration(tokens, lambda call: _statement(call).head)
        return Statement(tokens, _bare(declaration.name, ()), declaration=declaration)
    parser, names = _parser()
    state = parser.parse_interactive()
    words = list(enumerate(_with_keywords(tokens)))
    if claim := _claim(tokens):
        words[: len(claim.split())] = [(0, tokens[0]._replace(kind="PROPERTY", value=claim))]
    for place, token in words:
        word = _Word(names.get(token.kind, token.kind), "", place)
        word.value = token
        try:
            state.feed_token(word)
        except lark.UnexpectedToken:
            raise syntax_error(tokens, place) from None
    statement = Statement(tokens, **state.feed_eof())  # type: ignore[no-untyped-call]
    _check_size(statement, tokens[0].position)
    check_conditions(statement)
    return statement


def _is_apart(dot: Token, word: Token) -> bool:
    """A macro's tokens all have the position of its use, so there a gap means nothing."""
    file, line, column = dot.position
    if word.position[:2] != (file, line):
        return True
    return word.position.column > column + 1 and file.text.split("\n")[line - 1][column - 1] == "."


def _is_access(dot: Token, following: Sequence[Token]) -> bool:
    """No statement starts with a capital, unless that is a label and a relation's name follows."""
    if len(following) < 2:
        return False
    word, after = following[:2]
    if word.kind == "NAME" and word.text != "strict" and after.kind not in _AFTER_FIRST and not _is_apart(dot, word):
        hint = f"A field's name starts with a capital, and an enum's member is written alone: {word.text}."
        raise RuleError(word.position, f"{word.text} cannot be a field", hint)
    return (
        word.kind == "VARIABLE" and (after.text == "in" or after.kind not in ("NAME", "(")) and not _is_apart(dot, word)
    )


def _with_fields(tokens: Sequence[Token]) -> list[Token]:
    """Make one token of `.Start`."""
    result = list(tokens)
    for place in reversed([place for place, token in enumerate(tokens) if token.kind == "."]):
        if _is_access(tokens[place], tokens[place + 1 : place + 3]):
            result[place : place + 2] = [tokens[place + 1]._replace(kind="FIELD")]
    return result


def _parses(tokens: Sequence[Token]) -> bool:
    try:
        _statement(tokens)
    except RuleError:
        return False
    return True


def _slip(before: Sequence[Token], tokens: Sequence[Token]) -> RuleError | None:
    """A better error for a statement that does not parse, if changing one token would mend it."""
    first = tokens[0]
    if (word := meant_word(first.text)) and is_declaration(mended := [first._replace(text=word), *tokens[1:]]):
        if _parses(mended):
            return RuleError(first.position, f"unknown declaration {first.text}", f"Did you mean {word}?")
    elif any(token.kind == ":-" for token in before) and _parses([*before[:-1], first._replace(kind=","), *tokens]):
        return RuleError(before[-1].position, "this full stop ends the rule, but more terms follow", "Write a comma.")
    return None


def parse(tokens: Sequence[Token]) -> list[Statement]:
    """Any full stop but that of a field ends a statement, so each is parsed by itself."""
    tokens = _with_fields(tokens)
    ends = [place + 1 for place, token in enumerate(tokens) if token.kind in (".", "END") or place == len(tokens) - 1]
    pieces = [list(_with_one_arrow(tokens[start:end])) for start, end in pairwise([0, *ends])]
    declaring = declaring_files(pieces)
    statements: list[Statement] = []
    for before, piece in pairwise([[], *pieces]):
        try:
            statements.append(_statement(piece, piece[0].position.file in declaring))
        except RuleError as error:
            raise (_slip(before, piece) or error) from None
    return statements
