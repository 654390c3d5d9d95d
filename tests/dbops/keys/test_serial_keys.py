"""A key of type SERIAL takes NULLs as in SQLite, which Drizzle's migrator needs."""

import pytest

from tests.dbops.keys.scripts import play


@pytest.mark.parametrize("placement", ["", "REPLICATED", "PARTITION BY HASH (id)"])
def test_it_takes_nulls_and_is_otherwise_a_key(db, placement):
    play(
        db,
        f"""
        CREATE TABLE t (id SERIAL PRIMARY KEY, v) /*{placement}*/
        CREATE TABLE child (parent REFERENCES t ON DELETE CASCADE)
        INSERT INTO t (v) VALUES ('a'), ('b')
        INSERT INTO t VALUES (NULL, 'c'), (1, 'd'), ('2', 'e')
        INSERT INTO t VALUES (1, 'clash')
        INSERT OR IGNORE INTO t VALUES (2, 'ignored')
        INSERT INTO t VALUES (1, 'f') ON CONFLICT (id) DO UPDATE SET v = v || excluded.v RETURNING *
        REPLACE INTO t VALUES (2, 'g')
        UPDATE t SET id = 7 WHERE id IS NULL
        UPDATE t SET id = 7 WHERE v = 'a'
        INSERT INTO child VALUES (1), (7)
        INSERT INTO child VALUES (9)
        ALTER TABLE t ADD COLUMN w
        ALTER TABLE t RENAME COLUMN id TO k
        INSERT INTO t (k) VALUES (7)
        DELETE FROM t WHERE k = 7
        SELECT * FROM t WHERE k = 1
        SELECT * FROM t
        SELECT * FROM child
        PRAGMA table_info(t)
        PRAGMA index_list(t)
        """,
    )


@pytest.mark.parametrize("body", ["(id SERIAL PRIMARY KEY NOT NULL, v)", "(id SERIAL PRIMARY KEY, v) WITHOUT ROWID"])
def test_it_takes_none_where_sqlite_does_not(db, body):
    play(
        db, [f"CREATE TABLE t {body}", "INSERT INTO t (v) VALUES (1)", "INSERT INTO t VALUES (1, 2)", "SELECT * FROM t"]
    )
