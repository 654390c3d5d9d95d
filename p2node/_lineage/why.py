"""The tree of rules and rows behind a tuple."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from elements.strand.antijoin import AntiJoin
from p2node._lineage.history import RESTS, Absence, History, Premise, Record
from p2node._lineage.terms import Pattern, fits, plain, sought, written
from p2node._terminal import counted, printable

MOST_DEPTH = 40
MOST_LINES = 400
MOST_ANSWERS = 10
GOES_ON = " ..."  # Ends the note of a tuple whose reasons are left out.
_MOST_ANCESTORS = 5000
_MOST_IN_A_ROUND = 60
_LEAST_ROUNDS = 3  # Fewer are shown in full.


@dataclass
class Explanation:
    """A tuple or a term, what there is to say of it, and its reasons. `str` draws the tree."""

    text: str
    note: str = ""
    reasons: list[Explanation] = field(default_factory=list)

    def parts(self, first: str = "", rest: str = "") -> Iterator[tuple[str, str, str]]:
        """For each line: the branches before it, its text and its note."""
        yield first, printable(self.text), printable(self.note)
        for reason in self.reasons:
            branch, stem = ("└ ", "  ") if reason is self.reasons[-1] else ("├ ", "│ ")
            yield from reason.parts(rest + branch, rest + stem)

    def __str__(self) -> str:
        return "\n".join(f"{stem}{text}  {note}".rstrip() for stem, text, note in self.parts())


def _is_hidden(record: Record) -> bool:
    return "~" in record.name.removesuffix(RESTS) and not record.origin.startswith("timer")


def _unmirrored(record: Record, time: float) -> Record:
    """A row of a cycle across nodes only mirrors the one that its rule derived."""
    match record.premises:
        case (Record() as source,) if source.name == record.name + RESTS:
            return source.as_of(time)
    return record


def visible(premises: Iterable[Premise], time: float) -> tuple[list[Premise], int]:
    """With the compiler's own tuples replaced by what they rest on. Also counts the matches that are left out."""
    found: dict[int, Premise] = {}
    waiting, seen, left_out = [*premises][::-1], set[int](), 0
    while waiting:
        each = waiting.pop()
        if isinstance(each, Absence):
            if isinstance(each.element, AntiJoin) and "~" not in each.element.lookup.relation.name.removesuffix(RESTS):
                found[id(each)] = each
        elif id(each := each.as_of(time)) not in seen:
            seen.add(id(each))
            if _is_hidden(each) and not each.is_forgotten:
                waiting += each.premises[::-1]
                left_out += each.left_out
            else:
                found[id(each)] = each
    return list(found.values()), left_out


def _kind(record: Record) -> object:
    return record.name, record.rule, record.node


def _round_before(record: Record) -> tuple[Record, tuple[object, ...]] | None:
    """The nearest tuple that this one rests on and that came about in the same way, and the kinds on the way to it."""
    waiting: deque[tuple[Record, tuple[object, ...]]] = deque([(record, ())])
    for _ in range(_MOST_IN_A_ROUND):
        if not waiting:
            break
        each, way = waiting.popleft()
        if way and _kind(each) == _kind(record):
            return each, way
        waiting += [(other, (*way, _kind(other))) for other in each.premises if isinstance(other, Record)]
    return None


def _first_round(record: Record) -> tuple[Record, int]:
    """Go back through a loop, such as a retry, for as long as its rounds are alike. Also counts them."""
    rounds, first_way = 0, None
    while (found := _round_before(record)) and found[1] == (first_way := first_way or found[1]):
        record, rounds = found[0], rounds + 1
    return record, rounds


def ancestors(records: Iterable[Record]) -> set[Record]:
    """These and all that they rest on, or the nearest few thousand."""
    found, waiting = set[Record](), deque(records)
    while waiting and len(found) < _MOST_ANCESTORS:
        if (record := waiting.popleft()) not in found:
            found.add(record)
            waiting += [each for each in record.premises if isinstance(each, Record)]
    return found


