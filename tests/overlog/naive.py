"""The rule language, evaluated the slow and obvious way. It shares no code with the engine.

It holds the rows of all nodes together, so a location is just a first field. Views are recomputed at every commit.

An expression is ("var", name), ("const", value), ("any",), ("list", *items) or (operator, *operands). A body term is
an Atom, ("bind", pattern, value), ("for", pattern, items), ("if", test) or ("of", pattern, kind, argument, terms), in
an order that runs from left to right. A record is a list, and its field is ("field", record, position).
A tuple value is ("tuple", name, *fields), and only sys::afterSync takes one.
"""

import itertools
import math
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

AGGREGATES = ("min", "max", "sum", "count", "countdistinct", "list", "set")


@dataclass(frozen=True)
class Table:
    key: tuple  # Positions from 0. Empty if every insert is a new row.
    lifetime: float = math.inf
    size: float = math.inf
    owner: tuple = ()  # The owning table, a position in its rows, and the matching one in this table's.


class Atom(NamedTuple):
    name: str
    fields: tuple
    negated: bool = False
    change: str = ""


class Rule(NamedTuple):
    head: Atom  # A field may be ("aggregate", kind, argument).
    body: tuple
    delete: bool = False
    others: tuple = ()  # Further heads, each with whether it deletes.


class Failed(Exception):
    pass


class TooBig(Exception):
    """The program has grown beyond what this evaluator can follow in a moment."""


def rank(value):
    if isinstance(value, tuple):
        return 3, [rank(item) for item in value]
    return (0, 0) if value is None else (2, value) if isinstance(value, str) else (1, value)


def less(left, right, or_equal=False):
    if isinstance(left, tuple) and isinstance(right, tuple):
        unequal = [(a, b) for a, b in zip(left, right, strict=False) if a != b]
        return less(*unequal[0]) if unequal else less(len(left), len(right), or_equal)
    return left is not None and rank(left)[0] == rank(right)[0] and (left < right or (or_equal and left == right))


def in_ring(value, low, high):
    """value in (low, high], for bounds that are integers."""
    return isinstance(value, int) and (low < value <= high if low < high else not high < value <= low)


def integers(compute):
    def apply(left, right):
        if not (isinstance(left, int) and isinstance(right, int)):
            raise Failed
        try:
            return compute(left, right)
        except (ZeroDivisionError, ValueError):
            raise Failed from None

    return apply


def item(record, position):
    if not isinstance(record, tuple) or position >= len(record):
        raise Failed
    return record[position]


OPERATORS = {
    "field": item,
    "+": integers(operator.add),
    "-": integers(operator.sub),
    "*": integers(operator.mul),
    "/": integers(lambda left, right: int(left / right)),
    "%": integers(lambda left, right: int(math.fmod(left, right))),
    "==": operator.eq,
    "!=": operator.ne,
    "<": less,
    "<=": lambda left, right: less(left, right, True),
    ">": lambda left, right: less(right, left),
    ">=": lambda left, right: less(right, left, True),
    "in": in_ring,
    "list": lambda *items: items,
    "tuple": lambda name, *fields: (name, fields),
}


def evaluate(expression, bound):
    kind, *parts = expression
    if kind in ("var", "const"):
        return bound[parts[0]] if kind == "var" else parts[0]
    return OPERATORS[kind](*(evaluate(part, bound) for part in parts))


def match(pattern, value, bound):
    """The bindings with which the value fits the pattern, or None."""
    kind, *parts = pattern
    if kind == "any":
        return bound
    if kind == "var" and parts[0] not in bound:
        return bound | {parts[0]: value}
    if kind != "list":
        return bound if evaluate(pattern, bound) == value else None
    if not isinstance(value, tuple) or len(value) != len(parts):
        return None
    for part, item in zip(parts, value, strict=True):
        if (bound := match(part, item, bound)) is None:
            return None
    return bound


def fold(kind, values):
    values = sorted((value for value in values if value is not None), key=rank)
    distinct = tuple(dict.fromkeys(values))
    if kind in ("min", "max", "sum"):
        return None if not values else values[0] if kind == "min" else values[-1] if kind == "max" else sum(values)
    return {"count": len(values), "countdistinct": len(distinct), "list": tuple(values), "set": distinct}[kind]


def atoms(rule):
    return [term for term in rule.body if isinstance(term, Atom)]


def one_head_each(rule):
    return [Rule(head, rule.body, delete) for head, delete in ((rule.head, rule.delete), *rule.others)]


def aggregates(rule):
    return {place: field[1] for place, field in enumerate(rule.head.fields) if field[0] == "aggregate"}


