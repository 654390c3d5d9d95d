"""Watches one node's strands run. They push depth first, so what a match rests on is what lies on its path."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any, TypeAlias

from elements.graph import Element
from elements.program import AFTER_SYNC, Relation, Role, Rule, Strand
from elements.runtime.workspace import Workspace
from elements.strand.aggregate import Aggregate, Scope
from elements.strand.antijoin import AntiJoin
from elements.strand.join import Join
from elements.strand.match import ARGUMENT, HEAD, Match
from elements.strand.reduce import Keep, Reduce
from elements.strand.sinks import Collect, Count
from elements.strand.stage import Stage
from elements.values import Fact, Row
from p2node._lineage.history import MOST_PREMISES, Absence, Attempt, History, Premise, Record
from p2node._lineage.rows import Rows

_Premises: TypeAlias = tuple[Premise, ...]
_Matches: TypeAlias = dict[Row, dict[object, _Premises]]  # Those of one group, each with the ways to derive it.
_MOST_TIMERS = 10_000


def _way(rule: Rule, premises: _Premises) -> object:
    """The same for a derivation and its retraction, whichever row set each off."""
    return rule.number, frozenset(each.key for each in premises if isinstance(each, Record))


def _some(matches: _Matches, result: Row) -> tuple[_Premises, int]:
    """The premises of a group, beginning with those of a match that won, and how many matches are left out."""
    ways: Iterable[_Premises] = chain(
        matches.get(result, {}).values(),
        (way for row, each in matches.items() if row != result for way in each.values()),
    )
    kept = list(islice(ways, MOST_PREMISES))
    left_out = sum(map(len, matches.values())) - len(kept) if len(kept) == MOST_PREMISES else 0
    return tuple({id(each): each for way in kept for each in way}.values()), left_out


class NodeWitness:
    joined: Row
    _rows: Rows

    def __init__(self, history: History, node: str) -> None:
        self._history, self._node = history, node
        self._timers: dict[tuple[Rule, Fact], Record] = {}
        self._path: tuple[Element, ...] = ()
        self._premises: _Premises = ()
        self._left_out = 0
        self._nesting = 0  # Within a `notin` or an aggregate in a body, where stopping does not stop the rule.
        self._event: Record | None = None
        self._resumed: Record | None = None
        self._strand: Strand | None = None
        self._gathered: dict[Element, dict[Row, _Matches]] = {}  # By the aggregate under way, and its group.
        self._reducing: list[Element] = []

    def attach(self, workspace: Workspace) -> None:
        history, program = self._history, workspace.program
        earlier = history.held.get(self._node, {})
        history.held[self._node], history.programs[self._node] = {}, program
        self._rows = Rows(history, workspace, earlier)
        self._facts = {fact.rule for fact in program.facts}
        aggregates = [each for stratum in program.strata for each in stratum.aggregates]
        self._by_name = {each.name: each for each in aggregates}
        self._by_head = {(each.rule, each.head): each for each in aggregates}
        self._groups: dict[str, dict[Row, _Matches]] = {each.name: {} for each in aggregates}
        self._recounted: dict[str, int] = {}
        self._found: dict[Row, _Premises] = {}  # By the batch of a recursive view that ran last.
        self._batch: object = None

    def wired(self, strands: dict[Strand, list[Element]]) -> None:
        self._strands = {elements[0]: strand for strand, elements in strands.items()}

    def restored(self) -> None:
        earlier, self._rows.earlier = self._rows.earlier or {}, None
        for key, record in earlier.items():
            if key not in self._history.held[self._node] and record.origin != "view":
                record.ended, record.ending = self._history.now(), "undone"

    def inserting(self) -> None:
        self._rows.refresh()

    def dispatch(self, name: str, row: Row) -> None:
        table, _, change = name.partition("#")
        self._event = record = self._rows.find(table, row) if change else self._rows.arrive(name, row)
        if change in ("delete", "expire"):
            causes = (record, record.ender) if record.ender else (record,)
            self._event = self._history.add(Record(name, row, self._history.now(), self._node, "", None, causes))

    def process(self, element: Element, item: Any) -> None:
        path, premises, emitted = self._path, self._premises, element.emitted
        self._path = (*path, element)
        if not path:
            self._begin(self._strands[element], item[0])
        is_nested = isinstance(element, AntiJoin | Reduce)
        self._nesting += is_nested
        try:
            self._run(element, item)
            is_end = element.emitted == emitted and self._nesting == is_nested
            if is_end and not isinstance(element, Match) and self._is_forward(item):
                bindings = {} if isinstance(element, Stage) else item
                self._history.attempts.append(
                    Attempt(self._history.now(), self._node, self._path, bindings, self._premises)
                )
        finally:
            self._path, self._premises = path, premises
            self._nesting -= is_nested

    def _is_forward(self, bindings: Any) -> bool:
        """Whether the strand looks for derivations, and not for those to take back."""
        assert self._strand
        last = self._strand.elements[-1]
        return (bindings[ARGUMENT] > 0) != last.negated if isinstance(last, Count) else True

    def _begin(self, strand: Strand, row: Row) -> None:
        self._strand, last = strand, strand.elements[-1]
        if strand.role is Role.EVENT:
            self._premises = (self._event,) if self._event else ()
        elif strand.role not in (Role.CHECK, Role.FOLLOW_ABSENCE) and not (isinstance(last, Count) and last.negated):
            self._premises = (self._rows.find(strand.trigger, row),)
        if strand.role is Role.RECOUNT and self._recounted.get(strand.target) != self._rows.changes:
            self._recounted[strand.target], self._groups[strand.target] = self._rows.changes, {}

    def _run(self, element: Element, item: Any) -> None:
        if isinstance(element, Reduce):
            self._gathered[element] = {(): {}}
            self._reducing.append(element)
            try:
                element.process(item)
            finally:
                self._reducing.remove(element)
            return
        if isinstance(element, Scope):
            self._gathered.clear()
        elif isinstance(element, Keep):
            owner = next(each for each in reversed(self._reducing) if each.inner[-1] is element)
            matches = self._gathered[owner][()]
            matches[(len(matches),)] = {None: self._premises}
        elif isinstance(element, Count) and element.target in self._by_name:
            self._count_match(element, item[HEAD], (item[ARGUMENT] > 0) != element.negated)
        elif isinstance(element, Collect):
            if item[ARGUMENT][0] is not self._batch:
                self._batch, self._found = item[ARGUMENT][0], {}
            self._found.setdefault(item[HEAD], self._premises)
        before = len(element.matches) if isinstance(element, Aggregate) else 0
        element.process(item)
        if isinstance(element, Aggregate) and len(element.matches) > before:
            match = element.matches[-1]
            group = self._gathered.setdefault(element, {}).setdefault(element.grouping.key(match), {})
            group.setdefault(match, {})[before] = self._premises

    def _count_match(self, element: Count, match: Row, is_added: bool) -> None:
        groups, key = self._groups[element.target], self._by_name[element.target].grouping.key(match)
        ways, way = groups.setdefault(key, {}).setdefault(match, {}), _way(element.rule, self._premises)
        if is_added:
            ways[way] = self._premises
            return
        ways.pop(way, None)
        if not ways:
            del groups[key][match]
            if not groups[key]:
                del groups[key]

    def emit(self, element: Element, item: Any) -> None:
        premises, left_out, nesting = self._premises, self._left_out, self._nesting
        if isinstance(element, Join):
            self._premises += (self._rows.find(element.lookup.relation.name, self.joined),)
        elif isinstance(element, AntiJoin):
            self._premises += (Absence(element, item, self._node),)
        elif isinstance(element, Reduce | Aggregate):
            result = item[HEAD] if isinstance(element, Aggregate) else ()
            key = element.grouping.key(result) if isinstance(element, Aggregate) else ()
            gathered, more = _some(self._gathered.get(element, {}).get(key, {}), result)
            self._premises = tuple({id(each): each for each in premises + gathered}.values())
            self._left_out += more
        self._nesting -= isinstance(element, AntiJoin | Reduce)
        path = self._path
        if isinstance(element, Aggregate):
            self._path += (element,)
        try:
            element.downstream.push(item)
        finally:
            self._path, self._premises, self._left_out, self._nesting = path, premises, left_out, nesting

    def resume(self, rule: Rule, cause: Fact) -> None:
        if not self._path:
            self._resumed = self._timers.get((rule, cause)) or self._history.arrived.get((cause.name, cause.fields))

    def derive(self, rule: Rule, action: str, relation: Relation, row: Row) -> None:
        history, name, resumed = self._history, relation.name, self._resumed
        is_counted = bool(self._path) and isinstance(self._path[-1], Count)
        if action == "retract":
            self._rows.retract(_way(rule, self._premises), (name, row))
            return
        record = history.add(Record(name, row, history.now(), self._node, "rule", rule, self._premises, self._left_out))
        self._resumed = None
        if action == "delete":
            record.origin = "delete"
            if (name, row) in history.held[self._node]:
                self._rows.deletions[name, row] = record
            return
        history.derived[name, row] = history.by_identity[name, id(row)] = record
        if is_counted:
            record.origin = "view"
            self._rows.support(_way(rule, self._premises), record)
        elif resumed:
            record.premises = (resumed,)
        elif not self._path:
            self._explain_outside_strands(record, rule)
        if name in ("sys::after", AFTER_SYNC) and isinstance(row[-1], Fact):
            self._timers.pop((rule, row[-1]), None)
            self._timers[rule, row[-1]] = record
            if len(self._timers) > _MOST_TIMERS:
                del self._timers[next(iter(self._timers))]

    def _explain_outside_strands(self, record: Record, rule: Rule) -> None:
        if rule in self._facts:
            record.origin = "fact"
        elif aggregate := self._by_head.get((rule, record.name)):
            matches = self._groups[aggregate.name].get(aggregate.grouping.key(record.row), {})
            record.origin, (record.premises, record.left_out) = "view", _some(matches, record.row)
        elif self._history.programs[self._node].relations[record.name].derived:
            record.origin, record.premises = "view", self._found.get(record.row, ())
