"""What a broken constraint does to its transaction, beside one SQLite."""


def test_a_constraint_rolls_back_the_transaction_when_it_does_in_sqlite(pair):
    pair.run("""
        CREATE TABLE parent (id INTEGER PRIMARY KEY, v NOT NULL)
        CREATE TABLE child (id REFERENCES parent)
        CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE ON CONFLICT ROLLBACK, v NOT NULL ON CONFLICT ROLLBACK)
        INSERT INTO parent VALUES (1, 1)
        INSERT INTO t VALUES (1, 1, 1)
    """)
    for sql in (
        "INSERT OR ROLLBACK INTO parent VALUES (1, 1)",
        "INSERT OR ROLLBACK INTO parent VALUES ('mismatch', 1)",
        "INSERT OR ROLLBACK INTO parent SELECT id + 1, NULL FROM t",
        "UPDATE OR ROLLBACK parent SET v = NULL",
        "INSERT OR ROLLBACK INTO child VALUES (404)",
        "INSERT INTO t VALUES (2, 1, 1)",
        "INSERT INTO t VALUES (1, 2, 1), (3, 3, NULL)",
        "UPDATE t SET v = NULL",
        "UPDATE OR ABORT t SET v = NULL",
    ):
        pair.both("BEGIN")
        pair.both("INSERT INTO child VALUES (1)")
        assert pair.both(sql)
        pair.both("COMMIT")
    pair.compare_tables()
