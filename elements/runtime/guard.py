"""Stops a step that runs away.

Strands only count down a budget. The guard hands that out in stretches, and looks at the step between them.
"""

from collections import deque

from elements.program import Program, Rule
from elements.values import Fact, Value

_FIRST_STRETCH, _LONGEST_STRETCH = 128, 8192
_MAX_DEPTH = 1000  # Python hashes a list by unchecked recursion, so far deeper ones would end the process.
_MAX_WIDTH = 16  # Longer lists are data, and too costly to search.
TOO_DEEP = "a value is nested too deeply"


class Runaway(BaseException):
    """A step over its limit. It is no Exception, so that it passes the guards around expressions and elements."""

    def __init__(self, cause: str, rules: list[Rule]) -> None:
        super().__init__(f"{cause}, in {', '.join(map(str, rules))}" if rules else cause)
        self.rules = rules


def _is_too_deep(row: Value) -> bool:
    level = [row]
    for _ in range(_MAX_DEPTH):
        lists = [value.fields if type(value) is Fact else value for value in level]
        parts = [part for items in lists if len(items) <= _MAX_WIDTH for part in items if type(part) in (tuple, Fact)]
        if not parts:
            return False
        level = parts[:_MAX_WIDTH]
    return True


class Guard:
    def __init__(self, program: Program, derived: list[int]) -> None:
        self._program, self._derived = program, derived
        self.first_stretch = min(_FIRST_STRETCH, program.max_derivations // 2)
        self.is_fresh = True  # As `reset()` leaves it. Most steps are short, and need no call.
        self._marks: deque[list[int]] = deque(maxlen=2)  # The rules' counters after the last two stretches.
        self.reset()

    def reset(self, leeway: int = 1) -> None:
        """Begin a step that may derive `leeway` times as much as usual."""
        self._limit = self._program.max_derivations * leeway
        self._granted: float = self.first_stretch
        self._marks.clear()
        self.is_fresh = leeway == 1

    def extend(self, overdraft: float, rule: Rule, row: Value) -> float:
        """The next stretch, now that deriving this row has used up the last. Raises Runaway if there is none."""
        spent = self._granted + overdraft
        if spent > self._limit:
            raise self.blame(f"over the limit of {self._limit:,} derivations (MAX_DERIVATIONS)", rule)
        if _is_too_deep(row):
            raise self.blame(TOO_DEEP, rule)
        self._marks.append(list(self._derived))
        self.is_fresh = False
        stretch = min(spent, _LONGEST_STRETCH, self._limit - spent)
        self._granted = spent + stretch
        return stretch

    def blame(self, cause: str, running: Rule | None = None) -> Runaway:
        """Name the rules that were still deriving near the end."""
        before = self._marks[0] if self._marks else self._derived
        rules = self._program.rules
        return Runaway(cause, [r for r in rules if r is running or self._derived[r.number] > before[r.number]])
