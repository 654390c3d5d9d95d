import pytest

from tests.dbops.integrity.pair import Pair
from tests.dbops.twin import Cluster


@pytest.fixture(scope="session")
def linked_cluster():
    return Cluster()


@pytest.fixture
def pair(linked_cluster):
    pair = Pair(linked_cluster.sim)
    yield pair
    pair.close()
    assert not linked_cluster.sim.errors
