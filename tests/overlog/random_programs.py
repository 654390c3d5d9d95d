"""Seeded random programs, both as text and as the naive evaluator reads them.

Relations come in levels, and a rule is set off only by lower ones, so every step ends.
"""

import json
import math
from dataclasses import replace
from random import Random

from tests.overlog.naive import AGGREGATES, Atom, Rule, Table, one_head_each


def value_text(value):
    return f"[{', '.join(map(value_text, value))}]" if isinstance(value, tuple) else json.dumps(value)


FIELDS = "Node", "A", "B"
PAIR = "First", "Second"


class Spelling:
    """Writes terms by position, or, given dice, in any of the ways that mean the same."""

    def __init__(self, random=None):
        self._random = random

    def _by_name(self):
        return self._random is not None and self._random.random() < 0.6

    def _named(self, labels, fields):
        pairs = [(label, self.text(field)) for label, field in zip(labels, fields, strict=False)]
        given = [f"@{text}" if label == "Node" else f"{label}: {text}" for label, text in pairs if text != "_"]
        self._random.shuffle(given)
        return f"{{{', '.join(given)}}}"

    def text(self, expression):
        kind, *parts = expression
        if kind in ("var", "const", "any"):
            if kind == "const" and parts[0] == "s" and self._by_name():
                return "s"
            return "_" if kind == "any" else parts[0] if kind == "var" else value_text(parts[0])
        if kind == "aggregate":
            return f"{parts[0]}<{self.text(parts[1])}>"
        if kind == "tuple":
            return f"{parts[0][1]}({', '.join(map(self.text, parts[1:]))})"
        if kind == "field":
            return f"{self.text(parts[0])}.{PAIR[parts[1][1]]}"
        if kind == "list" and len(parts) == 2 and self._by_name():
            return "pair" + (self._named(PAIR, parts) if self._by_name() else f"({', '.join(map(self.text, parts))})")
        parts = [self.text(part) for part in parts]
        if kind == "in":
            return "({} in ({}, {}])".format(*parts)
        return f"[{', '.join(parts)}]" if kind == "list" else f"({parts[0]} {kind} {parts[1]})"

    def term(self, term):
        if isinstance(term, Atom):
            fields = (
                self._named(FIELDS, term.fields)
                if self._by_name() and "::" not in term.name
                else f"(@{', '.join(map(self.text, term.fields))})"
            )
            return f"{'notin ' * term.negated}{term.name}{term.change}{fields}"
        if term[0] == "of":
            return f"{self.text(term[1])} := {term[2]}<{self.text(term[3])}> of ({self.body(term[4])})"
        return {"if": "{}", "bind": "{} := {}", "for": "for {} in {}"}[term[0]].format(*map(self.text, term[1:]))

    def body(self, terms):
        body = [self.term(term) for term in terms]
        Random(str(body)).shuffle(body)
        return ", ".join(body)

    def rule(self, rule):
        heads = [f"{'delete ' * each.delete}{self.term(each.head)}" for each in one_head_each(rule)]
        return f"{', '.join(heads)} :- {self.body(rule.body)}."


def materialization(name, table):
    lifetime, size = ("infinity" if limit == math.inf else limit for limit in (table.lifetime, table.size))
    return f"materialize({name}, {lifetime}, {size}, keys({', '.join(str(n + 1) for n in table.key)}))."


def declaration(name, columns, table, is_batched):
    head = f"{name}(@{', '.join(FIELDS[: len(columns)])})"
    if is_batched:
        return f"event {head[:-1]}: list) batched."
    if table is None:
        return f"event {head}."
    options = [f"key({', '.join(FIELDS[n] for n in table.key)})" if table.key else "keyless"]
    options += [f"{what}({limit})" for what in ("lifetime", "size") if (limit := getattr(table, what)) < math.inf]
    if table.owner:
        options.append(f"owned by {table.owner[0]}({FIELDS[table.owner[1]]}: {FIELDS[table.owner[2]]})")
    return f"table {head} {' '.join(options)}."


