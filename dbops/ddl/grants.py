"""GRANT and REVOKE. Both change the schema, so they reach every node as a new table does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Define, Done, Inspect, Steps
from dbops.model.schema import PRIVILEGES, Schema, Table, View, fold
from dbops.syntax.words import Word, find_phrase

_Object = TypeVar("_Object", Table, View)

_FORMS = (
    "syntax error; write GRANT privileges ON tables TO clients, REVOKE privileges ON tables FROM clients, "
    f"or REVOKE CERTIFICATE name. The privileges are {', '.join(PRIVILEGES)} and ALL"
)


def run(attempt: Attempt, words: list[Word]) -> Steps[Done]:
    if find_phrase(words, "revoke", "certificate") == 0:
        return (yield from _revoke_certificates(attempt, [fold(name) for name in _names(words[2:])]))
    is_grant = words[0].key == "grant"
    on, to = find_phrase(words, "on"), find_phrase(words, "to" if is_grant else "from")
    if on is None or to is None or to < on:
        raise SqlError(_FORMS, "OperationalError")
    privileges, clients = _privileges(words[1:on]), [fold(name) for name in _names(words[to + 1 :])]
    schema, warnings = attempt.catalog.schema, []
    for name in _names(words[on + 1 + (words[on + 1].key == "table") : to]):
        old = _find(schema, name)
        is_read_only = isinstance(old, View) and not old.triggers and is_grant
        if is_read_only and privileges not in (None, ["SELECT"]):
            raise SqlError(f"{old.name} is a view without triggers, so it has only SELECT")
        listed = privileges or (["SELECT"] if is_read_only else PRIVILEGES)
        pairs = {(client, privilege) for client in clients for privilege in listed}
        grants = tuple(sorted(pairs | set(old.grants) if is_grant else set(old.grants) - pairs))
        if not is_grant and grants == old.grants:
            warnings.append(f"there was no such grant on {old.name}")
        schema = replace(schema, tables=_with(schema.tables, old, grants), views=_with(schema.views, old, grants))
    yield Define(schema)
    return Done(warnings=warnings)


def _with(objects: Sequence[_Object], old: Table | View, grants: tuple[tuple[str, str], ...]) -> tuple[_Object, ...]:
    return tuple([each._replace(grants=grants) if each is old else each for each in objects])


def _find(schema: Schema, name: str) -> Table | View:
    candidates: list[Table | View] = [*schema.published, *schema.views]
    for each in candidates:
        if fold(each.name) == fold(name):
            return each
    if fold(name).startswith("p2_"):
        raise SqlError(f"{name} is a system table; make a view of it, and grant that")
    raise SqlError(f"no such table: {name}", "OperationalError")


def _names(words: Sequence[Word]) -> list[str]:
    """One or more, with commas between them."""
    names, commas = words[::2], words[1::2]
    are_names = all(word.kind in ("bare", "quoted") and word.name for word in names)
    if len(words) % 2 == 0 or not are_names or any(word.key != "," for word in commas):
        hint = ". Put a name that has a . @ or - in double quotes" if any(w.key[0] in ".@-" for w in words) else ""
        raise SqlError(_FORMS + hint, "OperationalError")
    return [word.name for word in names]


def _privileges(words: Sequence[Word]) -> list[str] | None:
    """None for all."""
    if [word.key for word in words] in (["all"], ["all", "privileges"]):
        return None
    privileges = [name.upper() for name in _names(words)]
    if not set(privileges) <= set(PRIVILEGES):
        raise SqlError(_FORMS, "OperationalError")
    return privileges


def _revoke_certificates(attempt: Attempt, names: list[str]) -> Steps[Done]:
    if attempt.admin in names:
        raise SqlError(
            "this connection uses that certificate; make another with p2node keygen --admin, and revoke it with that"
        )
    live = [certificate for _, _, state, _, _, certificate in (yield Inspect("p2_nodes")) if state == "live"]
    if (using := sum(name in names for name in live)) and 2 * using >= len(live):
        raise SqlError(
            f"{using} of the {len(live)} live nodes use that certificate, so the cluster would stop; "
            "first restart them, one at a time, with keys from p2node keygen --node"
        )
    schema = attempt.catalog.schema
    yield Define(replace(schema, revoked=tuple(sorted({*schema.revoked, *names}))))
    unknown = [name for name in names if name not in {*schema.grantees, *live}]
    return Done(warnings=[f"{name} has no grants and is no live node's key; is it spelt right?" for name in unknown])
