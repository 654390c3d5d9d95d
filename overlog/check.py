"""Checks each rule, decides what kind it is, and puts it in the plain form that later passes expect."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from elements.expressions import Constant, Expression, MakeFact, MakeList, Variable, is_wildcard, written
from elements.program import Periodic, Relation
from elements.suggestions import did_you_mean
from elements.values import Fact
from overlog.binding import closure, flatten, free_variables, free_within
from overlog.errors import RuleError
from overlog.literals import constant_value
from overlog.modules import SYSTEM_EVENTS, SYSTEM_HEADS
from overlog.names import left_out
from overlog.syntax import (
    Atom,
    Bind,
    Clause,
    Fold,
    FreshVariables,
    Loop,
    Term,
    all_terms,
    calls,
    is_random,
    pattern_variables,
    variables,
)

_CHANGES = ("insert", "delete", "expire", "refresh")


class Relations(dict[str, Relation]):
    """The program's relations, to which the passes add hidden ones."""

    def __init__(self, declared: dict[str, Relation]) -> None:
        super().__init__(declared)
        self.declared_tables = dict.fromkeys(name for name, relation in declared.items() if relation.is_table)
        self._stems: Counter[str] = Counter()

    def hidden_name(self, clause: Clause, detail: object = "") -> str:
        """A name that comes from the rule's shape, so that nodes with other macro values or comments agree on it."""
        shape = [clause.rule.module, detail, clause.head.name, *(atom.name for atom in clause.atoms)]
        stem = f"{clause.head.name.partition('~')[0]}~{hashlib.sha1(repr(shape).encode()).hexdigest()[:6]}"
        stem = stem.removeprefix("sys::")
        self._stems[stem] += 1
        return stem if self._stems[stem] == 1 else f"{stem}.{self._stems[stem]}"

    def add_event(self, name: str, arity: int) -> None:
        self[name] = Relation(name, arity)

    def add_table(self, name: str, arity: int) -> None:
        self[name] = Relation(name, arity, is_table=True, key=tuple(range(1, arity)))

    def event_of(self, clause: Clause) -> Atom | None:
        return next((atom for atom in clause.atoms if self.is_event(atom)), None)

    def is_event(self, atom: Atom) -> bool:
        return atom.change is not None or atom.name not in self or not self[atom.name].is_table


def _check_atoms(clause: Clause, relations: Relations) -> None:
    head = clause.head
    tables = relations.declared_tables
    if head.change or head.name in SYSTEM_EVENTS or head.name == "periodic":
        raise RuleError(head.position, f"only the runtime makes {head.name}{'#' + head.change if head.change else ''}")
    if clause.delete and head.name not in tables:
        raise RuleError(head.position, f"cannot delete from {head.name}: it is not a table", _table_hint(head, tables))
    for fold in (term for term in all_terms(clause.body) if isinstance(term, Fold)):
        _check_fold(fold, relations, tables)
    for atom in (term for term in all_terms(clause.body) if isinstance(term, Atom)):
        if atom.ever:
            raise RuleError(atom.position, "only a property can use ever", "A rule can keep the rows in a table.")
        if atom.name in SYSTEM_HEADS:
            raise RuleError(atom.position, f"{atom.name} can only be a rule's head")
        if atom.change and atom.change not in _CHANGES:
            raise RuleError(atom.position, f"unknown change #{atom.change}", "There are #insert, #delete and #expire.")
        if (atom.negated or atom.change) and atom.name not in tables:
            need = "notin" if atom.negated else f"#{atom.change}"
            raise RuleError(
                atom.position, f"{need} needs a table, and {atom.name} is an event", _table_hint(atom, tables)
            )
        if atom.negated and atom.change:
            raise RuleError(atom.position, f"notin needs a table, and {atom.name}#{atom.change} is an event")
    events = [atom for atom in clause.atoms if relations.is_event(atom)]
    if len(events) > 1:
        message = f"a body has at most one event, but this has {events[0].name} and {events[1].name}"
        misspelt = next((atom for atom in events if meant_table(atom.name, tables)), events[1])
        raise RuleError(events[1].position, message, _table_hint(misspelt, tables))
    if all(atom.negated for atom in clause.atoms):
        raise RuleError(head.position, f"the rule for {head.name} needs an event or a table in its body")


