"""Runs a statement that changes the schema, as part of a transaction or as one of its own."""

from dbops.ddl import changes, grants, index_builds, sequences, stored_rows, table_copies
from dbops.executor import key_checks
from dbops.executor.scope import Scope
from dbops.model.clients import require_admin
from dbops.model.needs import Attempt, Define, Done, Refresh, Steps
from dbops.planner.function_checks import require_functions
from dbops.syntax import pragmas
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings, Parameters, check_text


def run(attempt: Attempt, parsed: Parsed, bindings: Bindings = (), scope: Scope | None = None) -> Steps[Done]:
    check_text(parsed.sql)
    if not (parsed.table_copy or parsed.sets_sequence):
        Parameters((), {}).values(bindings)
    require_admin(attempt.client, "changing the schema or its grants")
    if parsed.verb in ("CREATE", "DROP", "ALTER") and not parsed.table_copy:
        changes.refuse_by_name(parsed.words)
        yield from require_functions(attempt, [parsed.sql])
    if scope:
        return (yield from _change(attempt, parsed, bindings, scope))
    if parsed.creates in ("index", "unique index") and (yield from index_builds.run(attempt, parsed)):
        return Done()
    scope = Scope(attempt, is_shown=False)
    return (yield from scope.run(_change(attempt, parsed, bindings, scope)))


def _change(attempt: Attempt, parsed: Parsed, bindings: Bindings, scope: Scope) -> Steps[Done]:
    is_fresh = scope.has_own_schema or (yield Refresh())  # Its commit checks the one that its own rests on.
    if parsed.table_copy:
        return (yield from table_copies.run(attempt, parsed, bindings, scope))
    if parsed.sets_sequence:
        return (yield from sequences.write(attempt, parsed, bindings))
    if parsed.verb in ("GRANT", "REVOKE"):
        return (yield from grants.run(attempt, parsed.words))
    old = attempt.catalog.schema
    if parsed.pragma:
        yield Define(pragmas.with_header(old, parsed))
        return Done()
    new = yield from changes.planned(attempt, parsed)
    # IF EXISTS may have found nothing to do in a schema that is out of date.
    if not is_fresh or (new.tables, new.views) != (old.tables, old.views):
        for table in old.declared if parsed.verb == "DROP" else ():
            if table.id not in new.by_id:
                yield from key_checks.before_drop(attempt, table)
        yield Define(new)
        yield from stored_rows.follow(attempt, scope, parsed, old)
        if parsed.verb == "ALTER":
            yield from sequences.inherit(attempt, old)
    return Done()
