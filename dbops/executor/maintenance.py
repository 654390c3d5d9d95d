"""ANALYZE, REINDEX and VACUUM. Indexes never go stale, and stores reuse free pages, so only the first has work."""

from dbops.model.clients import require_admin
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt, Done, Inspect, Refresh, Steps
from dbops.planner.statistics import RESAMPLE
from dbops.syntax import listing, mirrors
from dbops.syntax.parts import involved, table_of_index
from dbops.syntax.statement import Parsed
from dbops.syntax.text import check_text
from elements.state.sqlite import prepare


def run(attempt: Attempt, parsed: Parsed) -> Steps[Done]:
    require_admin(attempt.client, parsed.verb)
    check_text(parsed.sql)
    if parsed.has("into"):
        raise SqlError(f"{parsed.verb} INTO is not supported; use p2node backup", "NotSupportedError")
    yield Refresh()
    schema = attempt.catalog.schema
    tables = involved(schema, [table_of_index(schema, word.name) for word in parsed.words[1:][-1:]])
    with mirrors.database(mirrors.views_and_system_tables(tables)) as connection, as_sql_errors():
        for sql in [sql for table in tables.published for sql in mirrors.exact(table, names_node=False)]:
            listing.declare(connection, sql)
        prepare(connection, parsed.sql)
    if parsed.verb == "VACUUM" and attempt.written is not None:
        raise SqlError("cannot VACUUM from within a transaction", "OperationalError")
    if parsed.verb == "ANALYZE":
        yield Inspect(" ".join([RESAMPLE, *(str(table.id) for table in tables.published)]))
    return Done()
