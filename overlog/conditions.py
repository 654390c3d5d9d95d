"""Refuses conditions that look like tests of a table or a list, and would silently be something else."""

from collections.abc import Iterator

from elements.expressions import Constant, Expression, NodeConstant, Operation, Variable
from overlog.errors import RuleError
from overlog.syntax import Applied, Atom, Bind, Condition, Interval, Statement, all_terms
from overlog.syntax_errors import NEGATION_HINT

_CONNECTIVES = ("!", "&&", "||", "~", "&", "|", "^")
_GIVE_STRINGS = ("f_tostr", "f_name", "f_type")
_TUPLE_HINT = (
    "Inside an expression, {0}(...) is only a value, and no table is looked at. Make it a term of its own: "
    "`{0}(...), ...` for and, `notin {0}(...)` for not, and a rule for each case for or."
)
_INTERVAL_HINT = (
    "`in` tests a range of numbers. To test for one of several strings, write f_member([A, B], X); "
    "for those in between, A <= X && X <= B."
)


def _is_boolean(part: Expression) -> bool:
    return isinstance(part, Constant) and isinstance(part.value, bool)


def _tested_by(part: Expression) -> tuple[Expression, ...]:
    """The operands that it takes to be true or false."""
    if not isinstance(part, Operation):
        return ()
    if part.operator in _CONNECTIVES or (part.operator in ("==", "!=") and any(map(_is_boolean, part.parts))):
        return part.parts
    return part.parts[:1] if part.operator == "?:" else ()


class _Origins:
    """What a statement's own text says about where its values come from."""

    def __init__(self, statement: Statement) -> None:
        head, body = statement.head, list(all_terms(statement.body or ()))
        self._bound = {term.pattern: term.value for term in body if isinstance(term, Bind)}
        places = [term.place for term in body if isinstance(term, Atom) and term.location is not None]
        self._addresses = {*places, *(head.parts[mark] for mark in head.marks)}

    def of(self, expression: Expression) -> Iterator[Expression]:
        """The expression, and those whose value, or at least whose type, it may pass on."""
        followed, waiting = set[Expression](), [expression]
        while waiting:
            yield (part := waiting.pop())
            if part not in followed:
                followed.add(part)
                waiting += self._sources(part)

    def _sources(self, part: Expression) -> tuple[Expression, ...]:
        if isinstance(part, Variable):
            return (self._bound[part],) if part in self._bound else ()
        if isinstance(part, Operation):
            return {"?:": part.parts[1:], "+": part.parts}.get(part.operator, ())
        if isinstance(part, Applied):
            return {"f_concat": part.parts, "f_slice": part.parts[:1]}.get(part.name, ())
        return ()

    def may_be_string(self, expression: Expression) -> bool:
        return any(map(self._is_string, self.of(expression)))

    def _is_string(self, part: Expression) -> bool:
        return (
            (isinstance(part, Constant) and isinstance(part.value, str))
            or (isinstance(part, NodeConstant) and part.name != "NODEID")
            or (isinstance(part, Applied) and part.name in _GIVE_STRINGS)
            or (isinstance(part, Variable) and part in self._addresses)
        )


def _is_tuple(part: Applied) -> bool:
    return part.name == "f_tuple" or not part.name.startswith("f_")


def check_conditions(statement: Statement) -> None:
    body = list(all_terms(statement.body or ()))
    tests = [term.test for term in body if isinstance(term, Condition)]
    for test in tests:
        if isinstance(test, Operation) and test.operator == "!":
            negated = test.parts[0]
            if isinstance(negated, Applied) and not negated.name.startswith("f_"):
                raise RuleError(negated.position, f"! cannot negate the relation {negated.name}", NEGATION_HINT)
    wholes = [
        statement.head,
        *(head for head, _ in statement.others),
        *(part for term in body for part in term.expressions),
    ]
    parts = [part for whole in wholes for part in whole.walk()]
    origins = _Origins(statement)
    for test in [*tests, *(operand for part in parts for operand in _tested_by(part))]:
        for origin in origins.of(test):
            if isinstance(origin, Applied) and _is_tuple(origin):
                message = f"the tuple {origin.name}(...) cannot be a condition"
                raise RuleError(origin.position, message, _TUPLE_HINT.format(origin.name))
    for interval in parts:
        if isinstance(interval, Interval) and any(map(origins.may_be_string, interval.parts)):
            raise RuleError(interval.position, "an interval cannot be between strings", _INTERVAL_HINT)
