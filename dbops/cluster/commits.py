"""The commit of a new schema: which groups take part in it. txn/schema_changes.olg has the protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dbops.cluster.changes import Adoption, check_growth
from dbops.cluster.placer import hosts
from dbops.model import keys, positions
from dbops.model.catalog import CATALOG, Catalog, Group
from dbops.model.errors import SqlError
from dbops.model.needs import WHOLE, WRITING, Attempt, Commit, Inquire, Lock, Part, Refresh, Steps
from dbops.model.packing import pack
from dbops.model.schema import LOCAL, Schema, Table
from dbops.syntax.statement import parse
from dbops.syntax.text import with_views
from dbops.txn.locks import FENCING
from dbops.txn.requests import WithCommand, part_for
from elements.values import Fact

_SCHEMA = Lock(b"schema", WRITING)


def define(attempt: Attempt, schema: Schema) -> Steps[None]:
    """Commit this schema, and nothing else. Afterwards, `attempt.catalog` has it."""
    require_hosts(attempt.catalog, schema)
    yield from commit(attempt.catalog, schema)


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
    for group, locked in _fenced(base, schema).items():
        _, locks, write = parts.get(group, (group, (), None))
        fenced = WithCommand(write, Fact("db::fence", (version,)), is_last=WHOLE in locked)
        parts[group] = part_for(group, [*locks, *(Lock(key, FENCING) for key in locked)], fenced)
    yield Commit([Part(CATALOG, [_SCHEMA], Fact("db::define", (version - 1, packed, adopted))), *parts.values()])
    yield Refresh()
    yield Inquire(Fact("db::announcing", ()))


def _fenced(base: Catalog, new: Schema) -> dict[Group, list[bytes]]:
    """What to lock in each group. Of one that goes, all."""
    kept = {table.family for table in new.tables}
    fenced: dict[Group, list[bytes]] = {
        number: [WHOLE] for number, each in base.fragments.items() if each.family > 0 and each.family not in kept
    }
    for table in {table.id: table for table in _affected(base.schema, new)}.values():
        if table.family in kept and (table.placement != LOCAL or table.id in base.schema.by_id):
            for group in positions.groups_of(base, table):
                fenced.setdefault(group, []).append(keys.lock_prefix(table))
    return fenced


def _affected(old: Schema, new: Schema) -> Iterator[Table]:
    """Those that change, their parents, and those under a view that changes. Too many do no harm."""
    changed = sorted(set(old.tables) ^ set(new.tables), key=lambda table: table.id)
    yield from changed
    texts = [table.sql for table in changed if parse(table.sql).has("references")]
    for view in sorted(set(old.views) - set(new.views)):
        texts += [view.sql, *(sql for _, sql in view.triggers)]
    for text in texts:
        yield from filter(None, map(old.table, with_views(old, text)[1]))
