"""Why a tuple does not exist: what became of it, or how far each rule that could derive it got."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from elements.expressions import Bindings, Expression, MakeFact, MakeList, Variable, is_wildcard
from elements.graph import Element
from elements.program import MaintainedAggregate, Program, Role, Rule
from elements.strand.aggregate import Aggregate
from elements.strand.antijoin import AntiJoin
from elements.strand.assign import Assign
from elements.strand.join import Join
from elements.strand.match import HEAD, Match
from elements.strand.project import Project
from elements.strand.reduce import Reduce
from elements.strand.select import Select
from elements.strand.sinks import After, AfterSync, Collect, Count, Delete, Emit, Sink
from elements.strand.stage import Stage
from elements.strand.unnest import Unnest
from elements.strand.unpack import Unpack
from elements.values import Row, brief
from p2node._lineage.history import RESTS, Absence, Attempt, History, Premise, Record
from p2node._lineage.terms import ANY, Pattern, cut, fits, plain, sought, spelt, value_of, written
from p2node._lineage.timers import timer_fate
from p2node._lineage.why import GOES_ON, MOST_ANSWERS, MOST_DEPTH, Explainer, Explanation, matching, visible

_MOST_MISSING = 4  # Of missing tuples behind missing tuples.
_MOST_QUESTIONS = 30
_Carrier = After | AfterSync | Emit  # Each delivers the tuple that is its last field.


class _Stop(NamedTuple):
    progress: tuple[int, ...]
    attempt: Attempt
    place: int  # In its path.


def _aggregates(program: Program, end: Element) -> list[MaintainedAggregate]:
    target = end.target if isinstance(end, Count | Collect) else None
    return [each for stratum in program.strata for each in stratum.aggregates if each.name == target]


def _head(program: Program, end: Element) -> tuple[str, tuple[int, ...]]:
    """The relation that a strand's last element derives, and the places in it of aggregates that come later."""
    if isinstance(end, Count | Collect):
        for each in _aggregates(program, end):
            return each.head, tuple([place for place, _ in each.grouping.kinds])
        return end.target, ()
    return (end.relation.name if isinstance(end, Sink) and not isinstance(end, Delete) else ""), ()


def _bind(field: Expression, value: object, wanted: Bindings) -> bool:
    """Note what the head's variables must be. False if no values would do."""
    if isinstance(field, Variable) and value is not ANY:
        return fits(wanted.setdefault(field.name, value), value) or fits(value, wanted[field.name])
    if isinstance(field, MakeList) and isinstance(value, tuple):
        return len(value) == len(field.parts) and all(map(_bind, field.parts, value, [wanted] * len(value)))
    return (known := value_of(field, {})) is ANY or fits(value, known)


def _writers(program: Program, pattern: Pattern) -> dict[Rule, Bindings | None]:
    """The rules with such a head, and what their variables must be, or None if the head's constants differ."""
    found: dict[Rule, Bindings | None] = {}
    for strand in program.strands:
        first = strand.elements[0]
        if isinstance(first, Stage) and any(each.name == pattern.name for each in first.definition.outputs):
            found[strand.rule] = {}
        if strand.role is Role.CHECK or (strand.trigger == pattern.name + RESTS and strand.target == pattern.name):
            continue
        for before, end in pairwise(strand.walk()):
            name, later = _head(program, end)
            fields: tuple[Expression, ...] = ()
            if isinstance(before, Aggregate):
                fields, later = before.fields, tuple([place for place, _ in before.grouping.kinds])
            elif isinstance(before, Project) and isinstance(before.expression, MakeList):
                fields = before.expression.parts
            if isinstance(end, _Carrier) and fields and isinstance(carried := fields[-1], MakeFact):
                name, place = carried.name, program.relations.get(carried.name, end.relation).location
                fields = (*carried.parts[:place], fields[0], *carried.parts[place + 1 :])
            if name.removesuffix(RESTS) != pattern.name:
                continue
            wanted: Bindings = {}
            pairs = enumerate(zip(fields, pattern.fields, strict=False))
            if all(_bind(field, value, wanted) for place, (field, value) in pairs if place not in later):
                found[strand.rule] = wanted
            else:
                found.setdefault(strand.rule, None)
    return found


def _binds(element: Element) -> tuple[str | None, ...]:
    if isinstance(element, Match | Join | Unpack):
        return element.names
    return (element.name,) if isinstance(element, Assign | Unnest | Reduce) else ()


def _carries(attempt: Attempt, place: int, name: str) -> bool:
    return isinstance(attempt.path[place], _Carrier) and getattr(attempt.bindings[HEAD][-1], "name", "") == name


def _where(expression: Expression, bindings: Bindings) -> str:
    names = [name for name in dict.fromkeys(expression.variables()) if name in bindings and not is_wildcard(name)]
    values = ", ".join(f"{name} = {brief(bindings[name])}" for name in names if "'" not in name)
    return f", with {values}" if values else ""