def matching(history: History, pattern: Pattern) -> list[Record]:
    """The rows that fit and are held, or else the last time that each tuple which fits arrived; the latest first."""

    def fitting(records: Iterable[Record]) -> list[Record]:
        found = [each for each in records if each.name == pattern.name and fits(pattern.fields, each.row)]
        return sorted(found, key=lambda each: -(each.arrived or 0))

    held = fitting(record for rows in history.held.values() for record in rows.values())
    return held or fitting(history.arrived.values())


class Explainer:
    """For one tree, in which each tuple is explained once."""

    def __init__(self, history: History, most_lines: int = MOST_LINES, most_depth: int = MOST_DEPTH) -> None:
        self._history, self._lines, self._most_depth = history, most_lines, most_depth
        self._shown: set[Record] = set()
        self._open: list[object] = []  # The kinds of the tuples that are being explained.

    def text(self, record: Record) -> str:
        if record.origin.startswith("timer"):
            return "periodic"
        if _is_hidden(record):
            return f"a match of {record.rule.label}" if record.rule else "a match from another node"
        verb = "delete " * (record.origin == "delete")
        return verb + written(record.name, record.row, self._history.programs[record.node])

    def ending(self, record: Record) -> str:
        """What has become of a row, if it is gone."""
        last = record.as_of(math.inf)
        if last.ended is None:
            return ""
        if record.name.endswith(RESTS):  # Another derivation of the same row may have taken over.
            last = self._history.arrived.get(plain(*record.key), last)
            if last.ended is None:
                return ""
        ender = last.ender
        by = "" if not ender else f" by {ender.rule.label}" if ender.rule and last.ending == "deleted" else ""
        return f"{last.ending}{by} at {last.ended:.3f}"

    def _note(self, record: Record, source: Record) -> str:
        rule = source.rule
        if source.origin in ("rule", "view", "delete"):
            cause = f"by {rule}" if rule else ""
        else:
            cause = f"{source.origin} ({rule.file}:{rule.line})" if rule else source.origin
        parts = [f"{cause} on {source.node} at {source.time:.3f}".strip()]
        if source.arrived is not None and source.home != source.node:
            parts.append(f"reached {source.home} at {source.arrived:.3f}")
        parts += [source.lost, self.ending(record)]
        return ", ".join(filter(None, parts))

    def explain(self, premise: Premise, time: float = math.inf, depth: int = 0) -> Explanation:
        """A view's row is explained by the derivation that held at `time`."""
        self._lines -= 1
        if isinstance(premise, Absence):
            assert isinstance(premise.element, AntiJoin)
            pattern = sought(premise.element, premise.bindings, premise.node)
            return Explanation(f"notin {written(*pattern, self._history.programs[premise.node])}")
        source = _unmirrored(premise, time)
        tree = Explanation(self.text(premise), self._note(premise, source))
        if source.is_forgotten:
            tree.reasons.append(Explanation("...", "what it rests on is no longer remembered"))
        elif source.premises and source in self._shown:
            tree.note = "see above"
        elif source.premises and (depth >= self._most_depth or self._lines <= 0):
            tree.note += GOES_ON
        elif (
            source.origin == "rule"
            and _kind(source) in self._open
            and (loop := _first_round(source))[1] >= _LEAST_ROUNDS
        ):
            self._shown.add(source)
            note = f"after {loop[1]:,} rounds of the same rules, which began with"
            tree.reasons.append(Explanation("...", note, [self.explain(loop[0], loop[0].time, depth + 2)]))
        else:
            self._shown.add(source)
            self._open.append(_kind(source))
            time = time if source.origin == "view" else source.time
            premises, left_out = visible(source.premises, time)
            tree.reasons = [self.explain(each, time, depth + 1) for each in premises]
            self._open.pop()
            if left_out := left_out + source.left_out:
                tree.reasons.append(Explanation("...", f"and {left_out:,} more matches"))
        return tree


def why(history: History, pattern: Pattern, text: str) -> Explanation | None:
    """None if no such tuple is remembered."""
    records, explainer = matching(history, pattern), Explainer(history)
    trees = [explainer.explain(each) for each in records[:MOST_ANSWERS]]
    if len(trees) <= 1:
        return trees[0] if trees else None
    shown = f", of which these are the last {MOST_ANSWERS}" * (len(records) > MOST_ANSWERS)
    return Explanation(text, f"fits {counted(len(records), 'tuple')}{shown}", trees)
