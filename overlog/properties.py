"""Turns each property into a view of the observer: a program whose one node holds the rows of all the others.

    never split :- leader(@A), ever leader(@B), A != B.

becomes a view with a row for each match. The location of each atom is then an ordinary field:

    split~0(@O, null, [A], [B], A, B) :- leader~~0(@O, _, A), leader~~1(@O, _, B), A != B.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from elements.expressions import Constant, Expression, MakeFact, MakeList, NodeConstant, Variable, is_wildcard
from elements.program import NODE_UP, Property, Reading, Relation
from overlog.binding import binds
from overlog.check import Relations, meant_table
from overlog.errors import RuleError
from overlog.modules import SYSTEM_HEADS
from overlog.syntax import Atom, Clause, Fold, FreshVariables, Term, all_terms, calls, rewrite_term, variables

_OBSERVER = Variable("Observer'")


def _refuse_node_values(clause: Clause) -> None:
    for term in all_terms(clause.body):
        parts = [part for whole in term.expressions for part in whole.walk()]
        names = [part.name for part in parts if isinstance(part, NodeConstant)]
        names += [call.function.name for call in calls(term) if call.function.reads_node]
        names += ["choose"] if isinstance(term, Fold) and term.kind == "choose" else []
        if names:
            hint = "A property runs at no node, and follows from rows alone. Let a rule store the value in a table."
            raise clause.error(names[0], f"{names[0]} cannot be used in a property", hint)


def _with_named_wildcards(body: Sequence[Term]) -> list[Term]:
    """A match keeps the whole of its rows."""

    def named(part: Expression) -> Expression:
        return Variable(f"Any'{part.name}") if isinstance(part, Variable) and is_wildcard(part.name) else part

    return [rewrite_term(term, named) if isinstance(term, Atom) and not term.negated else term for term in body]


def _can_be_asked(atom: Atom) -> bool:
    """Whether a match's variables say which row of the rules it looks for."""
    parts = [part for field in atom.fields for part in field.walk()]
    return atom.name != NODE_UP and all(isinstance(part, Variable | Constant | MakeList) for part in parts)


def _delivered(rules: Sequence[Clause]) -> dict[str, Relation]:
    """The tuples of sys::after and its like. They are events, even if no rule reads them."""
    lasts = [rule.head.fields[-1] for rule in rules if rule.head.name in SYSTEM_HEADS]
    return {last.name: Relation(last.name, len(last.parts)) for last in lasts if isinstance(last, MakeFact)}


class Observer:
    def __init__(self, observed: dict[str, Relation], rules: Sequence[Clause]) -> None:
        self.relations = Relations({})
        self.readings: dict[Reading, str] = {}
        self.views: list[Clause] = []
        self.properties: list[Property] = []
        self._observed = _delivered(rules) | observed | {NODE_UP: Relation(NODE_UP, 1, is_table=True)}
        self._copies = FreshVariables("_#Copy")
        self._add_table("always~", 1)

    def _add_table(self, name: str, arity: int) -> None:
        self.relations.add_table(name, arity)
        self.relations.declared_tables[name] = None

    def add(self, kind: str, clause: Clause) -> None:
        _refuse_node_values(clause)
        self._refuse_events_apart(clause)
        body = _with_named_wildcards(clause.body)
        atoms = [term for term in body if isinstance(term, Atom) and not term.negated]
        bound = {name for term in body for name in binds(term)}
        names = [name for name in dict.fromkeys(variables(body)) if name in bound and name.isidentifier()]
        if kind == "sometimes":  # One row says all that there is to say.
            atoms, names = [], []
        fields = _OBSERVER, Constant(None), *(MakeList(atom.fields) for atom in atoms), *map(Variable, names)
        head = replace(clause.head, name=f"{clause.rule.label}~{len(self.views)}", fields=fields)
        self._add_table(head.name, len(fields))
        terms = [self._gathered(term, kind) for term in body]
        if not any(isinstance(term, Atom) and not term.negated for term in terms):
            terms.insert(0, Atom("always~", (_OBSERVER,), head.position, 0))
        self.views.append(replace(clause, head=head, body=tuple(terms)))
        readings = tuple([self._reading(atom, kind) for atom in atoms])
        text = " ".join(token.text for token in clause.tokens)
        negated = [term for term in body if isinstance(term, Atom) and term.negated and not term.change]
        absences = tuple([MakeFact(atom.fields, atom.name) for atom in negated if _can_be_asked(atom)])
        self.properties.append(Property(kind, clause.rule, head.name, readings, tuple(names), text, absences))

    def _refuse_events_apart(self, clause: Clause) -> None:
        """A step is one node's, so events at two nodes would never meet, and the property would seem to hold."""

        def events(terms: Iterable[Term]) -> list[Atom]:
            atoms = [term for term in terms if isinstance(term, Atom) and not term.ever]
            return [atom for atom in atoms if atom.change or not self._relation(atom).is_table]

        placed = [atom for atom in events(clause.body) if not any(map(is_wildcard, atom.place.variables()))]
        inner = [atom for fold in clause.folds for atom in events(fold.atoms)]
        for atom in [*inner, *(atom for atom in placed if atom.place != placed[0].place)]:
            name = atom.name.rpartition("::")[2] + (f"#{atom.change}" if atom.change else "")
            hint = f"Write ever {name} for all that have happened, or read a table."
            raise RuleError(atom.position, f"{name} is an event, which lasts for one step of one node", hint)

    def _gathered(self, term: Term, kind: str) -> Term:
        if isinstance(term, Fold):
            return replace(term, body=tuple([self._gathered(each, kind) for each in term.body]))
        if not isinstance(term, Atom):
            return term
        name = self.readings.setdefault(self._reading(term, kind), f"{term.name}~~{len(self.readings)}")
        self._add_table(name, len(term.fields) + 2)
        return Atom(name, (_OBSERVER, self._copies(), *term.fields), term.position, 0, negated=term.negated)

    def _reading(self, atom: Atom, kind: str) -> Reading:
        relation = self._relation(atom)
        if atom.change and not (relation.is_table and atom.change in ("insert", "delete") and atom.name != NODE_UP):
            message = f"a property cannot read {atom.name}#{atom.change}"
            raise RuleError(atom.position, message, "It reads the #insert and #delete of a table that rules keep.")
        change = atom.change or (None if relation.is_table else "event")
        if change and not atom.ever and kind == "finally never":
            hint = f"To ask whether it has happened, write ever {atom.name.rpartition('::')[2]}."
            raise RuleError(atom.position, f"{atom.name} is an event here, and none is left when the run ends", hint)
        return Reading(atom.name, len(atom.fields), atom.location or 0, change, atom.ever)

    def _relation(self, atom: Atom) -> Relation:
        """A misspelt name would match nothing, and so pass for a property that holds."""
        relation = self._observed.get(atom.name)
        if relation is None:
            if atom.name == "periodic" or atom.name.startswith("sys::"):
                hint = "Let a rule derive an event or a row from it, and read that."
                raise RuleError(atom.position, f"a property cannot read {atom.name}", hint)
            hint = meant_table(atom.name, self._observed) or "If only other nodes' files have it, declare it here too."
            raise RuleError(atom.position, f"no rule or declaration has the relation {atom.name}", hint)
        if relation.arity is not None and relation.arity != len(atom.fields):
            raise RuleError(atom.position, f"{atom.name} has {len(atom.fields)} fields here, but {relation.arity}")
        if relation.arity is not None and relation.location != atom.location:
            raise RuleError(atom.position, f"{atom.name} needs @ at its location, field {relation.location + 1}")
        return relation