class RandomProgram:
    """Each relation has a string of column kinds: n for a node's address, and v for any other value.

    A declared program also has names, records, several heads, aggregates in bodies and owned tables.
    """

    def __init__(self, seed, nodes=("a",), domain=4, is_declared=False):
        self.is_declared = is_declared
        self.random, self.nodes, self.domain = Random(seed), nodes, domain
        self.columns, self.tables, self.strata = {}, {}, []
        self.batched = []
        self.inputs = []  # What a test may send.

    def text(self):
        spelling = Spelling(Random(0) if self.is_declared else None)
        lines = [spelling.rule(rule) for stratum in self.strata for rule in stratum]
        if self.is_declared:
            lines += [
                declaration(name, columns, self.tables.get(name), name in self.batched)
                for name, columns in self.columns.items()
            ]
            lines += [f"record pair({', '.join(PAIR)}).", "enum Letter = s."]
        else:
            lines[:0] = [materialization(name, table) for name, table in self.tables.items()]
        return "\n".join(lines) + "\n"

    def chance(self, probability):
        return self.random.random() < probability

    def value(self):
        if self.chance(0.85):
            return self.random.randrange(self.domain)
        return self.random.choice([None, "s", (0, 1), (1, 1), (2,), (), (1, "s")])

    def row(self, name):
        return tuple(self.random.choice(self.nodes) if kind == "n" else self.value() for kind in self.columns[name])

    def relation(self, stem, *, keys=None, **limits):
        """An event, or a table with one of these kinds of key: the whole `row`, `part` of it, or `none`."""
        name = f"{stem}{len(self.columns)}"
        shapes = ["nv", "nvv", "nvv"] if len(self.nodes) == 1 else ["nn", "nn", "nnv", "nv"]
        columns = self.columns[name] = self.random.choice(shapes)
        if keys:
            whole = tuple(range(len(columns)))
            self.tables[name] = Table(
                {"row": whole, "part": whole[:-1], "none": ()}[self.random.choice(keys)], **limits
            )
        return name

    def add_base(self, keys=("row", "row", "part", "none"), **limits):
        self.inputs.append(self.relation("base", keys=keys, **limits))

    def add_views(self, keys):
        """One stratum, which may be recursive."""
        lower = [name for name, table in self.tables.items() if table.lifetime == math.inf]
        if self.chance(0.25):
            name = self.relation("summary", keys=["row"])
            self.strata.append([self.rule(name, list(self.tables)[:-1], lower, aggregate=True)])
            return
        heads = [self.relation("view", keys=keys) for _ in range(self.random.randint(1, 2))]
        rules = [self.rule(head, lower, lower) for head in heads]
        for _ in range(self.random.randint(0, 3)):
            head, first = self.random.choice(heads), self.random.choice(heads + lower[:1])
            rules.append(self.rule(head, lower + heads, lower, first=first))
        self.strata.append(rules)
        self.inputs += heads[: self.chance(0.3)]

    def add_reactions(self):
        """Rules that fire, for a new event or table."""
        lower, tables = list(self.columns), list(self.tables)
        # No chain of expiries ends on a whole second, when a test looks and a batch may still be waiting.
        lifetime = self.random.choice([math.inf, 2.125, 6.125])
        head = self.relation("effect", keys=self.random.choice([None, ["row"], ["row", "none"]]), lifetime=lifetime)
        if self.is_declared and head in self.tables and self.chance(0.5):
            owner = self.random.choice(tables)
            places = (self.random.randrange(1, len(self.columns[name])) for name in (owner, head))
            self.tables[head] = replace(self.tables[head], owner=(owner, *places))
        rules = []
        for number in range(self.random.randint(1, 3)):
            first = self.random.choice(lower)
            delete = head in self.tables and number > 0 and self.chance(0.5)
            changes = ["#insert", "#delete", "#expire"] + [""] * 3 * (head not in self.tables or lifetime < 9 or delete)
            change = self.random.choice(changes) if first in tables else ""
            has_event = change or first not in tables
            aggregate = not delete and (has_event or head not in self.tables) and self.chance(0.3)
            readable = list(self.tables) if has_event else tables
            rules.append(self.rule(head, readable, readable, first, change, aggregate, delete))
        self.strata.append(rules)

    def add_later_steps(self):
        """Call it last: nothing reads what these steps derive, so their order does not matter."""
        lower, tables = list(self.columns), list(self.tables)
        batch, late = self.relation("batch"), self.relation("late")
        self.batched.append(batch)

        def hold(head):
            if head.name == batch:
                return Atom(batch, (*head.fields[:-1], ("list", *head.fields[-1:] * self.random.randrange(3))))
            return Atom("sys::afterSync", (head.fields[0], ("tuple", ("const", late), *head.fields)))

        rules = []
        for head in batch, batch, batch, late:
            first = self.random.choice(lower)
            change = self.random.choice(["#insert", "#delete"]) if first in tables else ""
            rule = self.rule(head, tables, tables, first, change)
            rules.append(Rule(hold(rule.head), rule.body, others=tuple((hold(h), False) for h, _ in rule.others)))
        rules.append(self.rule(self.relation("echo"), tables, tables, late))
        self.strata.append(rules)

    def rule(self, head, positive, negative, first=None, change="", aggregate=False, delete=False):
        return _RuleMaker(self).make(head, positive, negative, first, change, aggregate, delete)