def _check_fold(fold: Fold, relations: Relations, tables: Collection[str]) -> None:
    for atom in fold.atoms:
        if relations.is_event(atom):
            hint = "Put the event outside the parentheses." if atom.change else _table_hint(atom, tables)
            raise RuleError(atom.position, f"an aggregate in a body reads tables, and {atom.name} is an event", hint)
        if atom.place != fold.place:
            message = f"an aggregate in a body takes its tables from one location, but {atom.name} is at another"
            raise RuleError(atom.position, message, "Aggregate at each, and combine the results.")


def meant_table(name: str, tables: Collection[str], cutoff: float = 0.7) -> str | None:
    """A hint, if this event looks like one of the tables."""
    short = name.rpartition("::")[2]
    if private := next((table for table in tables if table.endswith(f"::{short}")), None):
        return f"The table {short} is private to module {private.partition('::')[0]}, which does not export it."
    return did_you_mean(name, tables, cutoff)


def _table_hint(atom: Atom, tables: Collection[str]) -> str:
    hint = f"To store {atom.name}, declare it with table or materialize."
    if any(table.startswith("db::") for table in tables):
        hint += " A rule reads a SQL table by sending queryData, or follows it with subscribe."
    return meant_table(atom.name, tables) or hint


def _needs(term: Term) -> list[str]:
    if isinstance(term, Fold):
        return sorted(term.inputs)
    return variables([term.value] if isinstance(term, Bind) else [term.items] if isinstance(term, Loop) else [])


def _check_variables(clause: Clause) -> None:
    bound: dict[str, None] = {}
    free = free_variables(clause)
    stuck = closure(clause.body, bound, free)
    needed = [name for term in stuck for name in _needs(term)]
    head = [part for part in clause.head.fields if not clause.delete or part is clause.head.place]
    patterns = [part for part in clause.head.fields if clause.delete]
    wild = {name for part in patterns for name in pattern_variables(part) if is_wildcard(name)}
    unbound = [n for n in (*needed, *variables(stuck), *variables(head)) if n not in bound and n not in free]
    unbound += [name for name in variables(patterns) if name not in bound and name not in wild]
    _refuse_unbound(clause, unbound, bound)
    for fold in (term for term in all_terms(clause.body) if isinstance(term, Fold)):
        bound, free = dict.fromkeys(fold.inputs), free_within(fold)
        places = [name for name in variables([fold.place] if fold.atoms else []) if name not in bound]
        used = variables([*closure(fold.body, bound, free), fold.argument])
        _refuse_unbound(clause, places + [name for name in used if name not in bound and name not in free], bound)


def _refuse_unbound(clause: Clause, unbound: Sequence[str], bound: Collection[str]) -> None:
    if unbound:
        name = next((name for name in unbound if "'" not in name), unbound[0])
        if problem := left_out(name):
            raise clause.error(problem.partition(" ")[0], problem)
        name = written(name)
        hint = did_you_mean(name, bound) or ("Is a #define or -D missing?" if name.isupper() and name[2:] else None)
        if name in variables([term for fold in clause.body if isinstance(fold, Fold) for term in fold.body]):
            hint = f"An aggregate does not bind {name} for the rule. Bind it in a term outside the parentheses."
        raise clause.error(name, f"the variable {name} is not bound", hint)


def _check_aggregates(clause: Clause, has_event: bool) -> None:
    for place, aggregate in clause.aggregates:
        if not has_event and (aggregate.kind == "choose" or place == clause.head.location):
            what = "choose" if aggregate.kind == "choose" else f"{aggregate.kind} over the location"
            raise RuleError(aggregate.position, f"{what} needs an event in the body")


