"""What the dialect adds to SQLAlchemy's own for SQLite. `make suites` tests the rest."""

import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

import p2node
from p2node._keys.layout import ADMIN
from p2node._local_cluster import LocalCluster
from tests.p2node.processes import cli


@pytest.fixture
def engine(address):
    engine = sa.create_engine(f"p2node://{address}")
    yield engine
    with engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        for name in sa.inspect(connection).get_table_names():
            connection.exec_driver_sql(f"DROP TABLE {name}")
    engine.dispose()


def run(engine, *statements):
    with engine.begin() as connection:
        for sql in statements:
            result = connection.exec_driver_sql(sql)
        return result.all() if result.returns_rows else None


@pytest.mark.parametrize(
    ("url", "addresses", "options"),
    [
        ("p2node://", None, {}),
        ("p2node://[::1]?timeout=2.5&reads=stale", ["[::1]:10000"], {"timeout": 2.5, "reads": "stale"}),
        ("p2node://a:1?node=b:2,c:3&node=d:4&tls=keys/app", ["a:1", "b:2", "c:3", "d:4"], {"tls": "keys/app"}),
    ],
)
def test_urls(url, addresses, options):
    engine = sa.create_engine(url)
    assert engine.dialect.create_connect_args(engine.url) == ([addresses], options)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("me:secret@a:1", "no user"),
        ("a:1/shop", "one database"),
        ("a:1?ssl=on", "no argument 'ssl'"),
        ("a:1?timeout=soon", "number of seconds"),
        ("a:1?tls=x&tls=y", "given once"),
    ],
)
def test_a_wrong_url_is_refused(rest, message):
    with pytest.raises(sa.exc.ArgumentError, match=message):
        sa.create_engine(f"p2node://{rest}")


def test_schema_changes_and_a_first_savepoint_roll_back(engine):
    with engine.connect() as connection:
        with connection.begin_nested():
            connection.exec_driver_sql("CREATE TABLE t (x)")
        assert sa.inspect(connection).get_table_names() == ["t"]
        connection.rollback()
    assert sa.inspect(engine).get_table_names() == []


def test_autocommit(engine):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("CREATE TABLE t (x)")
    with engine.connect() as connection:
        connection.exec_driver_sql("INSERT INTO t VALUES (1)")
    assert run(engine, "SELECT * FROM t") == []


def test_a_lost_update_is_a_conflict_even_through_a_savepoint(engine):
    run(engine, "CREATE TABLE t (k INTEGER PRIMARY KEY, v)", "INSERT INTO t VALUES (1, 0)")
    with engine.connect() as connection:
        seen = connection.exec_driver_sql("SELECT v FROM t").scalar()
        run(engine, "UPDATE t SET v = v + 10")
        with pytest.raises(sa.exc.OperationalError) as caught, connection.begin_nested():
            connection.exec_driver_sql("UPDATE t SET v = ?", (seen + 1,))
        assert isinstance(caught.value.orig, p2node.Conflict) and not caught.value.connection_invalidated
        connection.rollback()
        assert connection.exec_driver_sql("SELECT v FROM t").scalar() == 10


def test_a_commit_that_a_deferred_key_refuses_is_over(engine):
    run(engine, "CREATE TABLE t (k INTEGER PRIMARY KEY, up REFERENCES t DEFERRABLE INITIALLY DEFERRED)")
    with engine.connect() as connection:
        connection.exec_driver_sql("INSERT INTO t VALUES (1, 2)")
        with pytest.raises(sa.exc.IntegrityError):
            connection.commit()
        connection.rollback()
        assert connection.exec_driver_sql("SELECT * FROM t").all() == []


@pytest.mark.parametrize("parent", ["parent", "p" * 60])
def test_alembic_rebuilds_a_parent_and_spares_its_children(engine, parent):
    run(
        engine,
        f"CREATE TABLE {parent} (id INTEGER PRIMARY KEY, name TEXT)",
        f"CREATE TABLE child (id INTEGER PRIMARY KEY, up REFERENCES {parent} (id) ON DELETE CASCADE)",
        f"INSERT INTO {parent} VALUES (1, 'a'), (2, 'b')",
        "INSERT INTO child VALUES (1, 1), (2, 2)",
    )
    with engine.begin() as connection:
        with Operations(MigrationContext.configure(connection)).batch_alter_table(parent) as table:
            table.alter_column("name", nullable=False)
        connection.exec_driver_sql(f"DELETE FROM {parent} WHERE id = 1")
    assert run(engine, "SELECT * FROM child") == [(2, 2)]
    sa.Table(parent, sa.MetaData()).drop(engine)  # Any other drop is SQLite's.
    assert run(engine, "SELECT * FROM child") == []


