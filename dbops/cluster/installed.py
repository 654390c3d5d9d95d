"""Rule files that every member runs. The catalog keeps them, and each node's driver compiles them."""

from dataclasses import replace

from dbops.cluster.commits import define
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Done, Refresh, Steps
from dbops.model.requests import Asker, request
from elements.values import Value

MAX_INSTALLED_BYTES = 2**20  # The catalog is sent whole.


@request("db::install", "install {0}", Asker.RULES)
def run(attempt: Attempt, name: Value, packed: Value) -> Steps[Done]:
    """Null removes the file. Counts the files that changed."""
    if not isinstance(name, str) or not isinstance(packed, bytes | None):
        raise SqlError("an installed file needs a name, and its packed text")
    yield Refresh()
    schema = attempt.catalog.schema
    files = {other: text for other, text in (dict(schema.installed) | {name: packed}).items() if text}
    if sum(map(len, files.values())) > MAX_INSTALLED_BYTES:
        raise SqlError(f"the files installed on all nodes would be over the limit of {MAX_INSTALLED_BYTES >> 20} MiB")
    if files == dict(schema.installed):
        return Done(changed=0)
    yield from define(attempt, replace(schema, installed=tuple(files.items())))
    return Done(changed=1)
