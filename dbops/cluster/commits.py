"""The commit of a new schema: which groups take part in it. txn/schema_changes.olg has the protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dbops.cluster.changes import Adoption, check_growth
from dbops.cluster.placer import hosts
from dbops.model import positions
from dbops.model.catalog import CATALOG, Catalog, Group
from dbops.model.errors import SqlError
from dbops.model.needs import SHARED, WHOLE, Attempt, Commit, Fetch, Inquire, Lock, Part, Read, Refresh, Steps
from dbops.model.packing import pack
from dbops.model.schema import LOCAL, Schema, Table, fold
from dbops.storage.scans import Scan
from dbops.syntax.statement import parse
from dbops.syntax.text import with_views
from dbops.txn.locks import FENCING
from dbops.txn.requests import WithCommand, part_for
from elements.values import Fact

_FENCE = Lock(WHOLE, FENCING)
_NOTHING = Scan((), "SELECT 1 WHERE 0")


def claim(*locks: Lock) -> Read:
    """In the catalog's group. It is refused if the schema is no longer the attempt's."""
    return Read(CATALOG, locks, _NOTHING, lambda _: None, is_small=True)


def hold_schema(attempt: Attempt) -> Steps[None]:
    """If it has queried the schema, that is validated together with its other reads."""
    if attempt.has_read_schema:
        yield Fetch([claim(Lock(WHOLE, SHARED))], is_last=False)


def define(attempt: Attempt, schema: Schema, adopted: Sequence[Adoption] = ()) -> Steps[None]:
    """Commit this schema, and nothing else. Afterwards, `attempt.catalog` has it."""
    require_hosts(attempt.catalog, schema)
    yield from commit(attempt.catalog, schema, adopted)


def require_hosts(catalog: Catalog, schema: Schema) -> None:
    first_new = catalog.schema.next_table_id
    if not hosts(catalog) and any(table.placement != LOCAL and table.id >= first_new for table in schema.tables):
        raise SqlError("no member holds replicas: start a node without --no-replicas, or make the table LOCAL")


def commit(base: Catalog, schema: Schema, adopted: Sequence[Adoption] = (), writes: Sequence[Part] = ()) -> Steps[None]:
    """The attempt ends if another change has come since `base`."""
    version = base.schema.version + 1
    packed = pack(replace(schema, version=version).to_plain())
    check_growth(base, packed)
    parts = {part.group: part for part in writes}
    for group, is_last in _fenced(base, schema).items():
        _, locks, write = parts.get(group, (group, (), None))
        fenced = WithCommand(write, Fact("db::fence", (version,)), is_last)
        parts[group] = part_for(group, [*locks, _FENCE], fenced)
    yield Commit([Part(CATALOG, [_FENCE], Fact("db::define", (version - 1, packed, adopted))), *parts.values()])
    yield Refresh()
    yield Inquire(Fact("db::announcing", ()))


def _fenced(base: Catalog, new: Schema) -> dict[Group, bool]:
    """For each group, whether it goes."""
    kept = {table.family for table in new.tables}
    fenced: dict[Group, bool] = {
        number: True for number, each in base.fragments.items() if each.family > 0 and each.family not in kept
    }
    affected = {table.id: table for table in _affected(base.schema, new)}
    # A query may read nothing of a table but an index.
    affected |= {table.id: table for table in base.schema.tables if table.owner in affected}
    for table in affected.values():
        if table.family in kept and (table.placement != LOCAL or table.id in base.schema.by_id):
            fenced |= dict.fromkeys(positions.groups_of(base, table), False)
    return fenced


def _affected(old: Schema, new: Schema) -> Iterator[Table]:
    """Those that change, their parents, and those under a changed view or whose triggers use it. More do no harm."""
    changed = sorted(set(old.tables) ^ set(new.tables), key=lambda table: table.id)
    yield from changed
    texts = [table.sql for table in changed if parse(table.sql).has("references")]
    views = sorted(set(old.views) - set(new.views))
    for view in views:
        texts += [view.sql, *(sql for _, sql in view.triggers)]
    if names := {fold(view.name) for view in views}:
        texts += [sql for sql in old.triggers if not names.isdisjoint(with_views(old, sql)[1])]
    for text in texts:
        yield from filter(None, map(old.table, with_views(old, text)[1]))
