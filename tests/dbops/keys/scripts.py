"""Plays a script on a cluster and on one SQLite, whose rows and errors must agree."""

import sqlite3

import p2node
from tests.dbops.twin import canonical
from tests.support import one_sqlite


def play(db, script):
    """A line is a statement, or a statement and sets of parameters. A comment holds what only p2node takes."""
    oracle = one_sqlite()
    oracle.execute("PRAGMA foreign_keys = ON")
    for line in script.strip().splitlines() if isinstance(script, str) else script:
        sql, *sets = [line.strip()] if isinstance(line, str) else line
        outcomes = []
        for each, text in (oracle, sql), (db, sql.replace("/*", "").replace("*/", "")):
            try:
                outcomes.append(canonical(each.executemany(text, *sets) if sets else each.execute(text)))
            except (p2node.Error, sqlite3.Error) as error:
                outcomes.append(str(error).rpartition(": ")[2])
        assert outcomes[1] == outcomes[0], sql
