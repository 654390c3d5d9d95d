"""The door for SQL text."""

from collections.abc import Iterable, Sequence

from dbops.ddl import changes as ddl
from dbops.ddl import index_builds as building
from dbops.ddl import table_copies
from dbops.executor import explain, selects, writes
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Done, Refresh, Restart, Steps
from dbops.planner.analysis import Statement, analyse, permit_of, with_refresh
from dbops.syntax import dumps
from dbops.syntax.text import Bindings, Parameters, check_length, check_text, first_word, names_in
from dbops.syntax.words import find_phrase, split_words

DEFINITIONS = ("CREATE", "DROP", "ALTER", "GRANT", "REVOKE")
_CONTROL = ("BEGIN", "COMMIT", "END", "ROLLBACK")
_REFUSED = ("SAVEPOINT", "RELEASE", "ATTACH", "DETACH", "VACUUM", "ANALYZE", "REINDEX")


def run(attempt: Attempt, sql: str, parameter_sets: Sequence[Bindings], many: bool) -> Steps[Done]:
    check_length(sql)
    word, rest = first_word(sql)
    if not word or (word == "PRAGMA" and dumps.is_harmless_setting(sql)):
        return Done()
    if word in DEFINITIONS:
        check_text(sql)
        if many:
            raise SqlError("executemany() can only execute DML statements.")
        if copy := table_copies.parse(sql):
            return (yield from table_copies.run(attempt, copy, parameter_sets[0]))
        Parameters((), {}).values(parameter_sets[0])
        return (yield from ddl.run(attempt, sql))
    is_explained = word == "EXPLAIN"
    is_analyzed = is_explained and first_word(rest)[0] == "ANALYZE"
    is_watched = is_explained and first_word(rest)[0] == "WATCH"
    if is_explained:
        sql = _explained(first_word(rest)[1] if is_analyzed or is_watched else rest)
    elif word in _CONTROL:
        raise SqlError(f"{word} needs a connection; here, each statement commits by itself", "NotSupportedError")
    elif word in _REFUSED:
        raise SqlError(f"{word} is not supported", "NotSupportedError")
    statement = yield from prepare(attempt, sql)
    if statement.target and not is_explained:
        try:
            return (yield from writes.run(attempt, sql, parameter_sets, many))
        except SqlError as error:
            if building.may_be_from_draft(statement.target, error):
                yield Restart("stale")  # It waits to see whether there will be such an index.
            raise
    if many:
        raise SqlError("executemany() can only execute DML statements.")
    if is_explained and attempt.client:
        permit_of(attempt.client, attempt.catalog.schema, attempt.shared).check_explain(statement)
    if is_watched:
        return (yield from explain.watch(statement))
    if is_explained:
        return (yield from (explain.analyze if is_analyzed else explain.run)(attempt, statement, parameter_sets[0]))
    return (yield from selects.run(attempt, statement, parameter_sets[0]))


def may_write(sql: str) -> bool:
    word = first_word(sql)[0]
    if word == "WITH":
        return any(each.key in ("into", "update", "delete") for each in split_words(sql))
    return word in ("INSERT", "REPLACE", "UPDATE", "DELETE")


def may_precede(sql: str, writes_before: Iterable[str]) -> bool:
    """For a change of the schema: whether all comes out the same if it is made before these writes and not after."""
    words = split_words(sql)
    if ddl.makes_index(words):
        return words[1].key != "unique" or all(map(_only_inserts, writes_before))
    keys = [word.key for word in words[:2]]
    return keys == ["create", "view"] or (keys == ["create", "table"] and not table_copies.parse(sql))


def _only_inserts(sql: str) -> bool:
    word, rest = first_word(sql)
    if word != "INSERT" or first_word(rest)[0] != "INTO":
        return False
    return "conflict" not in names_in(sql) or find_phrase(split_words(sql), "on", "conflict") is None


def refuse_unless_rows(sql: str, place: str) -> None:
    if (word := first_word(sql)[0]) in (*DEFINITIONS, *_CONTROL, *_REFUSED, "EXPLAIN", ""):
        raise SqlError(f"{word or 'an empty statement'} is not supported in {place}", "NotSupportedError")


def prepare(attempt: Attempt, sql: str) -> Steps[Statement]:
    statement = yield from with_refresh(lambda: analyse(attempt, sql))
    if statement.reads_schema or statement.reads_pragma:  # No fragment would tell it that its schema is old.
        yield Refresh()
        return analyse(attempt, sql)
    return statement


def _explained(sql: str) -> str:
    word, rest = first_word(sql)
    if word == "QUERY" and first_word(rest)[0] == "PLAN":
        sql = first_word(rest)[1]
        word = first_word(sql)[0]
    if word in (*DEFINITIONS, *_CONTROL, *_REFUSED):
        raise SqlError(f"EXPLAIN {word} is not supported", "NotSupportedError")
    return sql