class Naive:
    def __init__(self, tables, strata, batched=()):
        """`strata` lists groups of rules. Negation and aggregation in a view read only what earlier groups derive."""
        self.tables, self.strata = (
            tables,
            [[each for rule in group for each in one_head_each(rule)] for group in strata],
        )
        self.direct = {name: {} for name in tables}  # Key -> (row, expiry), longest unrefreshed first.
        self.rows = {name: {} for name in tables}
        self.events = Counter()
        self.chosen = None  # Where derivable rows share a key, any may be held: `chosen(name)` gives the engine's rows.
        self._groups = defaultdict(dict)
        self._serials = itertools.count()
        self._batched, self._batches, self._after_sync = batched, {}, []

    def _event(self, rule):
        return next((atom for atom in atoms(rule) if atom.change or atom.name not in self.tables), None)

    def _is_maintained(self, rule):
        names = [atom.name for atom in (rule.head, *atoms(rule))]
        is_hard = all(name in self.tables and self.tables[name].lifetime == math.inf for name in names)
        return not self._event(rule) and bool(aggregates(rule) or (is_hard and not rule.delete))

    def _key(self, name, row):
        return tuple(row[place] for place in (0, *self.tables[name].key)) if self.tables[name].key else row

    def _solve(self, terms, bound, used=()):
        """Each way to satisfy the terms: its bindings, and the (table, key) of each row that it uses."""
        if not terms:
            yield bound, used
            return
        try:
            options = list(self._options(terms[0], bound))
        except Failed:
            return
        for extended, row in options:
            if extended is not None:
                yield from self._solve(terms[1:], extended, (*used, row))

    def _options(self, term, bound):
        if isinstance(term, Atom):
            for field in filter(is_computed, term.fields):
                evaluate(field, bound)
            rows = self.rows[term.name].items()
            found = [(match(("list", *term.fields), row, bound), (term.name, key)) for key, row in rows]
            return found if not term.negated else [] if any(each for each, _ in found) else [(bound, None)]
        if term[0] == "of":
            _, pattern, kind, argument, terms = term
            matches = Rule(Atom("", (("aggregate", kind, argument),)), terms)
            values = [value for (value,) in self._heads(matches, [each for each, _ in self._solve(terms, bound)])]
            return [(match(pattern, fold(kind, values), bound), None)]
        value = evaluate(term[-1], bound)
        if term[0] == "if":
            return [(bound, None)] if value else []
        if term[0] == "for" and not isinstance(value, tuple):
            raise Failed
        return [(match(term[1], item, bound), None) for item in (value if term[0] == "for" else [value])]

    def _heads(self, rule, solutions):
        kinds, heads = aggregates(rule), []
        for bound in solutions:
            try:
                head = [evaluate(field[2] if n in kinds else field, bound) for n, field in enumerate(rule.head.fields)]
            except Failed:
                continue
            if all(kind != "sum" or isinstance(head[n], int | None) for n, kind in kinds.items()):
                heads.append(tuple(head))
        return heads

    def _aggregate(self, rule, heads, groups=()):
        kinds, groups = aggregates(rule), {group: [] for group in groups}
        for head in heads:
            groups.setdefault(tuple(None if n in kinds else field for n, field in enumerate(head)), []).append(head)
        return {
            group: tuple(fold(kinds[n], [m[n] for m in members]) if n in kinds else f for n, f in enumerate(group))
            for group, members in groups.items()
        }

    def _derivable(self, rule):
        heads = self._heads(rule, [bound for bound, _ in self._solve(rule.body, {})])
        return list(self._aggregate(rule, heads).values()) if aggregates(rule) else heads

    def recompute(self):
        """Bring the views up to date, and return the events of the aggregates that changed."""
        self.rows = {name: {key: row for key, (row, _) in rows.items()} for name, rows in self.direct.items()}
        events = []
        for stratum in self.strata:
            rules = [rule for rule in stratum if self._is_maintained(rule)]
            views = [rule for rule in rules if rule.head.name in self.tables]
            for prefers_chosen in True, False:
                while self._grow(views, prefers_chosen and self.chosen):
                    pass
            for rule in rules:
                if rule.head.name not in self.tables:
                    old = self._groups[id(rule)]
                    heads = self._heads(rule, [bound for bound, _ in self._solve(rule.body, {})])
                    self._groups[id(rule)] = self._aggregate(rule, heads)
                    new = self._aggregate(rule, heads, old)
                    events += [(rule.head.name, row) for group, row in new.items() if old.get(group) != row]
        if any(len(rows) > 150 for rows in self.rows.values()):
            raise TooBig
        return events

    def _grow(self, views, chosen):
        grew = False
        for rule in views:
            name = rule.head.name
            allowed = set(chosen(name)) if chosen else None
            for row in self._derivable(rule):
                if self._key(name, row) not in self.rows[name] and (allowed is None or row in allowed):
                    self.rows[name][self._key(name, row)] = row
                    grew = True
        return grew

    def write(self, deletes, inserts, now=0):
        """Change the direct rows, and return the (table, key) of each that was inserted."""
        for name, row in deletes:
            self.direct[name] = {key: entry for key, entry in self.direct[name].items() if entry[0] != row}
        touched = []
        for name, row in inserts:
            table, direct = self.tables[name], self.direct[name]
            key = self._key(name, row) if table.key else next(self._serials)
            direct.pop(key, None)
            direct[key] = row, now + table.lifetime
            if len(direct) > table.size:
                del direct[next(iter(direct))]
            touched.append((name, key))
        return touched

    def _fire(self, rule, events, fresh):
        """The bindings of each firing, or for an aggregate its finished heads."""
        event = self._event(rule)
        if event is None:
            return [bound for bound, used in self._solve(rule.body, {}) if fresh & set(used)]
        results = []
        for name, row in events:
            bound = match(("list", *event.fields), row, {}) if name == event.name + event.change else None
            if bound is None:
                continue
            rest = [term for term in rule.body if term is not event]
            solutions = [each for each, _ in self._solve(rest, bound)]
            results += self._event_aggregate(rule, bound, rest, solutions) if aggregates(rule) else solutions
        return results

    def _event_aggregate(self, rule, bound, terms, solutions):
        for term in terms:
            if not isinstance(term, Atom) and term[0] not in ("for", "of") and names_in(term[-1]) <= set(bound):
                passed = list(self._solve([term], bound))
                if not passed:
                    return []
                bound = passed[0][0]
        fields = [field for term in terms if isinstance(term, Atom) for field in term.fields if is_computed(field)]
        if not all(list(self._solve([("bind", ("any",), f)], bound)) for f in fields if names_in(f) <= set(bound)):
            return []
        group = [("const", None) if field[0] == "aggregate" else field for field in rule.head.fields]
        known = [evaluate(("list", *group), bound)] if names_in(("list", *group)) <= set(bound) else []
        return list(self._aggregate(rule, self._heads(rule, solutions), known).values())

    def _orphans(self, events):
        found = []
        for name, table in self.tables.items():
            if table.owner:
                owner, theirs, ours = table.owner
                gone = {(row[0], row[theirs]) for event, row in events if event == owner + "#delete"}
                gone -= {(row[0], row[theirs]) for row in self.rows[owner].values()}
                found += [(name, row) for row in self.rows[name].values() if (row[0], row[ours]) in gone]
        return found

    def _round(self, events, fresh):
        deletes, inserts = self._orphans(events), []
        rules = [rule for stratum in self.strata for rule in stratum if not self._is_maintained(rule)]
        while events or fresh:
            if len(events) > 300:
                raise TooBig
            self.events.update(event for event in events if "#" not in event[0])
            derived = []
            for rule in rules:
                name, results = rule.head.name, self._fire(rule, events, fresh)
                if rule.delete:
                    doomed = [used[0][1] for bound in results for _, used in self._solve([rule.head], bound)]
                    deletes += [(name, self.rows[name][key]) for key in doomed]
                else:
                    heads = results if aggregates(rule) else self._heads(rule, results)
                    if name == "sys::afterSync":
                        self._after_sync += [value for _, value in heads]
                    elif name in self._batched:
                        for *key, items in heads:
                            self._batches.setdefault((name, *key), []).extend(items)
                    else:
                        (inserts if name in self.tables else derived).extend((name, head) for head in heads)
            events, fresh = derived, set()
        return deletes, inserts

    def _step(self, now, deletes, inserts, expired=()):
        refreshed = set()
        while deletes or inserts or expired:
            before = self.rows
            for name, key in expired:
                del self.direct[name][key]
            touched = self.write(deletes, inserts, now)
            events, fresh = self.recompute(), set()
            for name, rows in self.rows.items():
                events += [(name + "#delete", row) for key, row in before[name].items() if rows.get(key) != row]
                for key, row in rows.items():
                    if before[name].get(key) != row:
                        events.append((name + "#insert", row))
                        fresh.add((name, key))
            events += [(name + "#expire", before[name][key]) for name, key in expired]
            again = {(name, key) for name, key in touched if self.tables[name].lifetime < math.inf} - fresh - refreshed
            refreshed |= again
            (deletes, inserts), expired = self._round(events, fresh | again), ()

    def _end_turn(self, now):
        """The items of a batch are sorted, since rules run in another order here."""
        while self._batches or self._after_sync:
            if self._batches:
                name, *key = first = next(iter(self._batches))
                row = *key, tuple(sorted(self._batches.pop(first), key=rank))
                if len(row[-1]) > 200:
                    raise TooBig
            else:
                name, row = self._after_sync.pop(0)
            self._step(now, *self._round([(name, row)], set()))

    def expire(self, now):
        while True:
            entries = [(entry[1], name, key) for name, rows in self.direct.items() for key, entry in rows.items()]
            first = min((expiry for expiry, _, _ in entries), default=math.inf)
            if first > now:
                return
            self._step(first, [], [], [(name, key) for expiry, name, key in entries if expiry == first])
            self._end_turn(first)

    def send(self, now, name, row):
        self._step(now, *(([], [(name, row)]) if name in self.tables else self._round([(name, row)], set())))
        self._end_turn(now)

    def delete(self, now, name, row):
        self._step(now, [(name, row)], [])
        self._end_turn(now)


def is_computed(field):
    return field[0] not in ("var", "const", "any", "list")


def names_in(expression):
    kind, *parts = expression
    return {parts[0]} if kind == "var" else set() if kind == "const" else set().union(*map(names_in, parts))
