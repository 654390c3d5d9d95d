"""Every planted bug has its place in the rules. One that has no scene of its own must be caught by the seeds."""

import pytest

import p2node
from tests.dbops.faults import (
    test_commit_scenes,
    test_commit_shortcuts,
    test_keyed_races,
    test_raft_shortcuts,
    test_waves,
)
from tests.dbops.faults.bugs import BUGS
from tests.dbops.faults.invariants import Violation
from tests.dbops.faults.test_faults import planted, run

WITH_SCENES = {*test_commit_scenes.SCENES, *test_commit_shortcuts.PLANTED, *test_keyed_races.SCENES, test_waves.BUG}
ALL = BUGS | {story.__name__: bug for story, bug in test_raft_shortcuts.BUGS.items()}


@pytest.mark.parametrize("bug", ALL)
def test_each_bug_has_one_place_to_be_planted(bug):
    planted(*ALL[bug][:2])


@pytest.mark.parametrize("bug", [bug for bug in BUGS if bug not in WITH_SCENES])
@pytest.mark.soak
def test_the_seeds_catch_a_planted_bug(bug):
    right, wrong, invariant = BUGS[bug]
    rules, broken = planted(right, wrong), set()
    for seed in range(20):
        try:
            run(seed, rules)
        except Violation as violation:
            broken.add(violation.invariant)
        except p2node.PropertyBroken as error:
            broken.add(error.name)
        if invariant in broken:
            return
    pytest.fail(f"no seed broke {invariant!r}; what broke instead: {sorted(broken)}")
