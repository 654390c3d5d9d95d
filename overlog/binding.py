"""Which variables a term needs and which it binds. Checking, localizing and planning all rest on this."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from elements.expressions import Constant, Expression, Variable
from overlog.syntax import Atom, Bind, Clause, Condition, Fold, FreshVariables, Loop, Term, pattern_variables, variables


def free_variables(clause: Clause) -> set[str]:
    """The variables that act as `_`: those of a `notin` pattern that the rule uses nowhere else."""
    return _free(clause.body, [head for head, _ in clause.heads])


def free_within(fold: Fold) -> set[str]:
    return _free(fold.body, [fold.argument]) - fold.inputs


def _free(body: Sequence[Term], results: Sequence[Term | Expression]) -> set[str]:
    atoms = [term for term in body if isinstance(term, Atom) and term.negated]
    if not atoms:
        return set()
    outside = [term.pattern if isinstance(term, Fold) else term for term in body]
    uses = Counter(name for thing in (*results, *outside) for name in set(variables([thing])))
    negated = [part for atom in atoms for part in atom.fields if part is not atom.place]
    return {name for part in negated for name in pattern_variables(part) if uses[name] == 1}


def _matched(pattern: Expression, bound: Collection[str]) -> bool:
    """Whether a value can be matched against the pattern now: its computed parts need bound variables."""
    own = pattern_variables(pattern)
    return all(name in bound or name in own for name in pattern.variables())


def is_bound(expression: Expression, bound: Collection[str]) -> bool:
    return all(name in bound for name in expression.variables())


def is_ready(term: Term, bound: Collection[str], free: Collection[str]) -> bool:
    match term:
        case Atom(negated=False):
            return True
        case Atom():
            return all(name in bound or name in free for name in variables([term]))
        case Bind(pattern, value, symmetric):
            return (is_bound(value, bound) and _matched(pattern, bound)) or (symmetric and is_bound(pattern, bound))
        case Loop(pattern, items):
            return is_bound(items, bound) and _matched(pattern, bound)
        case Condition(test):
            return is_bound(test, bound)
        case Fold():
            return all(name in bound for name in term.inputs) and _matched(term.pattern, bound)
    raise AssertionError(term)


def binds(term: Term) -> list[str]:
    """What is bound once a ready term has run."""
    if isinstance(term, Fold):
        return term.pattern.variables()
    return [] if isinstance(term, Atom) and term.negated else variables([term])


def closure(terms: Iterable[Term], bound: dict[str, None], free: Collection[str]) -> list[Term]:
    """Bind all that these terms can, and return those that never became ready."""
    waiting = list(terms)
    while ready := [term for term in waiting if is_ready(term, bound, free)]:
        bound.update(dict.fromkeys(name for term in ready for name in binds(term)))
        waiting = [term for term in waiting if not any(term is done for done in ready)]
    return waiting


def flatten(atom: Atom, fresh: FreshVariables) -> Sequence[Term]:
    """The atom with only variables and constants for fields, followed by the terms that match the rest."""
    fields = [part if isinstance(part, Variable | Constant) else fresh() for part in atom.fields]
    matches = [Bind(old, new, symmetric=True) for old, new in zip(atom.fields, fields, strict=True) if old is not new]
    return [replace(atom, fields=tuple(fields)), *matches]