def test_with_keys_and_a_lost_connection(tmp_path):
    cli("keygen", tmp_path / "keys")
    with LocalCluster(["--temporary"], keys=tmp_path / "keys") as cluster:
        (node,) = cluster.start(1)
        engine = sa.create_engine(f"p2node://{node.address}?tls={tmp_path / 'keys' / ADMIN}&timeout=5")
        with engine.connect() as connection:
            connection.exec_driver_sql("CREATE TABLE t (x)")
            node.process.kill()
            node.wait()
            with pytest.raises(sa.exc.OperationalError) as caught:
                connection.exec_driver_sql("INSERT INTO t VALUES (1)")
        assert isinstance(caught.value.orig, p2node.Unavailable) and caught.value.connection_invalidated


def rebuild(connection, name):
    with Operations(MigrationContext.configure(connection)).batch_alter_table(name) as table:
        table.alter_column("at", nullable=False)


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        ("t", "WITH (replicas = 5, max_nodes = 6, ttl = 60, ttl_column = 'at')"),
        ("t" * 60, "REPLICATED"),
        ("t", "PARTITION BY RANGE (id)"),
        ("t", "WITH (colocate = 'first')"),
    ],
)
def test_alembic_keeps_the_placement_of_a_table_that_it_rebuilds(engine, name, placement):
    ask = f"SELECT clause, id FROM p2_tables WHERE name = '{name}'"
    run(engine, "CREATE TABLE first (id INTEGER PRIMARY KEY)")
    with engine.begin() as connection:  # As when one upgrade makes a table, and then alters it.
        connection.exec_driver_sql(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, at INTEGER) {placement}")
        before = connection.exec_driver_sql(ask).one()
        rebuild(connection, name)
    (after,) = run(engine, ask)
    assert after.clause == before.clause and after.id != before.id


@pytest.mark.parametrize("placement", ["", "PARTITION BY RANGE (id)"])
def test_alembic_keeps_the_grants_and_companions_of_a_table_that_it_rebuilds(engine, placement):
    run(
        engine,
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, at INTEGER) {placement}",
        f"CREATE TABLE beside (id INTEGER PRIMARY KEY) {placement} WITH (colocate = t)",
        "INSERT INTO t VALUES (1, 2)",
        'GRANT SELECT, DELETE ON t TO "a""nn@x", bob',
        "GRANT INSERT ON beside TO eve",
    )
    grants = "SELECT * FROM p2_grants ORDER BY 1, 2, 3"
    before = run(engine, grants)
    with engine.begin() as connection:
        rebuild(connection, "t")
    assert run(engine, "SELECT DISTINCT contents FROM p2_fragments WHERE contents LIKE '%beside%'") == [("beside, t",)]
    assert run(engine, grants) == before and run(engine, "SELECT * FROM t") == [(1, 2)]


@pytest.mark.parametrize(
    ("placement", "cause"),
    [("PARTITION BY HASH (at)", "cannot partition by at"), ("WITH (ttl = 60, ttl_column = at)", "ttl_column names at")],
)
def test_alembic_cannot_remove_a_column_that_the_placement_names(engine, placement, cause):
    run(engine, f"CREATE TABLE t (v INTEGER, at INTEGER) {placement}", "INSERT INTO t VALUES (1, NULL)")
    with (
        pytest.raises(sa.exc.DatabaseError, match=cause),
        engine.begin() as connection,
        Operations(MigrationContext.configure(connection)).batch_alter_table("t") as table,
    ):
        table.drop_column("at")
    assert run(engine, "SELECT * FROM t") == [(1, None)] and sa.inspect(engine).get_table_names() == ["t"]


def test_alembic_cannot_rebuild_a_local_table(engine):
    run(engine, "CREATE TABLE t (at INTEGER) LOCAL")
    with pytest.raises(sa.exc.NotSupportedError, match="LOCAL table t"), engine.begin() as connection:
        rebuild(connection, "t")
    assert run(engine, "SELECT name, placement FROM p2_tables WHERE name LIKE '%t'") == [("t", "local")]
