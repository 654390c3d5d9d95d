"""Where nodes keep their data when they are not told."""

import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from p2node._network.data_folder import choose_folder
from tests.p2node.processes import P2NODE, cli


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def running(*arguments, until="ready "):
    """Yields the output up to the awaited line."""
    command = [*P2NODE, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = ""
            while until not in output:
                line = process.stdout.readline()
                assert line, output
                output += line
            yield output
        finally:
            process.terminate()
            process.communicate()


def test_a_node_and_a_cluster_find_their_data_again(nodes, tmp_path):
    reserved, address = nodes.reserve()
    reserved.close()
    with running("--listen", address) as output:
        assert f"keeping data in {tmp_path / 'p2node-data' / address.replace(':', '-')}" in output
        cli("sql", "CREATE TABLE t (k INTEGER PRIMARY KEY); INSERT INTO t VALUES (77)", "--node", address)
    with running("cluster", "-n", "1", "--port", address.split(":")[1]) as output:
        assert "keeping data in" in output
        assert "77" in cli("sql", "SELECT k FROM t", "--node", address).stdout


def test_a_cluster_that_leaves_members_out_says_so():
    with running("cluster", "-n", "2", "--port", "0", "--data", "kept", until="Ctrl-C"):
        pass
    with running("cluster", "-n", "1", "--port", "0", "--data", "kept", until="warning") as output:
        assert "has 2 members" in output and "-n 2" in output


@pytest.mark.parametrize(
    "arguments",
    ["--temporary --listen 127.0.0.1:0", "--rules ring.olg --listen 127.0.0.1:0", "cluster -n 1 --port 0 --temporary"],
)
def test_other_nodes_leave_nothing(arguments, tmp_path):
    with running(*arguments.split()) as output:
        assert "nothing is kept" in output
    assert not list(tmp_path.iterdir())


def folder_of(listen, address, advertise=None):
    settings = SimpleNamespace(data=None, is_temporary=False, listen=listen, advertise=advertise)
    return choose_folder(settings, address, has_database=True)


def test_folders_are_named_after_addresses():
    assert folder_of("[::1]:7", "[::1]:7") == folder_of("[::1]:7", "[::1]:7") == Path("p2node-data/__1-7")
    assert folder_of("0.0.0.0:0", "One.example:8", "One.example:8") == Path("p2node-data/one.example-8")


def test_a_free_port_never_brings_another_nodes_store():
    assert len({folder_of("127.0.0.1:0", "127.0.0.1:40000") for _ in range(3)}) == 3


def test_mistakes_are_named():
    for arguments in ["--data", "d", "--temporary"], ["cluster", "--temporary", "--data", "d"]:
        assert "only one of them" in cli(*arguments, status=2).stderr
    Path("p2node-data").touch()
    assert "or say --temporary" in cli("--listen", "127.0.0.1:0", status=1).stderr
