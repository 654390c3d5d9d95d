import signal
import sys

import pytest


@pytest.fixture
def announce(capsys):
    """Prints even when the test passes. Through stderr, which pytest-xdist's workers keep."""

    def announce(text):
        with capsys.disabled():
            print(f"\n{text}", file=sys.stderr, flush=True)

    return announce


@pytest.fixture(autouse=True)
def _clean_up_when_terminated():
    """Long runs get cut short. By default SIGTERM would leave their nodes and namespaces behind."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    yield
    signal.signal(signal.SIGTERM, before)