def _replace_periodic(clause: Clause, relations: Relations, periodics: list[Periodic]) -> Clause:
    atom = next((atom for atom in clause.atoms if atom.name == "periodic"), None)
    if atom is None:
        return clause
    if not 3 <= len(atom.fields) <= 6 or atom.location != 0:
        hint = "The form is periodic(@N, E, Period[, Count[, Delay[, Jitter]]])."
        raise RuleError(atom.position, "periodic has 3 to 6 fields, with the location first", hint)
    names = "period", "count", "delay", "jitter"
    given = [
        constant_value(p, atom.position, f"the {n} of periodic") for n, p in zip(names, atom.fields[2:], strict=False)
    ]
    for name, value in zip(names, given, strict=False):
        if not isinstance(value, int if name == "count" else int | float) or not 0 <= value < 1e15:
            raise RuleError(atom.position, f"the {name} of periodic must be a number from 0")
    defaults = [None, 0, given[0], 0]
    period_s, count, delay_s, jitter_s = given + defaults[len(given) :]
    if not period_s and not count:
        raise RuleError(atom.position, "periodic with period 0 needs a count, or it would never end")
    event = "periodic~" + relations.hidden_name(clause, (clause.rule.file, given)).partition("~")[2]
    relations.add_event(event, 2)
    periodics.append(Periodic(clause.rule, event, period_s, count, delay_s, jitter_s))
    timer = replace(atom, name=event, fields=atom.fields[:2])
    return replace(clause, body=tuple([timer if term is atom else term for term in clause.body]))


def _computed_first(negated: Atom, free: set[str], fresh: FreshVariables) -> list[Term]:
    """A field that fails must drop the derivation, and not pass for the absence of a row."""
    terms: list[Term] = []

    def plain(part: Expression) -> Expression:
        if isinstance(part, MakeList | MakeFact):
            return replace(part, parts=tuple(map(plain, part.parts)))
        if not part.can_fail() or free.intersection(part.variables()):
            return part
        terms.append(Bind(variable := fresh(), part))
        return variable

    atom = replace(negated, fields=tuple(map(plain, negated.fields)))
    return [*terms, atom]


def _plain(clause: Clause) -> Clause:
    """Every body location becomes a variable, and every positive atom's field a variable or a constant."""
    fresh, free = FreshVariables("F"), free_variables(clause)
    places: dict[Expression, Variable] = {}

    def placed(atom: Atom, is_head: bool = False) -> Atom:
        if isinstance(atom.place, Variable) or (is_head and atom.place not in places):
            return atom
        place = places.setdefault(atom.place, places.get(atom.place) or fresh())
        return replace(atom, fields=tuple([place if n == atom.location else f for n, f in enumerate(atom.fields)]))

    body = _plain_terms(clause.body, (), free, placed, fresh)
    heads = [(placed(head, is_head=True), delete) for head, delete in clause.heads]
    body[:0] = [Bind(old, new, symmetric=True) for old, new in places.items()]
    return replace(clause, body=tuple(body)).with_heads(heads)


def _given(term: Term) -> list[str]:
    """The variables that a term may bind for the others."""
    if isinstance(term, Atom):
        return [] if term.negated else [name for part in term.fields for name in pattern_variables(part)]
    return pattern_variables(term.pattern) if isinstance(term, Bind | Loop | Fold) else []


def _plain_terms(
    terms: Sequence[Term], outer: Collection[str], free: set[str], placed: Callable[[Atom], Atom], fresh: FreshVariables
) -> list[Term]:
    body: list[Term] = []
    for term in terms:
        if isinstance(term, Atom):
            body += _computed_first(placed(term), free, fresh) if term.negated else flatten(placed(term), fresh)
        elif isinstance(term, Fold):
            around = {*outer, *(name for other in terms if other is not term for name in _given(other))}
            fold = replace(term, inputs=frozenset(around.intersection(variables([term.argument, *term.body]))))
            inner = _plain_terms(fold.body, fold.inputs, free_within(fold), placed, fresh)
            place = [name for atom in fold.atoms[:1] for name in placed(atom).place.variables()]
            body.append(replace(fold, body=tuple(inner), inputs=fold.inputs.union(place)))
        else:
            body.append(term)
    return body


