"""A transaction's own schema, laid over the shared catalog until it commits.

Its ids are simply the next ones. That is safe because it commits only if no other change came first.

A new table starts with *imaginary* fragments, which have negative numbers and no Raft groups, so making it costs
nothing. When its rows must leave the gateway, the catalog founds *draft* fragments in their place. Those last as long
as the transaction has a claim in the catalog's group, and its commit adopts them.
"""

from collections.abc import Collection, Sequence
from itertools import count

from dbops.cluster import commits
from dbops.cluster.changes import Adoption, Draft, check_size, first_starts
from dbops.cluster.placer import families, hosts
from dbops.model.catalog import Catalog, Fragment, PrivateCatalog
from dbops.model.needs import Amend, Attempt, Part, Restart, Steps
from dbops.model.schema import LOCAL, Schema
from elements.values import Fact


class PrivateSchema:
    """It keeps `attempt.catalog` up to date."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._base = attempt, attempt.catalog
        self.shared = self.schema = self._base.schema
        self._fragments: dict[int, Fragment] = {}  # Of the new families, dropped ones too.
        self._numbers = count(-1, -1)
        self._has_drafts = False

    @property
    def must_commit(self) -> bool:
        """A draft may go at any time, so it must never be a commit's home. The catalog's group is."""
        return self.schema is not self.shared or self._has_drafts

    def define(self, schema: Schema) -> None:
        commits.require_hosts(self._base, schema)
        new = [table for table in schema.tables if table.id >= self.schema.next_table_id and table.placement != LOCAL]
        fragments = {
            next(self._numbers): Fragment(table.family, start, (), ())
            for table in new
            if table.family == table.id
            for start in first_starts(table, len(hosts(self._base)))
        }
        if fragments:
            check_size(self._base.packed_schema, len(self._fragments) + len(fragments))
        self._fragments |= fragments
        self._show(schema)

    def split(self, family: int, borders: Sequence[bytes]) -> None:
        """Of an imaginary family without rows."""
        self._fragments |= {next(self._numbers): Fragment(family, start, (), ()) for start in borders}
        self._show(self.schema)

    def roll_back(self, schema: Schema) -> None:
        if schema is not self.schema:
            self._fragments = {n: each for n, each in self._fragments.items() if each.family < schema.next_table_id}
            self._show(schema)

    def rebase(self, catalog: Catalog) -> None:
        """On a newer one with the same schema."""
        self._base = catalog
        self._show(self.schema)

    def _show(self, schema: Schema) -> None:
        base, self.schema = self._base, schema
        kept = {table.family for table in schema.tables}
        fragments = base.fragments | {n: each for n, each in self._fragments.items() if each.family in kept}
        self._attempt.catalog = PrivateCatalog(base.version, base.members, fragments, base.next_fragment, b"", schema)

    def found(self, wanted: Collection[int]) -> Steps[dict[int, int]]:
        """Drafts for these families, once it has that claim. Returns the new number of each imaginary fragment."""
        attempt, tables = self._attempt, families(self._attempt.catalog)
        drafter = attempt.txn[2][1], attempt.txn[3]
        imaginary = {family: attempt.catalog.fragments_of(tables[family]) for family in sorted(wanted)}
        drafts = [
            Draft(numbers[0], len(numbers), tables[family].replicas, tables[family].max_nodes)
            for family, numbers in imaginary.items()
        ]
        self._has_drafts = True
        yield Amend(Fact("db::reserving", (drafter, drafts)))
        if attempt.catalog.schema.version != self.shared.version:
            yield Restart("stale")
        founded: dict[int, list[int]] = {}
        for number, each in attempt.catalog.fragments.items():
            if each.drafter == drafter:
                founded.setdefault(each.family, []).append(number)
        renumbered = {old: new for own in imaginary.values() for old, new in zip(own, founded[own[0]], strict=True)}
        for old, new in renumbered.items():
            family, start, *_ = self._fragments.pop(old)
            self._fragments[new] = attempt.catalog.fragments[new]._replace(family=family, start=start, drafter=())
        self._show(self.schema)
        return renumbered

    def commit(self, writes: Sequence[Part]) -> Steps[None]:
        adopted = [Adoption(n, each.family, each.start) for n, each in self._fragments.items() if n > 0]
        return commits.commit(self._base, self.schema, adopted, writes)
