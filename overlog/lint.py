"""Warnings: rules that compile, but probably do not do what their author meant."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from elements.expressions import MakeFact, Variable
from elements.program import Periodic, Relation
from elements.suggestions import similar
from overlog.check import Relations
from overlog.declarations import Declarations
from overlog.modules import SYSTEM_EVENTS
from overlog.syntax import Bind, Clause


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
    shorter, longer = sorted((_short(meant.name), _short(used.name)), key=len)
    if meant.is_table and meant.arity == used.arity and longer != f"{shorter}s":
        return True
    # Otherwise, two names that one rule uses together were both meant.
    names = ({atom.name for atom in (each.head, *each.atoms)} | _tuple_values([each]) for each in clauses)
    return not any({meant.name, used.name} <= together for together in names)


def _tuple_values(clauses: Sequence[Clause]) -> set[str]:
    expressions = [part for clause in clauses for term in (clause.head, *clause.body) for part in term.expressions]
    return {each.name for part in expressions for each in part.walk() if isinstance(each, MakeFact)}


def _misspellings(declared: Declarations, values: set[str]) -> Iterator[str]:
    """A name on one side only is normal for a protocol's inputs and outputs, unless another is nearly the same."""
    clauses = declared.clauses
    read = {atom.name for clause in clauses for atom in clause.atoms}
    read.update(name for stage in declared.stages for name in stage.inputs)
    written = {clause.head.name for clause in clauses} | {fact.name for fact in declared.facts}
    written.update(name for stage in declared.stages for name in [*stage.outputs, stage.fault] if name)
    mentioned, both = read | written | values, read & written
    # Users neither know nor need the private names of bundled modules.
    mentioned -= {name for name, position in declared.positions.items() if "::" in name and position.file.is_bundled}
    used = {name: relation for name, relation in declared.relations.items() if name in mentioned}
    for name, relation in used.items():
        if name.startswith("sys::") or name in values or name in declared.exported or name in both:
            continue
        others = [other.name for other in used.values() if _may_be_meant(other, relation, clauses)]
        hidden = next((other for other in others if _short(other) == _short(name)), None)
        visible = [_short(o) for o in others if "::" not in o or o.partition("::")[0] == name.partition("::")[0]]
        if hidden or (match := similar(_short(name), visible, cutoff=0.0)):
            private = hidden if hidden and "::" in hidden else name
            hint = f"{private} is private to its module: is an export missing?" if hidden else f"Did you mean {match}?"
            what = "read but never written" if name in read else "written but never read"
            yield declared.positions[name].annotate("warning", f"{name} is {what}", hint)


def _unprovided(declared: Declarations, values: set[str]) -> Iterator[str]:
    """Any export may be a client's input, but one that sys::ready rests on is hardly meant to be."""
    needs = [
        (clause.head.name, {atom.name for atom in clause.atoms if not atom.negated})
        for clause in declared.clauses
        if not clause.delete
    ]
    needs += [(output, {name}) for stage in declared.stages for name in stage.inputs for output in stage.outputs]
    possible = {"periodic", *SYSTEM_EVENTS, *values, *(fact.name for fact in declared.facts)}
    while new := {head for head, body in needs if head not in possible and body <= possible}:
        possible |= new
    lacking = {"sys::ready"}
    while new := {name for head, body in needs if head in lacking for name in body - possible} - lacking:
        lacking |= new
    for name in sorted((lacking & declared.exported) - {head for head, _ in needs}):
        message = f"sys::ready waits for {name}, which no rule derives"
        yield declared.positions[name].annotate("warning", message, "Is a rule file missing, such as an overlay?")


def _reassignments(clauses: Sequence[Clause]) -> Iterator[str]:
    for clause in clauses:
        for term in clause.body:
            if isinstance(term, Bind) and isinstance(term.pattern, Variable):
                name = term.pattern.name
                if name in term.value.variables():
                    targets = (one for one, after in pairwise(clause.tokens) if after.kind in (":=", "="))
                    token = next((each for each in targets if each.text == name), clause.tokens[0])
                    message = f"{name} is bound already, so this compares it and does not change it"
                    yield token.position.annotate("warning", message, "Give the new value a variable of its own.")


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
    values = _tuple_values(declared.clauses)
    return (
        *_misspellings(declared, values),
        *_unprovided(declared, values),
        *_reassignments(declared.clauses),
        *_early_expiry(clauses, relations, periodics),
    )
