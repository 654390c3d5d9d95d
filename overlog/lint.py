"""Warnings: rules that compile, but probably do not do what their author meant."""

from collections.abc import Iterator, Sequence

from elements.expressions import MakeFact
from elements.program import Periodic
from overlog.check import Relations
from overlog.declarations import Declarations
from overlog.errors import similar
from overlog.syntax import Clause


def _short(name: str) -> str:
    return name.rpartition("::")[2]


def _misspellings(declared: Declarations) -> Iterator[str]:
    """A name on one side only is normal for a protocol's inputs and outputs, unless another is nearly the same."""
    clauses = declared.clauses
    expressions = [part for clause in clauses for term in (clause.head, *clause.body) for part in term.expressions]
    values = {each.name for part in expressions for each in part.walk() if isinstance(each, MakeFact)}
    read = {atom.name for clause in clauses for atom in clause.atoms}
    read.update(name for stage in declared.stages for name in stage.inputs)
    written = {clause.head.name for clause in clauses} | {fact.name for fact in declared.facts}
    written.update(name for stage in declared.stages for name in stage.outputs)
    for name, relation in declared.relations.items():
        if (
            name.startswith("sys::")
            or name in values
            or name in declared.exported
            or (name in read) == (name in written)
        ):
            continue
        others = [other for other in declared.relations if other != name and other in read | written | values]
        # Two names that one rule uses together were both meant.
        together = [{atom.name for atom in (clause.head, *clause.atoms)} for clause in clauses]
        others = [other for other in others if not any(name in names and other in names for names in together)]
        others = [o for o in others if not (relation.is_table and declared.relations[o].is_table)]
        hidden = next((other for other in others if _short(other) == _short(name)), None)
        visible = {_short(o): o for o in others if "::" not in o or o.partition("::")[0] == name.partition("::")[0]}
        if hidden or (match := similar(_short(name), visible, cutoff=0.8)):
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
