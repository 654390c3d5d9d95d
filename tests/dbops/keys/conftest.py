import pytest

from tests.dbops.twin import Cluster


@pytest.fixture(scope="module")
def three():
    return Cluster(3)


@pytest.fixture
def db(three):
    with three.sim.connect("n0", autocommit=True) as db:
        yield db
        db.rollback()
        for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid DESC").fetchall():
            if not name.startswith("sqlite_"):
                db.execute(f"DROP TABLE {name}")
