"""Warnings: rules that compile, but probably do not do what their author meant."""

from collections.abc import Iterator, Sequence

from elements.expressions import MakeFact
from elements.program import Periodic, Relation
from overlog.check import Relations
from overlog.declarations import Declarations
from overlog.errors import similar
from overlog.syntax import Clause


def _short(name: str) -> str:
    return name.rpartition("::")[2]


def _is_slip(one: str, other: str) -> bool:
    """Whether the names differ by a slip: in case, by one letter, by two swapped, or in a long name a few."""
    left, right = sorted((one.lower(), other.lower()), key=len)
    while left and left[0] == right[0]:
        left, right = left[1:], right[1:]
    while left and left[-1] == right[-1]:
        left, right = left[:-1], right[:-1]
    if len(left) == len(right) == 1:  # Not ping and pong, nor phase1 and phase2.
        return len(one) > 4 and not (left + right).isdigit()
    if not right or (len(right) == 1 and len(one + other) > 6) or (len(right) == 2 and left == right[::-1]):
        return True
    return abs(len(one) - len(other)) <= 2 and bool(similar(one, [other], cutoff=0.87))


def _may_be_meant(meant: Relation, used: Relation, clauses: Sequence[Clause]) -> bool:
    if meant is used or (meant.is_table and used.is_table) or not _is_slip(_short(meant.name), _short(used.name)):
        return False
    if meant.is_table and meant.arity == used.arity and used.name != f"{meant.name}s":
        return True
    # Otherwise, two names that one rule uses together were both meant.
    return not any({meant.name, used.name} <= {atom.name for atom in (each.head, *each.atoms)} for each in clauses)


def _misspellings(declared: Declarations) -> Iterator[str]:
    """A name on one side only is normal for a protocol's inputs and outputs, unless another is nearly the same."""
    clauses = declared.clauses
    expressions = [part for clause in clauses for term in (clause.head, *clause.body) for part in term.expressions]
    values = {each.name for part in expressions for each in part.walk() if isinstance(each, MakeFact)}
    read = {atom.name for clause in clauses for atom in clause.atoms}
    read.update(name for stage in declared.stages for name in stage.inputs)
    written = {clause.head.name for clause in clauses} | {fact.name for fact in declared.facts}
    written.update(name for stage in declared.stages for name in stage.outputs)
    mentioned, both = read | written | values, read & written
    used = {name: relation for name, relation in declared.relations.items() if name in mentioned}
    for name, relation in used.items():
        if name.startswith("sys::") or name in values or name in declared.exported or name in both:
            continue
        others = [other.name for other in used.values() if _may_be_meant(other, relation, clauses)]
        hidden = next((other for other in others if _short(other) == _short(name)), None)
        visible = [_short(o) for o in others if "::" not in o or o.partition("::")[0] == name.partition("::")[0]]
        if hidden or (match := similar(_short(name), visible, cutoff=0.0)):
            hint = f"It is not {hidden}: is an export missing?" if hidden else f"Did you mean {match}?"
            what = "read but never written" if name in read else "written but never read"
            yield declared.positions[name].annotate("warning", f"{name} is {what}", hint)


def _early_expiry(clauses: Sequence[Clause], relations: Relations, periodics: Sequence[Periodic]) -> Iterator[str]:
    timers = {periodic.event: periodic for periodic in periodics if periodic.count != 1}
    for clause in clauses:
        head, event = relations[clause.head.name], relations.event_of(clause)
        if not head.is_soft or clause.delete or clause.maintained:
            continue
        if event is None:
            body = [relations[atom.name] for atom in clause.atoms if not atom.negated]
            soonest = min(body, key=lambda relation: relation.lifetime_s)
            if not soonest.is_soft or soonest.lifetime_s <= head.lifetime_s:
                continue
            cause = f"{soonest.name} need only be refreshed every {soonest.lifetime_s:g} s"
        elif event.name in timers and timers[event.name].period_s > head.lifetime_s:
            cause = f"the rule fires only every {timers[event.name].period_s:g} s"
        else:
            continue
        message = f"{head.name} expires after {head.lifetime_s:g} s, before its body is refreshed: {cause}"
        yield clause.head.position.annotate("warning", message, f"Give {head.name} a longer lifetime.")


def warnings(
    declared: Declarations, clauses: Sequence[Clause], relations: Relations, periodics: Sequence[Periodic]
) -> tuple[str, ...]:
    return (*_misspellings(declared), *_early_expiry(clauses, relations, periodics))
