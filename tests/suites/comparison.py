"""Compares the outcomes on p2node with those on SQLite, and with the exceptions that the docs list."""

import re
from typing import NamedTuple

PASSED = "passed"
_ROW = re.compile(r"^\| `(\w+)` \| (`.+?`) \| (\d+) \| \S.* \|$", re.MULTILINE)


class Listed(NamedTuple):
    part: str
    patterns: list[str]  # Of names, in which only * is special.
    count: int

    def covers(self, name):
        return any(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), name) for pattern in self.patterns)


def exceptions_in(page):
    """A row has a part of a suite, its tests, their number, and a reason."""
    return [Listed(part, re.findall("`(.+?)`", tests), int(count)) for part, tests, count in _ROW.findall(page)]


def judge_results(expected, found):
    """Outcomes for the steps of a program. One passes on p2node if its result is the same as on SQLite."""
    return dict.fromkeys(expected, PASSED), {
        name: PASSED
        if result == wanted and not result.startswith("unexpected")
        else f"{result:.600}, not {wanted:.600}"
        for name, wanted in expected.items()
        if (result := found.get(name))
    }


def compare(expected, found, exceptions):
    """What is wrong. The numbers must be exact, so that neither a new failure nor a mended one hides in a pattern."""
    if PASSED not in expected.values():
        return ["no test passed on SQLite"]
    lost = [name for name, outcome in expected.items() if outcome == PASSED and found.get(name) != PASSED]
    problems = []
    for listed in exceptions:
        others = [name for name in lost if not listed.covers(name)]
        if (count := len(lost) - len(others)) != listed.count:
            problems.append(f"{', '.join(listed.patterns)}: {count} differ, not {listed.count}")
        lost = others
    return problems + [f"{name}: {found.get(name, 'did not run')}" for name in lost]
