import signal

import pytest

import p2node
from tests.p2node.processes import Nodes


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes, p2node.connect(nodes.start().address, autocommit=True) as db:
        yield db


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """A command that runs in this process sets its own."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)
