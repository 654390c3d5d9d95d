"""Sorts statements into declarations, facts and clauses, and works out what each relation is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from elements.expressions import Constant, Expression, MakeList, NodeConstant, Variable, written
from elements.program import InitialFact, Relation, Rule
from elements.registry import ELEMENTS
from elements.suggestions import did_you_mean, similar
from elements.values import Value
from overlog.errors import Position, RuleError
from overlog.literals import constant_value
from overlog.modules import SYSTEM_EVENTS, SYSTEM_HEADS
from overlog.names import Names, left_out
from overlog.parse import as_atom
from overlog.parse_declaration import EVENT_OPTIONS, meant_word
from overlog.schema import Schema, no_such_field
from overlog.syntax import (
    Aggregated,
    Applied,
    Atom,
    Clause,
    Declaration,
    FieldDeclaration,
    Owner,
    Statement,
    Symbol,
    all_terms,
    rewrite,
)
from overlog.tokens import Token
from overlog.typecheck import typed

_WATCH_FLAGS = {"insert": "ia", "delete": "dz", "refresh": "r", "event": "c", "send": "sh"}
_FORMS = {
    "materialize": "materialize(name, Lifetime, Size, keys(1, 2)).",
    "watch": "watch(name).",
    "watchmod": 'watchmod(name, "flags").',
    "durable": "durable(name).",
    "deferred": "deferred(name).",
    "serial": "serial(name).",
    "stage": 'stage("Element", in, out). or stage("Element", in, out, fault).',
}


@dataclass(frozen=True)
class StageStatement:
    rule: Rule
    element: Callable[..., object]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    fault: str | None  # The event that says that the element has failed.


@dataclass
class Declarations:
    relations: dict[str, Relation] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    wholes: list[Clause] = field(default_factory=list)  # The rules as written, each with all its heads.
    clauses: list[Clause] = field(default_factory=list)  # One for each head.
    ownerships: list[Clause] = field(default_factory=list)  # What `owned by` stands for.
    properties: list[tuple[str, Clause]] = field(default_factory=list)  # Each after its kind.
    facts: list[InitialFact] = field(default_factory=list)
    stages: list[StageStatement] = field(default_factory=list)
    watches: dict[str, frozenset[str]] = field(default_factory=dict)
    positions: dict[str, Position] = field(default_factory=dict)  # Where each relation is first mentioned.
    exported: set[str] = field(default_factory=set)


class _Reader:
    def __init__(self, schema: Schema) -> None:
        self.result = Declarations()
        self._schema, self._modules, self._names = schema, schema.modules, Names(schema)
        self._tables: dict[str, tuple[tuple[float, float, tuple[int, ...]], Position]] = {}
        self._flags: dict[tuple[str, str], Position] = {}
        self._arities: dict[str, tuple[int, Position]] = {}
        self._locations: dict[str, tuple[int, Position]] = {}
        self._facts: list[tuple[Rule, Atom]] = []
        self._fact_rules: dict[tuple[str, str], Rule] = {}
        self._stage_relations: dict[str, Position] = {}
        self._events: dict[str, Position] = {}
        self._owned: list[tuple[Rule, Statement, Owner]] = []
        self._shapes = {name: each.shape for name, each in schema.tuples.items()}

    def declare(self, declaration: Declaration) -> None:
        """Before any rule is read, so that an error blames the rule."""
        if declaration.location is None:
            return
        position, options = declaration.name.position, declaration.options
        name = self._names.relation(declaration.name.text, position)
        self.result.positions.setdefault(name, position)
        self._arities[name] = len(declaration.fields), position
        self._locations[name] = declaration.location, position
        self._flags |= {(flag, name): position for flag in ("durable", "deferred", *EVENT_OPTIONS) if flag in options}
        if declaration.kind == "event":
            self._events[name] = position
            if "batched" in options:
                self._check_batched(name, declaration.fields[-1])
            return
        key = [self._place(name, field) for field in declaration.key] or range(len(declaration.fields))
        limits = options.get("lifetime"), options.get("size")
        self._add_table(name, position, limits, () if "keyless" in options else key, position)

    def _check_batched(self, name: str, last: FieldDeclaration) -> None:
        shape = self._shapes[name].fields[last.name.text]
        if last.is_location or shape.base != "list" or shape.fields:
            message = f"{self._shapes[name]} is batched, so its last field must be a list"
            raise RuleError(last.name.position, message, "Give it a type, as in Items: list or Items: [integer].")

    def _place(self, relation: str, field: Token) -> int:
        if relation not in self._shapes:
            raise RuleError(field.position, f"the fields of {relation} have no names", "Declare it with table.")
        if field.text not in self._shapes[relation].fields:
            raise no_such_field(self._shapes[relation], field.text, field.position)
        return list(self._shapes[relation].fields).index(field.text)

    def _ownership(self, rule: Rule, statement: Statement, owner: Owner) -> Clause:
        """delete owned(@N, Fields) :- owner#delete(@N, Fields), notin owner(@N, Fields)."""
        position, relations = owner.name.position, self.result.relations
        owned = relations[self._names.relation(statement.head.name, position)]
        parent = relations.get(self._names.relation(owner.name.text, position))
        if parent is None or not parent.is_table or parent.arity is None:
            hint = did_you_mean(owner.name.text, [name.rpartition("::")[2] for name in self._tables])
            raise RuleError(position, f"the owner {owner.name.text} is not a table", hint)
        links = [(parent.location, owned.location)]
        for number, (theirs, ours) in enumerate(owner.links):
            is_named = theirs or (parent.shape and ours.text in parent.shape.fields)
            by_key = parent.key if not is_named and len(parent.key or ()) == len(owner.links) else None
            own_place = self._place(owned.name, ours)
            links.append((by_key[number] if by_key else self._place(parent.name, theirs or ours), own_place))

        def atom(relation: Relation, side: int, tag: str) -> Atom:
            given = {link[side]: f"Owner'{number}" for number, link in reversed(list(enumerate(links)))}
            fields = tuple([Variable(given.get(n, f"_#{tag}{n}")) for n in range(relation.arity or 0)])
            return Atom(relation.name, fields, position, relation.location)

        body = replace(atom(parent, 0, "gone"), change="delete"), replace(atom(parent, 0, "other"), negated=True)
        return Clause(rule, statement.tokens, atom(owned, 1, "owned"), body, delete=True)

    def read(self, statement: Statement) -> None:
        head = statement.head
        if not statement.declaration:
            self._names.refuse_names_in_parentheses(statement.tokens)
        if statement.declaration:
            for owner in statement.declaration.owners:
                rule = self._rule(statement, f"{head.name} owned by {owner.name.text}", is_implied=True)
                self._owned.append((rule, statement, owner))
        elif statement.claim:
            self.result.properties.append((statement.claim, self._property(statement)))
        elif statement.body is not None:
            atom = self._names.head(as_atom(head))
            others = tuple([(self._names.head(as_atom(other)), delete) for other, delete in statement.others])
            body = tuple(map(self._names.term, statement.body))
            clause = Clause(
                self._rule(statement, head.name), statement.tokens, atom, body, statement.delete, others=others
            )
            for each in atom, *(other for other, _ in others), *(t for t in all_terms(body) if isinstance(t, Atom)):
                if each.location is None:
                    hint = f"Mark the field that holds the node's address: {each.name.rpartition('::')[2]}(@N, ...)."
                    if statement.label in ("never", "sometimes"):
                        hint = f"A property takes no fields: {statement.label} {head.name} :- ..."
                    raise RuleError(each.position, f"{each.name} has no location", hint)
                self._use(each)
            self.result.wholes.append(typed(clause, self._schema))
            self.result.clauses += self.result.wholes[-1].split()
        elif head.name in _FORMS and not head.marks:
            self._declare(statement)
        else:
            if any(isinstance(part, Symbol) for part in head.parts[:1]) and similar(head.name, _FORMS):
                raise RuleError(head.position, f"unknown declaration {head.name}", did_you_mean(head.name, _FORMS))
            atom = self._names.head(as_atom(head))
            self._use(atom)
            # One counter for all the facts of a relation in a file, of which there can be thousands.
            key = statement.position.file.name, atom.name
            if key not in self._fact_rules:
                self._fact_rules[key] = self._rule(statement, head.name)
            rule = self._fact_rules[key]
            self._facts.append((rule, typed(Clause(rule, statement.tokens, atom, ()), self._schema).head))

    def _property(self, statement: Statement) -> Clause:
        """It is none of the program's rules, and leaves the relations as they would be without it."""
        file, line, _ = statement.position
        name, module = statement.head.name, self._modules.module(file)
        rule = Rule(len(self.result.properties), name, Path(file.name).name, line, module)
        body = tuple(map(Names(self._schema, in_property=True).term, statement.body or ()))
        for atom in all_terms(body):
            if isinstance(atom, Atom) and atom.location is None:
                hint = f"For any node, write {atom.name.rpartition('::')[2]}(@_, ...)."
                raise RuleError(atom.position, f"{atom.name} has no location", hint)
        head = Atom(f"{name}~", (Constant(None),), statement.head.position, 0)
        return typed(Clause(rule, statement.tokens, head, body), self._schema)

    def _rule(self, statement: Statement, default_label: str, is_implied: bool = False) -> Rule:
        file, line, _ = statement.position
        module, strict = self._modules.module(file), self._modules.is_strict(file)
        label = statement.label or default_label
        rule = Rule(len(self.result.rules), label, Path(file.name).name, line, module, strict, is_implied)
        self.result.rules.append(rule)
        return rule

    def _use(self, atom: Atom) -> None:
        self.result.positions.setdefault(atom.name, atom.position)
        if not atom.fields:
            raise RuleError(atom.position, f"{atom.name} needs at least a location field")
        if atom.name == "periodic":
            return
        arity = SYSTEM_HEADS.get(atom.name) or SYSTEM_EVENTS.get(atom.name)
        if arity and (len(atom.fields), atom.location or 0) != (arity, 0):
            raise RuleError(atom.position, f"{atom.name} has {arity} fields, with the location first")
        arity, first = self._arities.setdefault(atom.name, (len(atom.fields), atom.position))
        if arity != len(atom.fields):
            raise RuleError(atom.position, f"{atom.name} has {len(atom.fields)} fields here, but {arity} at {first}")
        if atom.location is not None:
            location, first = self._locations.setdefault(atom.name, (atom.location, atom.position))
            if location != atom.location:
                message = f"{atom.name} is located by field {atom.location + 1} here, but by {location + 1} at {first}"
                raise RuleError(atom.position, message)

    def _name(self, head: Applied, part: Expression) -> str:
        if not isinstance(part, Symbol):
            raise RuleError(head.position, f"{head.name} needs a relation's name", f"The form is {_FORMS[head.name]}")
        if "::" in part.name and head.name.startswith("watch"):
            return part.name
        name = self._names.relation(part.name, part.position)
        if (name == "periodic" or name.startswith("sys::")) and head.name not in ("watch", "watchmod", "stage"):
            raise RuleError(part.position, f"{name} is built in")
        self.result.positions.setdefault(name, part.position)
        return name

    def _constant(self, head: Applied, part: Expression, what: str) -> Value:
        return constant_value(self._names.expression(part), head.position, what)

    def _declare(self, statement: Statement) -> None:
        head = statement.head
        if len(head.parts) not in {"materialize": (4,), "watchmod": (2,), "stage": (3, 4)}.get(head.name, (1,)):
            raise RuleError(
                head.position, f"{head.name} has the wrong number of arguments", f"The form is {_FORMS[head.name]}"
            )
        if head.name == "stage":
            self._declare_stage(statement)
            return
        name = self._name(head, head.parts[0])
        if head.name == "materialize":
            self._declare_table(head, name)
        elif head.name.startswith("watch"):
            flags = str(self._constant(head, head.parts[1], "the flags")) if head.parts[1:] else "idc"
            kinds = {kind for kind, letters in _WATCH_FLAGS.items() if set(letters) & set(flags)}
            self.result.watches[name] = self.result.watches.get(name, frozenset()) | kinds
        else:
            self._flags[head.name, name] = head.position

    def _declare_table(self, head: Applied, name: str) -> None:
        keys = head.parts[3]
        if not isinstance(keys, Applied) or keys.name != "keys":
            raise RuleError(head.position, f"{name} needs keys(...)", f"The form is {_FORMS['materialize']}")
        positions = [self._constant(keys, part, "a key position") for part in keys.parts]
        if not all(type(position) is int and position >= 1 for position in positions):
            raise RuleError(keys.position, f"a key position of {name} is out of range: positions start at 1")
        self._add_table(name, head.position, head.parts[1:3], [position - 1 for position in positions], keys.position)

    def _add_table(
        self, name: str, position: Position, limits: Sequence[Expression | None], key: Sequence[int], key_at: Position
    ) -> None:
        def limit(what: str, part: Expression | None) -> float:
            what = f"the {what} of {name}"
            value = constant_value(self._names.expression(part), position, what) if part else math.inf
            if not isinstance(value, int | float) or not value >= 0 or 1e300 < value < math.inf:
                raise RuleError(position, f"{what} must be a number from 0, or infinity")
            return value

        if key and name in self._shapes:  # So that it agrees with a materialize that does or does not count that field.
            key = [*key, self._locations[name][0]]
        shape = limit("lifetime", limits[0]), limit("size", limits[1]), tuple(sorted(set(key)))
        earlier, first = self._tables.setdefault(name, (shape, key_at))
        if earlier != shape:
            raise RuleError(position, f"{name} is declared differently at {first}")

    def _declare_stage(self, statement: Statement) -> None:
        head = statement.head
        name = str(self._constant(head, head.parts[0], "the element's name"))
        if name not in ELEMENTS:
            hint = did_you_mean(name, ELEMENTS) or ""
            hint = f"{hint} A plugin's elements need @p2node.element, and --plugin.".strip()
            raise RuleError(head.position, f"unknown element {name}", hint)
        inputs, outputs = (
            tuple([self._name(head, each) for each in (part.parts if isinstance(part, MakeList) else (part,))])
            for part in head.parts[1:3]
        )
        fault = self._name(head, head.parts[3]) if head.parts[3:] else None
        self._stage_relations |= dict.fromkeys(inputs, head.position)
        self.result.stages.append(StageStatement(self._rule(statement, name), ELEMENTS[name], inputs, outputs, fault))

    def finish(self) -> Declarations:
        result = self.result
        for name in result.positions:
            if name != "periodic":
                result.relations[name] = self._relation(name)
        for (flag, name), position in self._flags.items():
            if (flag not in EVENT_OPTIONS) != (name in self._tables):
                kind = "a table, and only events can be" if name in self._tables else "not a table, so it cannot be"
                raise RuleError(position, f"{name} is {kind} {flag}", did_you_mean(name, self._tables))
        for name, position in self._stage_relations.items():
            if name in self._tables:
                raise RuleError(position, f"a stage consumes events, and {name} is a table")
        for name, position in self._events.items():
            # Another file may store a public event, to keep its tuples.
            if name in self._tables and ("::" in name or self._tables[name][1].file is position.file):
                raise RuleError(position, f"{name} is an event here, but a table at {self._tables[name][1]}")
        result.ownerships = [self._ownership(*each) for each in self._owned]
        result.facts = [self._fact(rule, atom) for rule, atom in self._facts]
        return result

    def _relation(self, name: str) -> Relation:
        arity = self._arities[name][0] if name in self._arities else SYSTEM_EVENTS.get(name)
        location = self._locations[name][0] if name in self._locations else 0
        serial, batched, early = ((flag, name) in self._flags for flag in EVENT_OPTIONS)
        relation = Relation(name, arity, location, serial, batched, early, shape=self._shapes.get(name))
        if name not in self._tables:
            return relation
        (lifetime_s, size, key), position = self._tables[name]
        if arity and key and key[-1] >= arity:
            raise RuleError(position, f"key position {key[-1] + 1} is out of range: {name} has {arity} fields")
        return replace(
            relation,
            is_table=True,
            lifetime_s=lifetime_s,
            size=size,
            key=tuple([place for place in key if place != location]) if key else None,
            durable=("durable", name) in self._flags or ("deferred", name) in self._flags,
            deferred=("deferred", name) in self._flags,
        )

    def _fact(self, rule: Rule, atom: Atom) -> InitialFact:
        if atom.name == "periodic" or atom.name in SYSTEM_EVENTS or atom.change:
            raise RuleError(atom.position, f"{atom.name} cannot be a fact")
        place = atom.fields[self.result.relations[atom.name].location]

        def bind(part: Expression) -> Expression:
            if isinstance(part, Aggregated):
                raise RuleError(part.position, "a fact cannot hold an aggregate")
            if not isinstance(part, Variable):
                return part
            if problem := left_out(part.name):
                raise RuleError(atom.position, problem)
            if part != place:
                hint = "A fact's only variable is its location. Is a #define or -D missing?"
                if not atom.name.endswith(rule.label) and (word := meant_word(rule.label)):
                    hint = f"{rule.label} is taken as the label of a fact. Did you mean {word}?"
                raise RuleError(atom.position, f"the variable {written(part.name)} is not bound", hint)
            return NodeConstant("LOCALADDRESS")

        return InitialFact(rule, atom.name, tuple([rewrite(part, bind) for part in atom.fields]))


def read_declarations(statements: Sequence[Statement], schema: Schema) -> Declarations:
    reader = _Reader(schema)
    for statement in statements:
        if statement.declaration:
            reader.declare(statement.declaration)
    for statement in statements:
        if not statement.bare:
            reader.read(statement)
        elif statement.head.name == "export":
            names = [part for part in statement.head.parts if isinstance(part, Symbol)]
            reader.result.exported.update(part.name for part in names if not schema.modules.part(part.position.file))
    return reader.finish()
