"""Orders the terms of one local body, and picks the element and the index for each."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from elements.expressions import Constant, Expression, MakeFact, MakeList, Operation, Variable, is_wildcard
from elements.graph import Element
from elements.operators import INTERVALS, ORDERINGS
from elements.strand.antijoin import AntiJoin
from elements.strand.assign import Assign
from elements.strand.join import Join
from elements.strand.lookup import Lookup, Range, Skip
from elements.strand.match import Match, Names
from elements.strand.reduce import Keep, Reduce
from elements.strand.select import Select
from elements.strand.unnest import Unnest
from elements.strand.unpack import Unpack
from overlog.binding import free_within, is_bound, is_ready
from overlog.check import Relations
from overlog.syntax import Atom, Bind, Condition, Fold, FreshVariables, Loop, Term, is_impure, is_random


def _conjuncts(test: Expression) -> Iterator[Operation]:
    if isinstance(test, Operation) and test.operator == "&&":
        for part in test.parts:
            yield from _conjuncts(part)
    elif isinstance(test, Operation):
        yield test


def _multiplies(term: Term) -> bool:
    """Or, as an aggregate does, reads many rows."""
    return isinstance(term, Loop | Fold) or (isinstance(term, Atom) and not term.negated)


def aggregated_value(kind: str, value: Expression) -> Expression:
    if kind not in ("sum", "avg"):
        return value
    is_null = Operation((value, Constant(None)), "==")  # So that a value that is no number drops its own match only.
    return Operation((is_null, Constant(None), Operation((value,), "number")), "?:")


_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def _narrowed(finders: Sequence[Element], fold: Fold) -> tuple[Element, ...]:
    """The greatest value up to a bound, or the least from one, is in the rows that are nearest to that bound."""
    first = fold.argument.parts[0] if isinstance(fold.argument, MakeList) and fold.argument.parts else fold.argument
    match finders:
        case [Join(Lookup(range=Range() as within) as lookup, names), Select(Operation(parts, operator)) as select]:
            is_field = first == Variable(names[within.position] or "")
            if is_field and operator in ORDERINGS and first in parts and not fold.argument.can_fail():
                operator = operator if parts[0] == first else _MIRRORED[operator]
                if fold.kind == ("max" if operator.startswith("<") else "min"):
                    return Join(replace(lookup, range=replace(within, nearest=operator)), names), select
    return tuple(finders)


class Orderer:
    """Builds a strand's elements from left to right, keeping track of what is bound."""

    def __init__(self, relations: Relations, free: Collection[str], fresh: FreshVariables) -> None:
        self.elements: list[Element] = []
        self.bound: set[str] = set()
        self.waiting: list[Term] = []
        self.skips: dict[int, Skip] = {}  # By the id of the atom.
        self.avoided: Collection[str] = ()  # Tables to join last: a recursive view is larger than its base.
        self._relations, self._free, self._fresh = relations, free, fresh

    def start(self, atom: Atom, trigger: str, terms: Sequence[Term]) -> None:
        self.waiting = list(terms)
        self.elements.append(Match(trigger, self._match(atom.fields)))

    def fork(self, free: Collection[str] = ()) -> "Orderer":
        """For elements that see the bindings so far, and add none to them."""
        inner = Orderer(self._relations, free, self._fresh)
        inner.bound = set(self.bound)
        return inner

    def _match(self, patterns: Sequence[Expression | None]) -> Names:
        """Name the values that the patterns stand for, and queue the tests of all but new variables."""
        names: list[str | None] = []
        tests: list[Term] = []
        for pattern in patterns:
            if isinstance(pattern, Variable) and pattern.name not in self.bound:
                names.append(pattern.name)
            elif pattern is not None:
                tests.append(Bind(pattern, value := self._fresh()))
                names.append(value.name)
            else:
                names.append(None)
            self.bound.add(names[-1] or "")
        self.waiting[:0] = tests
        return tuple(names)

    def _available(self) -> list[Term]:
        """The terms that could run now. A random one keeps its place among the atoms."""
        terms: list[Term] = []
        is_draw_waiting = False
        for term in self.waiting:
            if is_random(term) and not _multiplies(term) and any(map(_multiplies, terms)):
                is_draw_waiting = True
            elif is_ready(term, self.bound, self._free) and not (is_draw_waiting and _multiplies(term)):
                terms.append(term)
        return terms

    def apply_conditions(self, *, with_tables: bool = True) -> None:
        """Apply, left to right, all that needs no further rows."""
        while True:
            terms = [term for term in self._available() if not _multiplies(term)]
            term = next((term for term in terms if with_tables or not isinstance(term, Atom)), None)
            if term is None:
                return
            self._apply(term)

    def finish(self) -> None:
        self.apply_conditions()
        while self.waiting:
            self._apply(min(self._available(), key=self._cost))
            self.apply_conditions()

    def _cost(self, term: Term) -> tuple[int, bool]:
        if not isinstance(term, Atom):
            return 1, False
        known, key = self._known_fields(term), self._relations[term.name].key
        rank = 0 if key is not None and set(key) <= set(known) else 1 if known else 2
        return rank, term.name in self.avoided

    def _apply(self, term: Term) -> None:
        self.waiting = [other for other in self.waiting if other is not term]
        if isinstance(term, Atom):
            self._apply_atom(term)
        elif isinstance(term, Loop):
            (name,) = self._match([term.pattern])
            self.elements.append(Unnest(name or "", term.items))
        elif isinstance(term, Fold):
            inner = self.fork(free_within(term))
            inner.bound, inner.waiting = set(term.inputs), list(term.body)
            inner.finish()
            (name,) = self._match([term.pattern])
            keep = Keep(aggregated_value(term.kind, term.argument), self._fresh().name)
            self.elements.append(Reduce(name or "", term.kind, _narrowed(inner.elements, term), keep))
        elif isinstance(term, Condition):
            self.elements.append(Select(term.test))
        elif is_bound(term.value, self.bound):
            self._bind(term.pattern, term.value)
        else:
            self._bind(term.value, term.pattern)

    def _bind(self, pattern: Expression, value: Expression) -> None:
        if is_bound(pattern, self.bound):
            self.elements.append(Select(Operation((pattern, value), "==")))
        elif isinstance(pattern, MakeList | MakeFact) and isinstance(value, Variable):
            name = pattern.name if isinstance(pattern, MakeFact) else None
            self.elements.append(Unpack(value.name, name, self._match(pattern.parts)))
        else:
            (name,) = self._match([pattern])
            self.elements.append(Assign(name or "", value))

    def _tests(self) -> Iterator[Operation]:
        for term in self.waiting:
            if isinstance(term, Condition) and not is_impure(term):
                yield from _conjuncts(term.test)

    def _known_fields(self, atom: Atom) -> dict[int, Expression]:
        known = {n: part for n, part in enumerate(atom.fields) if n != atom.location and is_bound(part, self.bound)}
        for test in self._tests() if not atom.negated else ():
            for one, other in (test.parts, test.parts[::-1]) if test.operator == "==" else ():
                is_simple = isinstance(other, Variable | Constant) and is_bound(other, self.bound)
                if is_simple and isinstance(one, Variable) and one in atom.fields and one != atom.place:
                    known.setdefault(atom.fields.index(one), other)
        return known

    def _range(self, atom: Atom) -> Range | None:
        for position, field in enumerate(atom.fields):
            if not isinstance(field, Variable) or field.name in self.bound:
                continue
            bounds: dict[bool, Expression] = {}  # By whether it is the upper one.
            for test in self._tests():
                others = [part for part in test.parts if part != field]
                if len(others) != len(test.parts) - 1 or not all(is_bound(part, self.bound) for part in others):
                    continue
                if test.operator in INTERVALS and test.parts[0] == field:
                    return Range(position, others[0], others[1], wraps=True)
                if test.operator in ORDERINGS:
                    bounds.setdefault(test.operator.startswith("<") == (test.parts[0] == field), others[0])
            if bounds:
                return Range(position, bounds.get(False), bounds.get(True))
        return None

    def _apply_atom(self, atom: Atom) -> None:
        relation, known = self._relations[atom.name], self._known_fields(atom)
        by_key = relation.key is not None and set(relation.key) <= set(known)
        positions = relation.key if by_key and relation.key is not None else tuple(sorted(known))
        within = None if by_key or atom.negated else self._range(atom)
        lookup = Lookup(
            relation, positions, tuple([known[n] for n in positions]), within, self.skips.get(id(atom), Skip.NOTHING)
        )
        patterns = [
            None if n == atom.location or (n in positions and is_bound(part, self.bound)) else part
            for n, part in enumerate(atom.fields)
        ]
        if not atom.negated:
            self.elements.append(Join(lookup, self._match(patterns)))
            return
        inner = self.fork()
        names = inner._match([None if isinstance(p, Variable) and is_wildcard(p.name) else p for p in patterns])
        inner.finish()
        self.elements.append(AntiJoin(lookup, names, tuple(inner.elements)))
