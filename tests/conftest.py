"""Keeps the cycle collector from walking the same compiled programs all through the run."""

import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _collect_between_files():
    gc.freeze()
    gc.set_threshold(1_000_000)
    yield
    gc.collect()
