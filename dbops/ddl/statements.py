"""Runs a statement that changes the schema."""

from dbops.ddl import changes, grants, index_builds, table_copies
from dbops.model.clients import require_admin
from dbops.model.needs import Attempt, Define, Done, Refresh, Steps
from dbops.model.packing import pack
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings, Parameters, check_text


def run(attempt: Attempt, parsed: Parsed, bindings: Bindings = ()) -> Steps[Done]:
    check_text(parsed.sql)
    if parsed.table_copy:
        require_admin(attempt.client, "changing the schema")
        return (yield from table_copies.run(attempt, parsed.table_copy, bindings))
    Parameters((), {}).values(bindings)
    require_admin(attempt.client, "changing the schema or its grants")
    if parsed.verb in ("GRANT", "REVOKE"):
        return (yield from grants.run(attempt, parsed.words))
    changes.refuse_by_name(parsed.words)
    is_fresh = yield Refresh()
    old, draft = attempt.catalog.schema, changes.new_draft(attempt)
    new = yield from changes.planned(attempt, parsed, draft)
    if found := index_builds.find_draft(new, draft):
        return (yield from index_builds.run(attempt, parsed.sql, *found))
    if is_fresh and pack(new.to_plain()) == pack(old.to_plain()):
        return Done()
    yield Define(new)  # Also for IF EXISTS that found nothing to do in a schema which may be out of date.
    return Done(warnings=["foreign keys are accepted, but not enforced"] if parsed.has("references") else ())