class _RuleMaker:
    def __init__(self, program):
        self.program, self.chance, self.choice = program, program.chance, program.random.choice
        self.bound = {"n": [], "v": []}
        self.stored = []  # Variables of which the compiler cannot know that they are no records.
        self.count = 0

    def new(self, kind, binds=True):
        self.count += 1
        variable = "var", f"{kind.upper()}{self.count}"
        self.bound[kind] += [variable] * binds
        return variable

    def number(self):
        return "const", self.program.random.randrange(self.program.domain)

    def known(self, kind="v"):
        return (
            self.choice(self.bound[kind]) if self.bound[kind] and (kind == "n" or self.chance(0.9)) else self.number()
        )

    def expression(self):
        """Its value stays small, so that recursion ends."""
        if self.program.is_declared and self.stored and self.chance(0.2):
            return "field", self.choice(self.stored), ("const", self.choice([0, 1]))
        return "%", (self.choice("+-*/"), self.known(), self.choice([self.known(), self.number()])), ("const", 4)

    def atom(self, name, negated=False, change="", plain=False):
        place = self.known("n") if self.bound["n"] else self.new("n")
        computed = None if plain else self.expression()
        fields = [place]
        for kind in self.program.columns[name][1:]:
            if self.bound[kind] and self.chance(0.6 if negated else 0.25):
                fields.append(self.known(kind))
            elif self.chance(0.1):
                fields.append(("any",))
            elif kind == "v" and self.chance(0.15):
                pair = self.new("v", not negated)
                shapes = [self.number(), ("list", pair, ("any",)), ("list", pair, pair)]
                fields.append(self.choice(shapes if plain else [*shapes, computed, computed]))
                if fields[-1][0] != "list" and not negated:
                    self.bound["v"].pop()
            else:
                fields.append(self.new(kind, not negated))
                self.stored += fields[-1:] * (kind == "v" and not negated)
        return Atom(name, tuple(fields), negated, change)

    def other_term(self):
        if self.chance(0.5):
            if self.chance(0.2):
                return "if", ("in", self.known(), self.number(), self.number())
            return "if", (self.choice(["==", "!=", "<", "<=", ">", ">="]), self.known(), self.known())
        if self.chance(0.6):
            value = self.expression()
            return "bind", self.new("v"), value
        items = self.known() if self.bound["v"] and self.chance(0.2) else ("list", self.known(), self.known())
        return "for", self.new("v"), items

    def fold(self, tables, is_recursive):
        """Its own variables are gone after it, and all its atoms are at one place."""
        outer, stored = {kind: list(names) for kind, names in self.bound.items()}, list(self.stored)
        if is_recursive:  # Then its terms must bind all that it takes from the rule.
            self.bound["v"], self.stored = [], []
        terms = [self.atom(self.choice(tables))]
        for _ in range(0 if is_recursive else self.choice([0, 0, 1, 2])):
            if self.chance(0.5):
                atom = self.atom(self.choice(tables), negated=self.chance(0.5))
                terms.append(atom._replace(fields=(terms[0].fields[0], *atom.fields[1:])))
            else:
                terms.append(self.other_term())
        argument, self.bound, self.stored = self.known(), outer, stored
        kind = self.choice(AGGREGATES)
        pattern = self.number() if kind == "count" and self.chance(0.3) else self.new("v")
        return "of", pattern, kind, argument, tuple(terms)

    def make(self, head, positive, negative, first, change, aggregate, delete):
        body = [self.atom(first or self.choice(positive), change=change, plain=True)]
        for _ in range(self.choice([0, 1, 1, 1, 2, 2, 3])):
            if self.chance(0.5) and sum(isinstance(term, Atom) for term in body) < 3:
                body.append(self.atom(self.choice(positive)))
            else:
                body.append(self.atom(self.choice(negative), negated=True) if self.chance(0.4) else self.other_term())
        if self.program.is_declared and negative and head not in negative:
            body += [self.fold(negative, is_recursive=head in positive) for _ in range(self.choice([0, 0, 1, 2]))]
        fields = [self.known(kind) for kind in self.program.columns[head]]
        if aggregate:
            self.program.columns[head] = self.program.columns[head][:-1] + "v"
            fields[-1] = "aggregate", self.choice(AGGREGATES), self.known()
        elif delete and self.chance(0.5):
            fields[-1] = ("any",)
        elif self.program.columns[head][-1] == "v" and self.chance(0.2):
            fields[-1] = self.expression()
        others = []
        while self.program.is_declared and not aggregate and self.chance(0.3):
            others.append((Atom(head, tuple(self.known(kind) for kind in self.program.columns[head])), delete))
        return Rule(Atom(head, tuple(fields)), tuple(body), delete, tuple(others))
