"""SQLAlchemy's pytest plugin, and a record of each test's outcome."""

import json
import os
import re
from pathlib import Path

from sqlalchemy import Pool, event
from sqlalchemy.dialects import registry
from sqlalchemy.testing.plugin import pytestplugin

from tests.suites.comparison import PASSED

registry.register("p2node.p2node", "p2node.sqlalchemy", "Dialect")  # The suite spells out the driver in its URLs.
pytest_plugins = [pytestplugin.__name__]
_outcomes = {}


@event.listens_for(Pool, "checkout")
def _enforce_keys(connection, record, _):
    """Both databases enforce foreign keys, except for one class, whose keys refer to columns that are not unique."""
    is_on = "UnicodeSchemaTest" not in os.environ.get("PYTEST_CURRENT_TEST", "")
    if record.info.get("foreign_keys") != is_on:
        record.info["foreign_keys"] = is_on
        connection.execute(f"PRAGMA foreign_keys = {is_on}")


def pytest_runtest_logreport(report):
    name = re.sub(r"_sqlite\+\w+(?=::)", "", report.nodeid.partition("::")[2]).replace("::", ".")
    if report.skipped:
        _outcomes[name] = f"skipped: {report.longrepr[-1]}"
    elif report.failed:
        _outcomes[name] = f"failed: {report.longrepr.reprcrash.message.splitlines()[0]}"
    elif report.when == "call":
        _outcomes[name] = PASSED


def pytest_sessionfinish():
    Path(os.environ["SUITE_OUTCOMES"]).write_text(json.dumps(_outcomes, indent=0))
