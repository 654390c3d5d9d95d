"""The names of a query's columns. Python tells them only after a first step, which must not hold up the node."""

import re
import sqlite3
from contextlib import suppress
from itertools import takewhile

from dbops.sql.errors import as_sql_error
from dbops.sql.text import Bindings, Parameters
from dbops.sql.words import split_words

_MAX_INSTRUCTIONS = 100_000


def result_names(empty_copy: sqlite3.Connection, sql: str, parameters: Parameters) -> list[str]:
    end = max(word.end for word in takewhile(lambda word: word.key != "limit" or word.depth, split_words(sql)))
    query, nulls = sql[:end], parameters.nulls(end)
    with suppress(sqlite3.OperationalError):  # VALUES takes no LIMIT, and a UNION does its work before it looks at one.
        return _described(empty_copy, f"{query} LIMIT 0", nulls)
    try:  # With a LIMIT of its own, a subquery is not merged into this one, and so is never started.
        names = _described(empty_copy, f"SELECT * FROM (SELECT * FROM ({query}) LIMIT -1 OFFSET 0) LIMIT 0", nulls)
    except sqlite3.Error as error:
        raise as_sql_error(error) from None
    bases = [re.sub(r":\d+\Z", "", name) for name in names]  # A subquery numbers the names that it repeats.
    return [base if base in names[:at] else names[at] for at, base in enumerate(bases)]


def _described(connection: sqlite3.Connection, sql: str, bindings: Bindings) -> list[str]:
    connection.set_progress_handler(lambda: True, _MAX_INSTRUCTIONS)
    try:
        return [column[0] for column in connection.execute(sql, bindings).description]
    finally:
        connection.set_progress_handler(None, 0)
