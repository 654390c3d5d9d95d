from contextlib import suppress

import pytest

from tests.p2node.libsql.hrana import CLOSE, Failed, Stream, start
from tests.p2node.processes import Nodes


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("libsql")) as nodes:
        yield start(nodes)


@pytest.fixture
def streams(node):
    opened = []

    def open_one(at=node, token=None):
        opened.append(Stream(at, token))
        return opened[-1]

    yield open_one
    for each in opened:
        each.http.close()
        if each.baton:  # A node that stops would wait for its transaction.
            with suppress(Failed, OSError):
                each.pipeline(CLOSE)
            each.http.close()


@pytest.fixture
def stream(streams):
    return streams()
