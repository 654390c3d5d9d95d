"""Warnings: rules that compile, but probably do not do what their author meant."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from elements.expressions import Expression, MakeFact, Variable
from elements.program import Periodic, Relation
from elements.suggestions import did_you_mean, similar
from overlog.binding import closure, free_variables, is_bound, is_ready
from overlog.check import Relations
from overlog.declarations import Declarations
from overlog.errors import RuleError
from overlog.modules import SYSTEM_EVENTS
from overlog.plan import Planner
from overlog.syntax import Atom, Bind, Clause, Condition, Fold, Loop, Statement, Term, all_terms, variables
from overlog.tokens import Token

_SQL_HINT = "A rule reads a SQL table by sending queryData, or follows it with subscribe."
_OF_NOTHING = {"count": "0", "countdistinct": "0", "list": "[]", "set": "[]"}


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
    names = ({atom.name for atom in (each.head, *_read_atoms(each))} | _tuple_values([each]) for each in clauses)
    return not any({meant.name, used.name} <= together for together in names)


def _read_atoms(clause: Clause) -> list[Atom]:
    return [term for term in all_terms(clause.body) if isinstance(term, Atom)]


def _written(declared: Declarations) -> set[str]:
    staged = {name for stage in declared.stages for name in [*stage.outputs, stage.fault] if name}
    return staged | {clause.head.name for clause in declared.clauses} | {fact.name for fact in declared.facts}


def _tuple_values(clauses: Sequence[Clause]) -> set[str]:
    expressions = [part for clause in clauses for term in (clause.head, *clause.body) for part in term.expressions]
    return {each.name for part in expressions for each in part.walk() if isinstance(each, MakeFact)}


def _misspellings(declared: Declarations, values: set[str]) -> Iterator[str]:
    """A name on one side only is normal for a protocol's inputs and outputs, unless another is nearly the same."""
    clauses = declared.clauses
    read = {atom.name for clause in clauses for atom in _read_atoms(clause)}
    observed = {atom.name for _, clause in declared.properties for atom in _read_atoms(clause)}
    read.update(name for stage in declared.stages for name in stage.inputs)
    written = _written(declared)
    mentioned, both = read | written | values, (read | observed) & written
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
        for term in all_terms(clause.body):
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


def _used_once(results: Sequence[Term | Expression], body: Sequence[Term], outer: Collection[str]) -> Iterator[str]:
    """A variable of an aggregate in a body is its own, unless the terms around it have it too."""
    uses = Counter(variables([*results, *body]))
    here = variables([*results, *(term.pattern if isinstance(term, Fold) else term for term in body)])
    yield from (name for name in here if uses[name] == 1 and name not in outer)
    for term in body:
        if isinstance(term, Fold):
            yield from _used_once([term.argument], term.body, {*outer, *here})


def _is_spelt_out(token: Token) -> bool:
    """As opposed to coming from a macro, whose user cannot rename it."""
    file, line, column = token.position
    return file.text.split("\n")[line - 1].startswith(token.text, column - 1)


def _lone_variables(clause: Clause) -> Iterator[str]:
    """Every atom must name its location, and P2's programs all name the random field of `periodic`."""
    atoms, heads = _read_atoms(clause), [head for head, _ in clause.heads]
    excused = variables([*(atom.place for atom in atoms), *(atom for atom in atoms if atom.name == "periodic")])
    for name in dict.fromkeys(_used_once(heads, clause.body, excused)):
        uses = [one for one, after in pairwise(clause.tokens) if one[:2] == ("VARIABLE", name) and after.kind != ":"]
        if uses and not name.startswith("_") and _is_spelt_out(uses[-1]):
            others = {other for other in variables([*heads, *clause.body]) if other != name and other[0] != "_"}
            hint = f"{did_you_mean(name, sorted(others)) or ''} To match anything, write _ or _{name}.".strip()
            yield uses[-1].position.annotate("warning", f"the variable {name} is used only once", hint)


def _stray_full_stops(statements: Sequence[Statement]) -> Iterator[str]:
    """A fact that reads as the end of the rule before it: next to it or indented, and located by its variable."""
    for rule, fact in pairwise(statements):
        if rule.body is None or fact.body is not None or fact.label or fact.position.file is not rule.position.file:
            continue
        stop, shared = rule.tokens[-1].position, set(fact.head.variables()) & set(variables(rule.body))
        if shared and (fact.position.line <= stop.line + 1 or fact.position.column > rule.position.column):
            message = f"this full stop ends the rule, so {fact.head.name} is a fact for every node and not a guard"
            yield stop.annotate("warning", message, "Write a comma. If it is a fact, give it a variable of its own.")


