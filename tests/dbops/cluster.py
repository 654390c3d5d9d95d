from tests.dbops.twin import canonical  # noqa: F401
