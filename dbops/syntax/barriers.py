"""A granted view is worked out before the query that uses it.

Otherwise that query's expressions could run on rows that the view leaves out, and an error could show them. Neither
SQLite nor the planner moves a condition past an OFFSET.
"""

from functools import lru_cache

from dbops.model.schema import Schema, View
from dbops.syntax.words import split_words


def definition(schema: Schema, view: View) -> str:
    """The CREATE VIEW that queries go by."""
    if not view.grants:
        return view.sql
    barred, source = _barred(view.sql)
    return view.sql if schema.table(source) else barred


@lru_cache(maxsize=256)
def _barred(sql: str) -> tuple[str, str]:
    """Also the name of its source, if it is nothing but columns of that."""
    words = split_words(sql)
    start = next(at for at, word in enumerate(words) if word.key == "as" and not word.depth) + 1
    body = words[start:]
    is_columns = all(word.kind in ("bare", "quoted") or word.key in ",*" for word in body)
    is_plain = is_columns and [word.key for word in body if word.key in ("select", "from")] == ["select", "from"]
    query = sql[body[0].start : body[-1].end]
    barred = f"{sql[: body[0].start]} SELECT * FROM ({query}) LIMIT -1 OFFSET 0"
    return barred, body[-1].name if is_plain and body[-2].key == "from" else ""
