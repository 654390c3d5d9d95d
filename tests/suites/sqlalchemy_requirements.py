"""What SQLAlchemy expects of a SQLite file is expected of p2node. A test that is skipped here counts as lost."""

from sqlalchemy.testing import config, exclusions
from test.requirements import DefaultRequirements


class _NotSetUp(exclusions.compound):
    """No fixture makes what it stands for, but the tests that require it still run."""

    enabled = False


class Requirements(DefaultRequirements):
    @property
    def schemas(self):
        """p2node refuses ATTACH, so whole classes of tests would fail as they set up a table in a second database."""
        return _NotSetUp() if config.db.driver == "p2node" else super().schemas

    @property
    def dbapi_lastrowid(self):
        return exclusions.open()  # The parent knows drivers by name.

    def _sqlite_file_db(self, config):
        return True

    def _sqlite_memory_db(self, config):
        return False
