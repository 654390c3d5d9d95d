"""Cuts rules that span nodes into clauses whose bodies are each on one node.

With an event, the bindings travel as a hidden event. Without one they are a hidden view, an outbox, which the
runtime keeps in a hidden table, an inbox, at the next location.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from elements.expressions import Call, Constant, Expression, Variable, is_wildcard
from elements.program import Shipment
from elements.registry import FUNCTIONS
from overlog.binding import binds, free_variables, is_ready
from overlog.check import Relations, meant_table
from overlog.errors import RuleError
from overlog.modules import SYSTEM_HEADS
from overlog.syntax import (
    Aggregated,
    Atom,
    Bind,
    Clause,
    Fold,
    FreshVariables,
    Loop,
    Term,
    is_impure,
    is_random,
    variables,
)


@dataclass
class _Segment:
    place: Expression
    terms: list[Term]
    bound: list[str]  # Once its terms have run.


def _located(terms: Sequence[Term]) -> list[Atom | Fold]:
    return [term for term in terms if isinstance(term, Atom) or (isinstance(term, Fold) and term.atoms)]


def _split(clause: Clause, start: Expression, *, has_event: bool, last: Expression | None = None) -> list[_Segment]:
    """Visit the locations from `start`, doing at each all that can be done there. End at `last`, if given."""
    free = free_variables(clause)
    waiting, place = list(clause.body), start
    bound: dict[str, None] = {}
    segments: list[_Segment] = []

    def can_run(term: Term) -> bool:
        if any(each.place != place for each in _located([term])) or not is_ready(term, bound, free):
            return False
        others = [other for other in _located(waiting) if other is not term]
        if not has_event and isinstance(term, Fold) and term.atoms:  # A trigger reads these tables when it fires.
            return all(other.place == place for other in others)
        if not has_event and is_impure(term):  # Bindings that are kept must follow from their tables alone.
            return all(isinstance(other, Fold) and other.place == place for other in others) and last in (None, place)
        if isinstance(term, Loop) and has_event and clause.aggregates:  # One event's matches must stay together.
            return all(other.place == place for other in others)
        before = waiting[: next(n for n, other in enumerate(waiting) if other is term)]
        return not (is_random(term) and any(isinstance(other, Atom) and not other.negated for other in before))

    while True:
        done: set[int] = set()
        while term := next(filter(can_run, waiting), None):
            waiting = [other for other in waiting if other is not term]
            bound.update(dict.fromkeys(binds(term)))
            done.add(id(term))
        segments.append(_Segment(place, [term for term in clause.body if id(term) in done], list(bound)))
        atoms = _located(waiting)
        if not atoms and last in (None, place) and not waiting:
            return segments
        atoms.sort(key=lambda term: isinstance(term, Fold))  # A trigger must end at its aggregates.
        reachable = [atom.place for atom in atoms if is_ready(atom, bound, free)] if atoms else [last or place]
        following = next((other for other in reachable if other != place and variables([other])[0] in bound), None)
        if following is None:
            raise _disconnected(clause, atoms, start)
        place = following


def _disconnected(clause: Clause, atoms: Sequence[Atom | Fold], start: Expression) -> RuleError:
    if not atoms:
        return RuleError(clause.head.position, "the head's location cannot depend on f_now or a random function")
    atom, name = atoms[0], str(atoms[0].place)
    hint = f"Bind {name} at an earlier location, or use the same location for both."
    return RuleError(
        atom.position, f"the body is disconnected: nothing at {start} says where {atom.name} at {name} is", hint
    )


def _needed(bound: Collection[str], clause: Clause, later: Sequence[_Segment]) -> list[Variable]:
    used = set(variables([*(head for head, _ in clause.heads), *(term for segment in later for term in segment.terms)]))
    used.update(variables([segment.place for segment in later]))
    return [Variable(name) for name in bound if name in used and Variable(name) != later[0].place]


class Localizer:
    def __init__(self, relations: Relations) -> None:
        self.clauses: list[Clause] = []
        self.shipments: list[Shipment] = []
        self._relations = relations

    def add(self, clause: Clause) -> None:
        event = self._relations.event_of(clause)
        is_special = clause.delete or clause.head.name in SYSTEM_HEADS
        if is_special and clause.aggregates:
            self.add(self._through_event(clause))
        elif event:
            self._add_travelling(clause, event)
        else:
            self._add_standing(clause)

    def _atom(self, clause: Clause, name: str, fields: Sequence[Expression]) -> Atom:
        return Atom(name, tuple(fields), clause.head.position, 0)

    def _through_event(self, clause: Clause) -> Clause:
        """Compute the head's fields here, and delete or call the system where the head is. Returns the first half."""
        fresh, head = FreshVariables("H"), clause.head
        fields: list[Expression] = []
        carried: list[tuple[Expression, Expression]] = []
        for part in head.fields:
            if any(is_wildcard(name) for name in part.variables()):
                fields.append(part)
                carried += [(Variable(n), Variable(n)) for n in dict.fromkeys(part.variables()) if not is_wildcard(n)]
            else:
                fields.append(fresh())
                carried.insert(0 if part is head.place else len(carried), (part, fields[-1]))
        name = self._relations.hidden_name(clause, "head")
        self._relations.add_event(name, len(carried))
        arrival = self._atom(clause, name, [new for _, new in carried])
        self.clauses.append(
            replace(clause, head=replace(head, fields=tuple(fields)), body=(arrival,), maintained=False)
        )
        return replace(clause, head=self._atom(clause, name, [old for old, _ in carried]), delete=False)

    def _finish(self, clause: Clause, place: Expression) -> None:
        heads: list[tuple[Atom, bool]] = []
        for each in clause.split():
            must_be_local = each.delete or (each.head.name in SYSTEM_HEADS and each.head.name != "sys::emit")
            heads += (self._through_event(each) if must_be_local and each.head.place != place else each).heads
        self.clauses.append(clause.with_heads(heads))

    def _add_travelling(self, clause: Clause, event: Atom) -> None:
        tables = [atom for atom in _located(clause.body) if atom is not event]
        elsewhere = next((atom for atom in tables if atom.place != tables[0].place), None)
        if clause.aggregates and elsewhere:
            message = (
                f"an aggregate over an event takes its tables from one location, but {elsewhere.name} is at another"
            )
            raise RuleError(
                elsewhere.position, message, "Aggregate at each, and combine the results in a further rule."
            )
        if all(atom.place == event.place for atom in tables):
            self._finish(clause, event.place)
            return
        try:
            segments = _split(clause, event.place, has_event=True)
        except RuleError:
            self._blame_misspelling(event)
            raise
        arrival: list[Term] = []
        for number, segment in enumerate(segments[:-1], 1):
            fields = [segments[number].place, *_needed(segment.bound, clause, segments[number:])]
            hop = self._atom(clause, self._relations.hidden_name(clause, "hop"), fields)
            self._relations.add_event(hop.name, len(fields))
            self.clauses.append(replace(clause, head=hop, body=(*arrival, *segment.terms), delete=False, others=()))
            arrival = [hop]
        self._finish(replace(clause, body=(*arrival, *segments[-1].terms)), segments[-1].place)

    def _blame_misspelling(self, event: Atom) -> None:
        """A misspelt table is an event, so the body starts in the wrong place."""
        tables = [name for name, relation in self._relations.items() if relation.is_table and "~" not in name]
        if not event.change and (hint := meant_table(event.name, tables, cutoff=0.8)):
            message = f"the body is disconnected: it starts at {event.place}, since {event.name} is an event"
            raise RuleError(event.position, message, hint) from None

    def _standing_segments(self, clause: Clause) -> list[_Segment]:
        errors = []
        for start in dict.fromkeys(atom.place for atom in clause.atoms if not atom.negated):
            try:
                return _split(clause, start, has_event=False, last=clause.head.place if clause.maintained else None)
            except RuleError as error:
                errors.append(error)
        raise errors[0]

    def _add_standing(self, clause: Clause) -> None:
        if clause.maintained and any(atom.place != clause.head.place for atom in clause.atoms):
            clause = _with_plain_head(clause)
        folds = _located(clause.folds)
        if elsewhere := next((fold for fold in folds if fold.place != folds[0].place), None):
            raise RuleError(elsewhere.position, "the aggregates of a trigger must all be at one location")
        segments = self._standing_segments(clause)
        arrival: list[Term] = []
        for number, segment in enumerate(segments[:-1], 1):
            body = (*arrival, *segment.terms)
            if not clause.maintained:
                self._pass_on_refreshes(clause, body, segments[number:])
            arrival = self._ship(clause, body, segment, segments[number:])
        self._finish(replace(clause, body=(*arrival, *segments[-1].terms)), segments[-1].place)

    def _ship(self, clause: Clause, body: tuple[Term, ...], segment: _Segment, later: list[_Segment]) -> list[Term]:
        """Keep a segment's bindings at the next location, and return the terms that read them there."""
        there = later[0].place
        # A view needs only to know that there is a match. An aggregate or a trigger has to tell them apart.
        is_view = clause.maintained and not clause.aggregates
        kept: list[Expression] = [Variable(name) for name in segment.bound if Variable(name) != there]
        kept = [*_needed(segment.bound, clause, later)] if is_view else kept
        sent, read, repeats = list(kept), list(kept), list[Term]()
        has_equal_matches = any(
            isinstance(term, Loop) or (isinstance(term, Atom) and self._relations[term.name].key is None)
            for term in body
        )
        name = self._relations.hidden_name(clause, "kept")
        if clause.aggregates and has_equal_matches:
            count, step = Variable(f"Count'{name}"), Variable(f"Step'{name}")
            sent.append(Aggregated((Constant(1),), clause.head.position, "count"))
            read.append(count)
            repeats.append(Loop(step, Call((Constant(0), count), FUNCTIONS["f_range"])))
        for box in name, f"{name}>":
            self._relations.add_table(box, len(sent) + 2)
        self.shipments.append(Shipment(clause.rule, f"{name}>", name, cyclic=False))
        outbox = self._atom(clause, f"{name}>", [segment.place, there, *sent])
        self.clauses.append(replace(clause, head=outbox, body=body, delete=False, maintained=True, others=()))
        return [self._atom(clause, name, [there, Variable(f"From'{name}"), *read]), *repeats]

    def _pass_on_refreshes(self, clause: Clause, body: tuple[Term, ...], later: list[_Segment]) -> None:
        """A refresh changes no kept binding, so it travels as an event to fire the trigger again."""
        rest = [term for segment in later for term in segment.terms]
        for atom in body:
            if isinstance(atom, Atom) and not atom.negated and self._relations[atom.name].is_soft:
                event = replace(atom, change="refresh")
                terms = [event if term is atom else term for term in body]
                self._add_travelling(replace(clause, body=(*terms, *rest)), event)


def _with_plain_head(clause: Clause) -> Clause:
    """Move the head's expressions into the body, so that they are computed before the bindings leave."""
    fresh, terms = FreshVariables("P"), list(clause.body)

    def plain(part: Expression) -> Expression:
        if isinstance(part, Aggregated):
            return replace(part, parts=(plain(part.parts[0]),))
        if isinstance(part, Variable) or (isinstance(part, Constant) and part is not clause.head.place):
            return part
        terms.append(Bind(variable := fresh(), part))
        return variable

    head = replace(clause.head, fields=tuple(map(plain, clause.head.fields)))
    return replace(clause, head=head, body=tuple(terms))