def _is_no_tuple(value: Expression) -> bool:
    return isinstance(value, MakeList) or (isinstance(value, Constant) and type(value.value) is not Fact)


def _may_cancel(head: Atom) -> bool:
    """A sys::after whose delay is null ignores its last field."""
    return head.name == "sys::after" and not (isinstance(delay := head.fields[2], Constant) and delay.value is not None)


def _check_timer_tuple(clause: Clause, relations: Relations) -> None:
    """A tuple that is written where it is delivered can be checked now, rather than when it is."""
    value = clause.head.fields[-1]
    is_delivered = clause.head.name in ("sys::emit", "sys::after", "sys::afterSync")
    if is_delivered and _is_no_tuple(value) and not _may_cancel(clause.head):
        hint = "Write the tuple to deliver, such as tick(@N)."
        raise RuleError(clause.head.position, f"{clause.head.name} delivers a tuple, and {value} is not one", hint)
    if is_delivered and isinstance(value, MakeFact) and value.name in relations:
        arity = relations[value.name].arity
        if arity is not None and arity != len(value.parts):
            name = value.name.rpartition("::")[2]
            raise clause.error(name, f"{value.name} has {len(value.parts)} fields here, but {arity} elsewhere")


def check(clause: Clause, relations: Relations, periodics: list[Periodic]) -> list[Clause]:
    """Heads that fire for each match stay together. A view or an aggregate gets a clause of its own."""
    for each in clause.split():
        _check_atoms(each, relations)
        _check_timer_tuple(each, relations)
    clauses = [_classified(each, relations) for each in _plain(_replace_periodic(clause, relations, periodics)).split()]
    apart = [each for each in clauses if each.maintained or each.aggregates]
    firing = [each for each in clauses if not (each.maintained or each.aggregates)]
    together = [firing[0].with_heads([each.heads[0] for each in firing])] if firing else []
    if len(together + apart) > 1:
        _check_repeatable(apart[0], relations)
    return together + apart if firing[:1] == clauses[:1] else apart + together


def _check_repeatable(clause: Clause, relations: Relations) -> None:
    """The body runs again for this head, and must find the same matches."""
    places = {term.place for term in all_terms(clause.body) if isinstance(term, Atom)}
    if any(map(is_random, clause.body)) or (len(places) > 1 and relations.event_of(clause)):
        message = "a head with an aggregate cannot share a body that is random, or that spans nodes"
        raise RuleError(clause.head.position, message, "Write it in the body, as X := count<*> of (...).")


def _classified(clause: Clause, relations: Relations) -> Clause:
    _check_variables(clause)
    has_event = relations.event_of(clause) is not None
    _check_aggregates(clause, has_event)
    if has_event:
        return clause
    involved = [relations[atom.name] for atom in (clause.head, *clause.atoms)]
    is_view = not clause.delete and all(each.is_table and each.lifetime_s == math.inf for each in involved)
    impure = [call for term in (clause.head, *clause.body) for call in calls(term) if call.function.reads_node]
    if is_view and impure:
        name = impure[0].function.name
        table = clause.atoms[0].name
        hint = f"A view must follow from its tables alone. To fire once for each new row, write {table}#insert."
        raise clause.error(name, f"{name} cannot be used in a view", hint)
    choice = next((term for term in all_terms(clause.body) if isinstance(term, Fold) and term.kind == "choose"), None)
    if choice and (is_view or clause.aggregates):
        raise RuleError(choice.position, "choose needs an event in the body")
    return replace(clause, maintained=is_view or bool(clause.aggregates))
