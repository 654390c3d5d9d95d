import pytest

from p2node._local_cluster import LocalCluster


@pytest.fixture(scope="module")
def address():
    """Of a real node that a file's tests share."""
    with LocalCluster(["--temporary", "--plugin=p2node.django.functions"]) as cluster:
        yield cluster.start(1)[0].address
