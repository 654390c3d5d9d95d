"""Turns each local clause into strands."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from elements.aggregates import Grouping
from elements.expressions import Constant, Expression, Variable
from elements.graph import Element
from elements.program import MaintainedAggregate, Role, Strand, change_event
from elements.strand.aggregate import Aggregate, Scope
from elements.strand.branch import Branch
from elements.strand.lookup import Skip
from elements.strand.project import Project
from elements.strand.sinks import (
    After,
    AfterSync,
    Collect,
    Count,
    Delete,
    Emit,
    Enqueue,
    Fail,
    Hold,
    Insert,
    Ready,
    Send,
    Sink,
    Stop,
)
from overlog.binding import flatten, free_variables, is_bound
from overlog.check import Relations
from overlog.order import Orderer, aggregated_value
from overlog.syntax import Aggregated, Atom, Clause, FreshVariables, Term, all_terms, is_impure, is_random, rewrite_term

_SYSTEM_SINKS: dict[str, type[Sink]] = {
    "sys::emit": Emit,
    "sys::after": After,
    "sys::afterSync": AfterSync,
    "sys::ready": Ready,
    "sys::stop": Stop,
    "sys::fail": Fail,
}


class Planner:
    def __init__(self, clause: Clause, relations: Relations, fresh: FreshVariables | None = None) -> None:
        self._clause, self._relations = clause, relations
        self._head = relations[clause.head.name]
        self._free = free_variables(clause)
        self._fresh = fresh or FreshVariables("T")

    @property
    def grouping(self) -> Grouping:
        kinds = tuple([(place, aggregate.kind) for place, aggregate in self._clause.aggregates])
        arity, key = len(self._clause.head.fields), self._head.key
        if len(kinds) > 1 or kinds[0][1] not in ("min", "max") or key is None:
            return Grouping(arity, kinds)
        return Grouping(
            arity, kinds, tuple([n for n in range(arity) if n not in (*key, kinds[0][0], self._head.location)])
        )

    @property
    def _match_fields(self) -> tuple[Expression, ...]:
        fields = self._clause.head.fields
        return tuple([aggregated_value(p.kind, p.parts[0]) if isinstance(p, Aggregated) else p for p in fields])

    def _begin(self, atom: Atom, trigger: str, terms: Sequence[Term] | None = None) -> Orderer:
        orderer = Orderer(self._relations, self._free, self._fresh)
        orderer.start(
            atom, trigger, [term for term in self._clause.body if term is not atom] if terms is None else terms
        )
        return orderer

    def _strand(
        self, role: Role, trigger: str, elements: list[Element], target: str = "", by_row: bool = False
    ) -> Strand:
        reads = tuple(
            [atom.name for atom in all_terms(self._clause.body) if isinstance(atom, Atom) and atom.name != trigger]
        )
        return Strand(self._clause.rule, role, trigger, tuple(elements), target, reads, by_row)

    def firing_strands(self) -> Iterator[Strand]:
        """For a rule with an event, or a trigger."""
        if event := self._relations.event_of(self._clause):
            trigger = change_event(event.name, event.change) if event.change else event.name
            yield self._strand(Role.EVENT, trigger, self._fire(self._begin(event, trigger), event))
            return
        atoms = [atom for atom in self._clause.atoms if not atom.negated]
        for number, atom in enumerate(atoms):
            for change in ("insert", "refresh") if self._relations[atom.name].is_soft else ("insert",):
                trigger = change_event(atom.name, change)
                orderer = self._begin(atom, trigger)
                # A combination with several new rows fires through the first of them only.
                orderer.skips = {id(earlier): Skip.FRESH for earlier in atoms[:number]}
                yield self._strand(Role.EVENT, trigger, self._fire(orderer, atom))

    def _fire(self, orderer: Orderer, first: Atom) -> list[Element]:
        clause, head = self._clause, self._clause.head
        if clause.others:
            orderer.finish()
            *earlier, last = (
                Planner(each, self._relations, self._fresh)._fire(orderer.fork(), first) for each in clause.split()
            )
            return [*orderer.elements, *(Branch(tuple(elements)) for elements in earlier), *last]
        if clause.aggregates:
            self._aggregate(orderer)
        else:
            orderer.finish()
            if clause.delete:
                head = self._find_doomed_rows(orderer)
            orderer.elements.append(Project(head.fields))
        if clause.delete or head.name in _SYSTEM_SINKS:
            sink = _SYSTEM_SINKS.get(head.name, Delete)
        elif self._head.batched:
            sink = Hold
        else:
            sink = Send if head.place != first.place else Insert if self._head.is_table else Enqueue
        return [*orderer.elements, sink(self._head)]

    def _find_doomed_rows(self, orderer: Orderer) -> Atom:
        """A head with wildcards is a join: tables stand still until the commit, so it finds the same rows."""
        head = self._clause.head
        if all(is_bound(part, orderer.bound) for part in head.fields):
            return head
        atom, *matches = flatten(head, self._fresh)
        assert isinstance(atom, Atom)
        orderer.waiting = [atom, *matches]
        orderer.finish()
        return atom

    def _aggregate(self, orderer: Orderer) -> None:
        orderer.apply_conditions(with_tables=False)
        grouping, fields = self.grouping, self._clause.head.fields
        known = [not isinstance(p, Aggregated) and is_bound(p, orderer.bound) and not is_random(p) for p in fields]
        template = None
        if all(known[place] for place in grouping.group):
            template = tuple(
                [part if is_known else Constant(None) for part, is_known in zip(fields, known, strict=True)]
            )
        orderer.elements.append(Scope())
        orderer.finish()
        orderer.elements.append(Aggregate(grouping, self._match_fields, template))

    def _from_change(self, atom: Atom) -> Orderer:
        if not atom.negated:
            return self._begin(atom, atom.name)

        # The changed row binds the shared variables. The `notin` itself still runs, to see if another row matches.
        def rename(part: Expression) -> Expression:
            return Variable(f"{part.name}'") if isinstance(part, Variable) and part.name in self._free else part

        changed = rewrite_term(replace(atom, negated=False), rename)
        assert isinstance(changed, Atom)
        first, *matches = flatten(changed, self._fresh)
        assert isinstance(first, Atom)
        return self._begin(first, atom.name, [*matches, *self._clause.body])

    def counting_strands(self, target: str) -> Iterator[Strand]:
        atoms = self._clause.atoms
        if any(is_impure(term) for term in (self._clause.head, *self._clause.body)):
            first = next(atom for atom in atoms if not atom.negated)
            orderer = self._begin(first, first.name)
            orderer.finish()
            elements = [*orderer.elements, Project(self._match_fields), Count(target, negated=False)]
            yield self._strand(Role.RECOUNT, first.name, elements, target)
            return
        for number, atom in enumerate(atoms):
            orderer = self._from_change(atom)
            # As if the row reached its table's atoms one after the other: the later ones do not see it yet.
            later = atoms[number if atom.negated else number + 1 :]
            orderer.skips = {id(other): Skip.OWN_ROW for other in later if other.name == atom.name}
            orderer.finish()
            elements = [*orderer.elements, Project(self._match_fields), Count(target, atom.negated)]
            yield self._strand(Role.COUNT, atom.name, elements, target, by_row=bool(orderer.skips))

    def maintained_aggregate(self) -> MaintainedAggregate:
        name = self._relations.hidden_name(self._clause, "matches")
        return MaintainedAggregate(name, self._clause.rule, self._head.name, self.grouping)

    def recursive_strands(self, stratum: Collection[str]) -> Iterator[Strand]:
        head = self._clause.head
        starts = [
            (Role.FOLLOW_ABSENCE if atom.negated else Role.FOLLOW, atom.name, self._from_change(atom))
            for atom in self._clause.atoms
        ]
        wanted, *matches = flatten(head, self._fresh)
        assert isinstance(wanted, Atom)
        starts.append((Role.CHECK, head.name, self._begin(wanted, head.name, [*self._clause.body, *matches])))
        nonlinear = sum(atom.name in stratum for atom in self._clause.atoms) > 1
        for role, trigger, orderer in starts:
            orderer.avoided = stratum
            orderer.finish()
            fields = wanted.fields if role is Role.CHECK else head.fields
            elements = [*orderer.elements, Project(fields), Collect(head.name, nonlinear)]
            yield self._strand(role, trigger, elements, head.name)
