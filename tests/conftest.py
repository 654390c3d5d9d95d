"""Keeps the cycle collector from walking the same compiled programs all through the run."""

import gc
from collections import Counter

import pytest

from tests.recompiling import share_work


@pytest.fixture(scope="session", autouse=True)
def _share_compiling():
    with pytest.MonkeyPatch.context() as monkeypatch:
        share_work(monkeypatch)
        yield


@pytest.fixture(scope="module", autouse=True)
def _collect_between_files():
    gc.freeze()
    gc.set_threshold(1_000_000)
    yield
    gc.collect()


def pytest_terminal_summary(terminalreporter):
    """The totals of what tests have counted, such as the faults that they have caused."""
    totals = Counter()
    for report in terminalreporter.getreports("passed"):
        totals.update(dict(report.user_properties))
    for name, total in totals.items():
        terminalreporter.write_line(f"{total:,} {name}")
