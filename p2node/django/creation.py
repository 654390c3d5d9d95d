"""Test databases. A cluster is one database, so each is a temporary node of its own."""

import atexit
import os
import subprocess
import tempfile
from typing import Any

from django.db.backends.base.creation import BaseDatabaseCreation

from elements.errors import Error
from p2node._local_cluster import P2NODE, LocalCluster

PLUGIN = "p2node.django.functions"
# A key of the settings: the address of each test database, by NAME. While it is there, HOST and PORT are not used.
# Django hands the settings on to threads and to the processes of `--parallel`.
TEST_NODES = "TEST_NODES"


class DatabaseCreation(BaseDatabaseCreation):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._clusters: dict[str, LocalCluster] = {}

    def _start_node(self, name: str) -> str:
        settings = self.connection.settings_dict
        plugins = [PLUGIN, *settings["TEST"].get("PLUGINS", ())]
        cluster = self._clusters[name] = LocalCluster(["--temporary", *(f"--plugin={each}" for each in plugins)])
        atexit.register(cluster.stop)
        address = settings.setdefault(TEST_NODES, {})[name] = cluster.start(1)[0].address
        return address

    def _create_test_db(self, verbosity: int, autoclobber: bool, keepdb: bool = False) -> None:
        os.environ.pop("P2NODE_TLS", None)  # That key is the live cluster's.
        self._start_node(self._get_test_db_name())

    def _clone_test_db(self, suffix: str, verbosity: int, keepdb: bool = False) -> None:
        self.connection.close()  # A forked worker must not share it.
        settings = self.connection.settings_dict
        source = settings[TEST_NODES][settings["NAME"]]
        target = self._start_node(self.get_test_db_clone_settings(suffix)["NAME"])
        with tempfile.TemporaryDirectory() as folder:
            for command, node in ("backup", source), ("restore", target):
                arguments = [*P2NODE, command, os.path.join(folder, "test.db"), "--node", node]
                if (result := subprocess.run(arguments, capture_output=True, text=True)).returncode:
                    raise Error(f"cannot clone the test database: {result.stderr}")

    def set_as_test_mirror(self, primary_settings_dict: dict[str, Any]) -> None:
        super().set_as_test_mirror(primary_settings_dict)
        self.connection.close()
        if TEST_NODES in primary_settings_dict:
            self.connection.settings_dict[TEST_NODES] = primary_settings_dict[TEST_NODES]

    def destroy_test_db(
        self, old_database_name: str | None = None, verbosity: int = 1, keepdb: bool = False, suffix: str | None = None
    ) -> None:
        """A temporary node cannot be kept."""
        super().destroy_test_db(old_database_name, verbosity, False, suffix)
        if suffix is None:
            del self.connection.settings_dict[TEST_NODES]

    def _destroy_test_db(self, test_database_name: str, verbosity: int) -> None:
        self._clusters.pop(test_database_name).stop()
