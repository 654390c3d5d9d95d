"""Keeps the aggregates in the body of a view up to date, by giving each a maintained table of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from elements.aggregates import FOLDS
from elements.expressions import Constant, Expression, Variable
from overlog.binding import closure, flatten, free_variables, free_within
from overlog.check import Relations
from overlog.errors import RuleError
from overlog.syntax import Aggregated, Atom, Clause, Fold, FreshVariables, Term, is_impure


def _stands_alone(fold: Fold) -> bool:
    """Whether its own terms bind all that it takes from the rule."""
    bound: dict[str, None] = {}
    return not closure(fold.body, bound, free_within(fold)) and fold.inputs <= set(bound)


def _next_fold(clause: Clause, folds: Sequence[Fold]) -> tuple[Fold, list[Term]]:
    """One that needs none of the others, and the terms that can run before it."""
    others = [term for term in clause.body if term not in folds and not is_impure(term)]
    bound: dict[str, None] = {}
    later = closure(others, bound, free_variables(clause))
    fold = next((fold for fold in folds if fold.inputs <= set(bound) and not is_impure(fold)), None)
    if fold is None:
        message = "this aggregate cannot depend on a clock or a random function, unless the rule has an event"
        raise RuleError(folds[0].position, message)
    return fold, [term for term in others if term not in later]


def without_folds(clause: Clause, relations: Relations) -> Iterator[Clause]:
    """`X := min<A> of (inner)` becomes a join with `value`:

    asked(Inputs)          :- the terms before it.
    found(Inputs, min<A>)  :- asked(Inputs), inner.
    value(Inputs, V)       :- found(Inputs, V).
    value(Inputs, nothing) :- asked(Inputs), notin found(Inputs, _).
    """
    folds = [fold for fold in clause.folds if fold.atoms]
    if not clause.maintained or not folds:
        yield clause
        return
    fold, before = _next_fold(clause, folds)
    inputs = [fold.place, *(Variable(name) for name in sorted(fold.inputs) if Variable(name) != fold.place)]
    stem = relations.hidden_name(clause, fold.name)

    def atom(role: str, *last: Expression) -> Atom:
        relations.add_table(f"{stem}~{role}", len(inputs) + len(last))
        return Atom(f"{stem}~{role}", (*inputs, *last), fold.position, 0)

    def view(head: Atom, *body: Term) -> Iterator[Clause]:
        return without_folds(replace(clause, head=head, body=body, delete=False), relations)

    asked, value = atom("asked"), Variable("Value'")
    # Without `asked`, a recursive view can aggregate over a table outside its cycle.
    inner = fold.body if _stands_alone(fold) else (asked, *fold.body)
    yield from view(asked, *before)
    yield from view(atom("found", Aggregated((fold.argument,), fold.position, fold.kind)), *inner)
    yield from view(atom("value", value), atom("found", value))
    yield from view(atom("value", Constant(FOLDS[fold.kind]([]))), asked, replace(atom("found", value), negated=True))
    joined = flatten(atom("value", fold.pattern), FreshVariables(stem))
    rest = [term for term in clause.body if term is not fold]
    yield from without_folds(replace(clause, body=(*rest, *joined)), relations)