def _ignored_guard(clause: Clause, event: Atom, relations: Relations) -> Iterator[str]:
    """An event that binds the whole group gets a result even when nothing matches, and `notin` only stops matches."""
    bound, free, aggregate = dict[str, None](), free_variables(clause), clause.aggregates[0][1]
    closure([event, *(term for term in clause.body if isinstance(term, Bind | Condition))], bound, free)
    group = [clause.head.fields[place] for place in Planner(clause, relations).grouping.group]
    if all(is_bound(part, bound) for part in [*group, clause.head.place]):
        for guard in (atom for atom in clause.atoms if atom.negated and is_ready(atom, bound, free)):
            kind, name = aggregate.kind, _short(guard.name)
            message = f"when {name} has such a row, this rule still fires, with {_OF_NOTHING.get(kind, 'null')}"
            hint = f"For notin to stop the rule, put the aggregate in the body: X := {kind}<...> of (...)."
            yield guard.position.annotate("warning", f"{message} for its {kind}", hint)


def _event_aggregates(clause: Clause, relations: Relations) -> Iterator[str]:
    if not clause.aggregates or not (event := relations.event_of(clause)):
        return
    aggregate, others = clause.aggregates[0][1], [atom for atom in clause.atoms if atom is not event]
    has_many = any(isinstance(term, Loop) for term in clause.body) or not all(atom.negated for atom in others)
    if has_many or (others and aggregate.kind != "count"):  # A count of `notin` alone is a test, which gives 0 or 1.
        yield from _ignored_guard(clause, event, relations)
    elif not others and not event.change and "~" not in event.name:
        name = _short(event.name)
        message = f"{name} is not a table, so this {aggregate.kind} covers one {name} at a time"
        hint = f"To aggregate over all of them, declare {name} with table or materialize."
        yield aggregate.position.annotate("warning", message, hint)


def _false_views(clause: Clause, relations: Relations) -> Iterator[str]:
    """A soft head over a soft body is left alone, since refreshing and expiry put it right."""
    head = relations[clause.head.name]
    if not head.is_table or clause.delete or clause.maintained or relations.event_of(clause):
        return
    soft = [atom for atom in clause.atoms if relations[atom.name].is_soft]
    if not head.is_soft or all(atom.negated for atom in soft):
        for atom in (atom for atom in soft if atom.negated):
            name = _short(atom.name)
            message = f"{name} is soft state, so this is no view: {_short(head.name)} will not follow changes of {name}"
            hint = f"Insert on {name}#delete, and delete on {name}#insert. If it is meant, fire on a table's #insert."
            yield atom.position.annotate("warning", message, hint)


def _unexplained(declared: Declarations) -> Iterator[tuple[Clause, Atom]]:
    """The uses in bodies of the relations that nothing declares, derives or exports."""
    known = _written(declared) | _tuple_values(declared.clauses) | declared.exported | {"periodic", *SYSTEM_EVENTS}
    for clause in declared.clauses:
        for atom in _read_atoms(clause):
            if atom.name not in known and not atom.position.file.is_bundled:
                relation = declared.relations[atom.name]
                if not (relation.is_table or relation.shape or relation.serial):
                    yield clause, atom


def refuse_sql_tables(declared: Declarations, sql_tables: Collection[str]) -> None:
    """`sql_tables` are in lower case. Only a running node knows them."""
    for _, atom in _unexplained(declared) if sql_tables else ():
        if (name := _short(atom.name)).lower() in sql_tables:
            hint = f"{_SQL_HINT} If clients send {name}, declare it with event."
            raise RuleError(atom.position, f"{name} is a SQL table, which a rule's body cannot match", hint)


def _possible_sql_tables(declared: Declarations) -> Iterator[str]:
    """Without the schema, a table looks like a client's event, unless that is answered or handed to the database."""
    uses = list(_unexplained(declared)) if "queryData" in declared.exported else []
    settled = {
        atom.name
        for clause, atom in uses
        if len(atom.fields) == 1 or clause.head.place != atom.place or clause.head.name in declared.exported
    }
    for _, atom in uses:
        if atom.name not in settled:
            settled.add(atom.name)
            message = f"nothing declares or derives {_short(atom.name)}, so it matches only what a client sends"
            yield atom.position.annotate("warning", message, f"If so, declare it with event. {_SQL_HINT}")


def warnings(
    declared: Declarations,
    clauses: Sequence[Clause],
    relations: Relations,
    periodics: Sequence[Periodic],
    statements: Sequence[Statement] = (),
    knows_schema: bool = False,
) -> tuple[str, ...]:
    values, properties = _tuple_values(declared.clauses), [clause for _, clause in declared.properties]
    found = [
        *_misspellings(declared, values),
        *_unprovided(declared, values),
        *_reassignments(declared.wholes),
        *_early_expiry(clauses, relations, periodics),
        *(warning for clause in (*declared.wholes, *properties) for warning in _lone_variables(clause)),
        *_stray_full_stops(statements),
        *(warning for clause in clauses for warning in _event_aggregates(clause, relations)),
        *(warning for clause in clauses for warning in _false_views(clause, relations)),
        *(() if knows_schema else _possible_sql_tables(declared)),
    ]
    return tuple(dict.fromkeys(found))
