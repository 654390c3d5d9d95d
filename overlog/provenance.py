"""Makes views that cycle across nodes retract.

Counting cannot: around a cycle, rows keep each other alive. So each row in such a cycle gets one more field, the
shipped rows that it rests on, and a row is not shipped if it is among them. The field is outside the key, so a
table holds one derivation of each row, and another takes over when that one goes.
"""

from dataclasses import replace

from elements.expressions import Call, Constant, Expression, MakeList, Operation, Variable
from elements.program import Shipment
from elements.registry import FUNCTIONS
from overlog.check import Relations
from overlog.cycles import components
from overlog.syntax import Atom, Bind, Clause, Condition, FreshVariables, Term


def _call(name: str, *arguments: Expression) -> Call:
    return Call(arguments, FUNCTIONS[name])


def _annotated_name(name: str) -> str:
    """An outbox or an inbox has one reader, so it changes in place. The tables of an aggregate have a second ~."""
    return name if name.count("~") == 1 else f"{name}~rests"


def _annotated(atom: Atom, rests_on: Expression) -> Atom:
    return replace(atom, name=_annotated_name(atom.name), fields=(*atom.fields, rests_on))


def _annotate_clause(clause: Clause, cycle: tuple[str, ...], inboxes: dict[str, str]) -> Clause:
    fresh = FreshVariables("Rests")
    parts: list[Expression] = []
    body: list[Term] = []
    for term in clause.body:
        if isinstance(term, Atom) and term.name in cycle and not term.negated and not clause.aggregates:
            parts.append(fresh())
            term = _annotated(term, parts[-1])
        body.append(term)
    if clause.head.name in inboxes:
        own = fresh()
        body.append(
            Bind(own, _call("f_hash", MakeList((Constant(inboxes[clause.head.name]), *clause.head.fields[1:]))))
        )
        body += [Condition(Operation((_call("f_member", part, own),), "!")) for part in parts]
        parts.append(MakeList((own,)))
    rests_on = Constant(()) if not parts else parts[0] if len(parts) == 1 else _call("f_union", *parts)
    return replace(clause, head=_annotated(clause.head, rests_on), body=tuple(body))


def _annotate_table(name: str, relations: Relations, writer: Clause, is_inbox: bool) -> list[Clause]:
    relation = relations[name]
    arity = relation.arity or 0
    every_field = tuple([place for place in range(arity) if place != relation.location])
    key = (*every_field, arity) if is_inbox else every_field if relation.key is None else relation.key
    relations[_annotated_name(name)] = replace(relation, name=_annotated_name(name), arity=arity + 1, key=key)
    if _annotated_name(name) == name:
        return []
    relations[name] = replace(relation, durable=False, size=float("inf"), annotated_in=_annotated_name(name))
    plain = Atom(name, tuple([Variable(f"V{n}") for n in range(arity)]), writer.head.position, relation.location)
    return [replace(writer, head=plain, body=(_annotated(plain, Variable("Rests")),))]


def annotate_cycles(
    clauses: list[Clause], shipments: list[Shipment], relations: Relations
) -> tuple[list[Clause], list[Shipment]]:
    views = [clause for clause in clauses if clause.maintained and not clause.aggregates]
    edges = [(atom.name, clause.head.name) for clause in views for atom in clause.atoms if not atom.negated]
    inboxes = {shipment.outbox: shipment.inbox for shipment in shipments}
    for cycle in components((), [*edges, *inboxes.items()]) if shipments else ():
        if len(cycle) == 1 or not any(name in inboxes for name in cycle):
            continue
        mirrors = []
        for name in cycle:
            writer = next((clause for clause in views if clause.head.name == name), views[0])
            mirrors += _annotate_table(name, relations, writer, name in inboxes.values())
        clauses = [_annotate_clause(c, cycle, inboxes) if c.maintained and c.head.name in cycle else c for c in clauses]
        clauses += mirrors
        shipments = [replace(shipment, cyclic=True) if shipment.inbox in cycle else shipment for shipment in shipments]
    return clauses, shipments
