"""How `make suites` judges."""

from tests.suites.comparison import compare, exceptions_in, judge_results

ON_SQLITE = {"A.x[1]": "passed", "A.y": "passed", "B.z": "passed", "C.w": "failed: there too"}
LISTED = exceptions_in("| `basic` | `A.x[*]`, `*.y` | 2 | They attach a file. |\n| `basic` | `B.z` | 1 | |\n")


def test_a_skipped_or_missing_test_is_no_pass():
    assert compare(ON_SQLITE, {"A.x[1]": "passed", "A.y": "skipped"}, []) == ["A.y: skipped", "B.z: did not run"]


def test_only_an_exception_with_a_reason_counts():
    assert compare(ON_SQLITE, {"B.z": "passed"}, LISTED) == []
    assert compare(ON_SQLITE, {}, LISTED) == ["B.z: did not run"]


def test_an_exception_that_no_longer_holds_is_reported():
    assert compare(ON_SQLITE, {"A.y": "passed", "B.z": "passed"}, LISTED) == ["A.x[*], *.y: 1 differ, not 2"]


def test_a_suite_that_did_not_run_proves_nothing():
    assert compare({}, {}, []) == ["no test passed on SQLite"]


def test_a_step_passes_only_with_the_same_result_and_no_surprise():
    on_a_file = {"same": "1", "other": "2", "broken": "unexpected error", "missing": "3"}
    problems = compare(*judge_results(on_a_file, {"same": "1", "other": "2.0", "broken": "unexpected error"}), [])
    assert [problem.partition(":")[0] for problem in problems] == ["other", "broken", "missing"]