class Inquiry:
    def __init__(self, history: History, programs: list[Program], most_depth: int = MOST_DEPTH) -> None:
        self._history, self._explainer = history, Explainer(history, most_depth=most_depth)
        self._programs = programs
        self._most_missing = min(_MOST_MISSING, most_depth // 3)  # Each takes a rule's line and its matches too.
        self._asked: list[Pattern] = []
        self._attempts: dict[int, list[Attempt]] = {}  # By the id of the rule, as programs may have equal ones.
        for attempt in history.attempts:
            self._attempts.setdefault(id(attempt.path[0].rule), []).append(attempt)

    def _written(self, pattern: Pattern) -> str:
        program = next((each for each in self._programs if pattern.name in each.relations), self._programs[0])
        return written(*pattern, program)

    def why_not(self, pattern: Pattern, depth: int = 0) -> Explanation:
        self._asked.append(pattern)
        text, history = self._written(pattern), self._history
        if found := matching(history, pattern)[: 1 if depth else MOST_ANSWERS]:
            return self._fate(text, found)
        astray = [each for each in history.derived.values() if each.name == pattern.name and each.arrived is None]
        astray = [each for each in astray if fits(pattern.fields, each.row) and each.origin != "view"]
        if astray:
            verb, fate = "derived" if astray[-1].rule else "sent", "lost on the way" if astray[-1].lost else ""
            note = f"was {verb}, but {fate or 'has not arrived'}"
            return Explanation(text, note, [self._explainer.explain(astray[-1])])
        tree = Explanation(text, "was never derived" if history.is_whole else "was not derived in what is remembered")
        for program in self._programs:
            for rule, wanted in _writers(program, pattern).items():
                tree.reasons.append(self._rule(program, rule, wanted, pattern, depth))
        if not tree.reasons:
            tree.note = "is no fact, was not sent from outside, and no rule has it as its head"
        return tree

    def _fate(self, text: str, found: list[Record]) -> Explanation:
        last = found[0]
        if not (ending := self._explainer.ending(last)):
            is_table = last.key in self._history.held.get(last.home, {})
            return Explanation(text, "does exist" if is_table else "did happen", [*map(self._explainer.explain, found)])
        note = f"existed, but was {ending}".replace("was expired", "expired").replace(", but was held until", " until")
        causes = [last, last.ender]
        if last.ending == "retracted" and last.ended is not None:
            causes += [row for _, row in self._obstacles(last.premises, last.ended)]
        return Explanation(text, note, [self._explainer.explain(each) for each in causes if each])

    def _obstacles(self, premises: tuple[Premise, ...], time: float) -> Iterator[tuple[Pattern, Record]]:
        """Each `notin` among these that had stopped holding by then, with the row in its way."""
        for each in visible(premises, time)[0]:
            if isinstance(each, Absence) and isinstance(each.element, AntiJoin):
                pattern = sought(each.element, each.bindings, each.node)
                rows = [row for row in self._held_then(pattern, time) if row.ended != time]  # Not one that made way.
                yield from ((pattern, row) for row in rows[:1])

    def _stops(self, program: Program, rule: Rule, wanted: Bindings, pattern: Pattern) -> Iterator[_Stop]:
        for attempt in self._attempts.get(id(rule), ()):
            path, bindings = attempt.path, attempt.bindings
            wrong = {name for name, value in wanted.items() if name in bindings and not fits(value, bindings[name])}
            place = next((n for n, each in enumerate(path) if wrong.intersection(_binds(each))), len(path) - 1)
            head = _head(program, path[place])[0].removesuffix(RESTS)
            is_other_head = isinstance(path[place], Delete) or (head and head != pattern.name and "~" not in head)
            if (wrong and not place) or (is_other_head and not _carries(attempt, place, pattern.name)):
                continue
            if isinstance(path[0], Match) and path[0].relation == pattern.name + RESTS and head and len(path) == 3:
                continue  # The mirror of a cycle across nodes.
            rows = len(visible(self._passed(attempt, place), attempt.time)[0])
            yield _Stop((rows, "~" in getattr(path[0], "relation", "").removesuffix(RESTS), place), attempt, place)

    def _passed(self, attempt: Attempt, place: int) -> tuple[Premise, ...]:
        """The premises that it had on reaching this place."""
        later = sum(isinstance(each, Join | AntiJoin) for each in attempt.path[place:-1])
        return attempt.premises[: len(attempt.premises) - later]

    def _rule(self, program: Program, rule: Rule, wanted: Bindings | None, pattern: Pattern, depth: int) -> Explanation:
        if wanted is None:
            return Explanation(str(rule), "has a head that does not fit")
        stops = sorted(self._stops(program, rule, wanted, pattern), key=lambda stop: (stop.progress, stop.attempt.time))
        if not stops:
            return self._unstarted(program, rule, wanted, depth)
        best = stops[-1]
        if (head := _head(program, best.attempt.path[best.place])[0]) and "~" not in head:
            # It derived another tuple, so it says more where it stopped after that.
            best = next((stop for stop in reversed(stops) if stop.attempt.time > best.attempt.time), best)
        attempt = best.attempt
        note, reasons = self._stop(program, attempt, best.place, wanted, depth)
        rows = visible(self._passed(attempt, best.place), attempt.time)[0]
        if isinstance(attempt.path[best.place], Count | Collect):  # A view's match can go again within its step.
            for present, row in islice(self._obstacles(attempt.premises, attempt.time), 1):
                note = f"stopped at notin {self._written(present)}: there was such a row"
                rows, reasons = [each for each in rows if isinstance(each, Record)], [self._explainer.explain(row)]
        matched = [Explainer(self._history, 0).explain(each, attempt.time) for each in rows[:MOST_ANSWERS]]
        matched = [Explanation(f"matched {each.text}", each.note.removesuffix(GOES_ON)) for each in matched]
        return Explanation(str(rule), f"on {attempt.node} at {attempt.time:.3f} {note}", matched + reasons)

    def _unstarted(self, program: Program, rule: Rule, wanted: Bindings, depth: int) -> Explanation:
        for strand in program.strands:
            first, name = strand.elements[0], strand.trigger.partition("#")[0]
            last = strand.elements[-1]
            is_negated = strand.role is Role.FOLLOW_ABSENCE or (isinstance(last, Count) and last.negated)
            if strand.rule is not rule or strand.role is Role.CHECK or is_negated:
                continue
            if any(each.event == name for each in program.periodics):
                return Explanation(str(rule), "stopped at periodic, which has not fired there")
            if "~" not in name.removesuffix(RESTS):
                names = first.names if isinstance(first, Match) else (None,) * (program.relations[name].arity or 1)
                missing = plain(name, tuple([wanted.get(each or "", ANY) for each in names]))
                change = f" to {strand.trigger.partition('#')[2]}" * strand.trigger.endswith(("#delete", "#expire"))
                note = f"stopped at {self._written(missing)}: there was none{change}"
                return Explanation(str(rule), note, self._deeper(missing, depth))
        return Explanation(str(rule), "never ran")

    def _deeper(self, missing: Pattern, depth: int) -> list[Explanation]:
        is_new = missing not in self._asked and len(self._asked) < _MOST_QUESTIONS and "~" not in missing.name
        if is_new and depth >= self._most_missing:
            return [Explanation(self._written(missing), GOES_ON)]
        return [self.why_not(missing, depth + 1)] if is_new else []

    def _stop(
        self, program: Program, attempt: Attempt, place: int, wanted: Bindings, depth: int
    ) -> tuple[str, list[Explanation]]:
        element, bindings = attempt.path[place], attempt.bindings
        bound = {name for each in attempt.path[:place] for name in _binds(each)}
        known = wanted | {name: value for name, value in bindings.items() if name in bound}
        if isinstance(element, Join):
            missing = sought(element, known, attempt.node)
            if "~" in missing.name:
                return "stopped at a term on another node or in an aggregate, which had no match", []
            return f"stopped at {self._written(missing)}: there was no such row", self._deeper(missing, depth)
        if isinstance(element, AntiJoin):
            present = sought(element, known, attempt.node)
            rows = [self._explainer.explain(each) for each in self._held_then(present, attempt.time)[:1]]
            return f"stopped at notin {self._written(present)}: there was such a row", rows
        if isinstance(element, Select):
            return cut(f"stopped at {spelt(element.condition, bindings)}{_where(element.condition, bindings)}"), []
        if isinstance(element, Assign | Unnest | Reduce) and not isinstance(element, Project):
            name = element.name
            outcome = f"gave {brief(bindings[name])}" if name in bindings else "gave nothing"
            return cut(f"stopped at {element.detail()}, which {outcome}"), []
        if isinstance(element, Unpack):
            return cut(
                f"stopped at {element.detail().partition(' := ')[0]}: {brief(bindings[element.source])} differs"
            ), []
        if isinstance(element, Stage):
            return "ran, and its element yielded no such tuple", []
        if HEAD not in bindings:
            return "stopped at its head, whose fields could not be computed", []
        if isinstance(element, After):
            return f"only set a timer{timer_fate(self._history, element, attempt)}", []
        return self._instead(program, element, bindings[HEAD]), []

    def _instead(self, program: Program, end: Element, row: Row) -> str:
        name, aggregates = _head(program, end)
        if "~" in name.removesuffix(RESTS):
            there = row[1] if name.endswith(">") else row[0]
            return f"matched so far, but the rest of its body, on {brief(there)}, did not follow"
        if aggregates:
            [key] = [each.grouping.key for each in _aggregates(program, end)]
            results = matching(self._history, Pattern(name, (ANY,) * len(row)))
            row = next((each.row for each in results if key(each.row) == key(row)), row)
        return f"derived {self._written(plain(name, row))} instead"

    def _held_then(self, pattern: Pattern, time: float) -> list[Record]:
        records = [*self._history.held.get(pattern.fields[0], {}).values(), *self._history.records]
        fitting = [each for each in records if each.name == pattern.name and fits(pattern.fields, each.row)]
        then = [each for each in fitting if each.arrived is not None and each.arrived <= time]
        return [each for each in then if each.ended is None or each.ended >= time]
