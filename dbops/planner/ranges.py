"""The intervals of an index, or of a key, that hold all the rows which pass some conditions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple, TypeAlias

from dbops.model.keys import with_affinity
from dbops.model.positions import BEYOND, ordered_value
from dbops.planner.comparisons import (
    INEQUALITIES,
    NOT_NULL,
    PATTERNS,
    Comparison,
    Guards,
    Subject,
    Unserved,
    Value,
    all_hold,
    guards_for,
)
from dbops.planner.expressions import Constant, Expression, affinity_of, enclosed

# First values of an index's terms, each as positions.ordered_value gives it. It is below all that start with it.
Edge: TypeAlias = tuple[bytes, ...]

MAX_COMBINATIONS = 10_000  # Of the IN lists on the columns of one key.
_MAX_SPELLINGS = 16  # Of the start of a LIKE, in an index that tells upper from lower case.
_NULL = ordered_value(None, "BINARY")
_NUMBERS, _BLOBS = (b"\2", b"\3"), (b"\4", BEYOND)
_BEFORE_WILDCARDS = {"LIKE": re.compile(r"[^%_\0\ufffd-\uffff]*"), "GLOB": re.compile(r"[^*?\[\0\ufffd-\uffff]*")}


def after(edge: Edge) -> Edge:
    """Above all that start with it."""
    return (*edge[:-1], edge[-1] + BEYOND) if edge else (BEYOND,)


def _after_text(start: bytes) -> bytes:
    """BEYOND is too low within a text, since one that was made from a blob can have that byte."""
    start = start.rstrip(BEYOND)
    return start[:-1] + bytes([start[-1] + 1])


class Interval(NamedTuple):
    prefix: Edge  # All in it start so.
    low: Edge
    high: Edge  # It ends before this.

    @classmethod
    def of(cls, prefix: Edge) -> "Interval":
        return cls(prefix, prefix, after(prefix))

    def within(self, low: Edge, high: Edge) -> list["Interval"]:
        """Empty, or one."""
        low, high = max(self.low, low), min(self.high, high)
        return [Interval(self.prefix, low, high)] if low < high else []

    def with_nulls_apart(self) -> list["Interval"]:
        border = after((*self.prefix, _NULL))
        return self.within(self.low, border) + self.within(border, self.high)


class _Limit(NamedTuple):
    """A comparison, as far as it is of the terms from `start` on."""

    start: int
    operator: str
    operands: Sequence[Value]


class Ranges:
    """Equalities pin the first terms, and other comparisons bound the next."""

    def __init__(self, terms: Sequence[Subject], comparisons: Mapping[Expression, Sequence[Comparison]]) -> None:
        """`comparisons` are by the condition that they come from."""
        self.terms = terms
        self.guards: Guards = []
        self._affinities = [affinity_of(term.expression) or "BLOB" for term in terms]
        self._pins: list[_Limit] = []
        self._bounds: list[_Limit] = []
        self._is_exact: dict[Comparison, bool] = {}  # Has those that are used.
        every = sorted((each for own in comparisons.values() for each in own), key=lambda each: len(each.operands))
        while any(self._pin(each) for each in every if each.operator in ("=", "IS")):
            pass
        for each in every:
            for start in range(self.pinned + 1) if each.operator not in ("=", "IS") else ():
                self._bound(each, start)
        self.served = [
            condition for condition, own in comparisons.items() if any(map(self._is_exact.__contains__, own))
        ]
        self._patterns = [each for each in self.served if comparisons[each][0].operator in PATTERNS]
        # Those that every row in the intervals passes.
        self.settled = [condition for condition in self.served if all(map(self._is_exact.get, comparisons[condition]))]

    @property
    def pinned(self) -> int:
        return len(self._pins)

    @property
    def narrows(self) -> float:
        """How many terms are pinned, and a half if the next is bounded."""
        return self.pinned + 0.5 * any(bound.operator != NOT_NULL for bound in self._bounds)

    @property
    def combinations(self) -> int:
        return prod(len(pin.operands) for pin in self._pins)

    @property
    def pins_all(self) -> bool:
        """And none of them to NULL."""
        return self.pinned == len(self.terms) and all(pin.operator == "=" for pin in self._pins)

    def is_term(self, at: int, subject: Subject, *, needs_collation: bool = True) -> bool:
        if at >= len(self.terms) or (needs_collation and subject.collation != self.terms[at].collation):
            return False
        guards = guards_for(self.terms[at].expression, subject.expression)
        self.guards += guards or ()
        return guards is not None

    def _pin(self, comparison: Comparison) -> bool:
        count = self.combinations * len(comparison.operands)
        if (self._pins and count > MAX_COMBINATIONS) or not self.is_term(self.pinned, comparison.subjects[0]):
            return False
        self._pins.append(_Limit(self.pinned, comparison.operator, list(map(Value.computed, comparison.operands))))
        self._is_exact[comparison] = True
        return True

    def _bound(self, comparison: Comparison, start: int) -> None:
        subjects, operator, operands = comparison
        length = 0
        while length < len(subjects):
            if not self.is_term(start + length, subjects[length], needs_collation=operator in INEQUALITIES):
                break
            length += 1
        if not length or (operator in PATTERNS and self.terms[start].collation == "RTRIM"):
            return
        operands = operands if operator in PATTERNS else operands[:length]
        # Of rows, one with a NULL lies below the edge without being less.
        is_whole = length == len(subjects) and (length == 1 or operator[0] == ">")
        self._is_exact[comparison] = is_whole and operator not in PATTERNS
        if length < len(subjects):  # The first values may be equal.
            operator = operator[0] + "="
        self._bounds.append(_Limit(start, operator, list(map(Value.computed, operands))))

    def _encoded(self, at: int, value: Any) -> bytes:
        return ordered_value(with_affinity(value, self._affinities[at]), self.terms[at].collation)

    def intervals(self, values: Sequence[Any]) -> list[Interval]:
        """They do not overlap. Raises Unserved."""
        if not all_hold(self.guards, values):
            raise Unserved
        choices = []
        for at, operator, operands in self._pins:
            encoded = dict.fromkeys([self._encoded(at, each.given(values)) for each in operands])
            choices.append([each for each in encoded if each != _NULL or operator == "IS"])
        found = list(map(Interval.of, product(*choices)))
        for bound in self._bounds:
            spans, narrower = list(self._spans(bound, [each.given(values) for each in bound.operands])), []
            for interval in found:
                start = interval.prefix[: bound.start]
                narrower += [each for low, high in spans for each in interval.within(start + low, start + high)]
            found = narrower
        return found

    def _spans(self, bound: _Limit, operands: Sequence[Any]) -> Iterator[tuple[Edge, Edge]]:
        at, operator, _ = bound
        if operator in PATTERNS:
            yield from (((low,), (high,)) for low, high in self._matching(at, self._start(at, operator, *operands)))
            return
        if operator == NOT_NULL:
            yield after((_NULL,)), after(())
            return
        edge = tuple([self._encoded(at + ahead, value) for ahead, value in enumerate(operands)])
        if _NULL in edge:  # Only the values before it can decide.
            edge, operator = edge[: edge.index(_NULL)], operator[0]
        if edge:
            edge = after(edge) if operator in (">", "<=") else edge
            yield (edge, after(())) if operator[0] == ">" else (after((_NULL,)), edge)

    def _start(self, at: int, operator: str, pattern: Any, escape: Any = "\0") -> list[Sequence[str]]:
        """For each character that every match starts with, the forms that it may have in the index."""
        if not (isinstance(pattern, str) and isinstance(escape, str) and escape):
            return []
        has_cases = operator == "LIKE" and self.terms[at].collation == "BINARY"
        forms, count = list[Sequence[str]](), 1
        for each in _BEFORE_WILDCARDS[operator].findall(pattern.partition(escape[0])[0])[0]:
            forms.append((each.upper(), each.lower()) if has_cases and each in ascii_letters else (each,))
            if (count := count * len(forms[-1])) > _MAX_SPELLINGS:
                return forms[:-1]
        return forms

    def _matching(self, at: int, start: Sequence[Sequence[str]]) -> list[tuple[bytes, bytes]]:
        """Numbers and blobs are matched as text."""
        lows = [ordered_value("".join(each), self.terms[at].collation)[:-2] for each in product(*start)]
        may_be_number = self._affinities[at] != "TEXT" and (not start or start[0][0] in "-0123456789Ii")
        return [*[_NUMBERS] * may_be_number, *((low, _after_text(low)) for low in lows), _BLOBS]

    def admitted(self, values: Sequence[Any]) -> list[Expression]:
        """Conditions that about as many rows pass as lie in the intervals. Of a pattern, only its start counts."""
        found = [each for each in self.served if each not in self._patterns]
        for at, operator, operands in self._bounds:
            if operator in PATTERNS:
                with suppress(Unserved):
                    start = self._start(at, operator, *(each.given(values) for each in operands))
                    text = "".join(forms[0] for forms in start).replace("'", "''") + "%*"[operator == "GLOB"]
                    found.append((enclosed(self.terms[at].expression), operator, Constant(f"'{text}'")))
        return found
