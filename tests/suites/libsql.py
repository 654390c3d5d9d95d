"""Runs the programs in libsql_clients/, which use libSQL's stock clients, on a local file or on three real nodes."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from p2node._keys.issuing import found
from p2node._local_cluster import P2NODE, LocalCluster

SOURCES = Path(__file__).with_name("libsql_clients")
JAVASCRIPT = {"libsql_js": "client.mjs", "drizzle": "drizzle.mjs"}
PROGRAMS = *JAVASCRIPT, "libsql_python"
NODES = 3


def install_packages(folder):
    """Beside a copy of the programs, which is where Node.js looks for them."""
    shutil.copytree(SOURCES, folder / SOURCES.name, dirs_exist_ok=True)
    subprocess.run(
        ["npm", "install", "--no-audit", "--no-fund", "--loglevel=error"], cwd=folder / SOURCES.name, check=True
    )


def command(part, folder):
    if part in JAVASCRIPT:
        return ["node", folder / SOURCES.name / JAVASCRIPT[part]]
    return [sys.executable, SOURCES / "client.py"]


@contextmanager
def target(database):
    """What a program is told: a URL for each node, a token, and the ID of the last node's process, for it to kill."""
    with tempfile.TemporaryDirectory() as scratch:
        if database == "sqlite":
            yield {"urls": [f"file:{scratch}/suite.db"] * NODES, "token": None, "victim": None}
            return
        found(keys := Path(scratch, "keys"))
        token = subprocess.check_output([*P2NODE, "keygen", keys, "--token", "admin"], stderr=subprocess.DEVNULL)
        with LocalCluster(["--libsql", "0"], data=Path(scratch), keys=keys) as cluster:
            nodes = cluster.start(NODES)
            cluster.settle()
            urls = [node.libsql for node in nodes]
            yield {"urls": urls, "token": token.decode().strip(), "victim": nodes[-1].process.pid}


def is_page_right(folder):
    """Follows docs/libsql.md, with the examples that need npm."""
    told = {"DOCS_NODE_MODULES": folder / SOURCES.name / "node_modules"}
    pytest = sys.executable, "-m", "pytest", "-q", Path(__file__).parents[1] / "docs", "-k", "libsql"
    return subprocess.run(pytest, env=os.environ | told).returncode == 0
