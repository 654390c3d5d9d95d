"""What a node knows of each table: its size and a sample. It takes them again when the size has drifted."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from math import sqrt
from typing import Any, NamedTuple

import apsw

from dbops.model.brief import briefly, budget_for
from dbops.model.catalog import Group
from dbops.model.needs import Attempt, Fetch, Found, Read, Steps, Survey
from dbops.model.packing import unpack
from dbops.model.schema import LOCAL, Table
from dbops.storage import samples
from dbops.storage.layout import shape_of
from dbops.storage.scans import Input, Scan, table_name
from dbops.syntax import mirrors
from elements.state.sqlite import ERRORS

SAMPLE_ROWS = 500
RESAMPLE = "_p2_resample"  # To inspect this, followed by the ids of tables or by none, has every node forget samples.
_MAX_AGE_S = 300  # Updates can change a table without changing its size.
_MAX_TABLES = 128
_BUDGET = 100_000  # In instructions, for a condition on all of a sample.
_COUNTS = Input(0, ["CREATE TEMP TABLE counts (n)"], "INSERT INTO counts VALUES (?)", "counts")
_ADD_COUNTS = Scan((), "SELECT sum(n) FROM counts", inputs=[_COUNTS])


class Distinct(NamedTuple):
    """How many values a column has."""

    likely: float
    least: float


class Sample:
    def __init__(self, table: Table, parts: Sequence[samples.Part], sizes: Mapping[Group, int], now: float) -> None:
        self.table, self.sizes, self.taken_at = table, sizes, now
        self.rows = sum(part.rows for part in parts)
        self._weighted = [(part.rows / len(part.sample), *row) for part in parts for row in part.sample]
        self.widths = [
            sum(part.rows * part.widths[at] for part in parts if part.sample) / max(self.rows, 1)
            for at in range(len(table.columns))
        ]
        self.is_stale = False
        self._starts = sum(part.starts for part in parts)
        self._distinct: dict[int, Distinct] = {}

    @cached_property
    def _database(self) -> apsw.Connection:
        database = apsw.Connection(":memory:")
        columns = [column._replace(name=f"c{at}") for at, column in enumerate(self.table.columns)]
        database.execute(
            mirrors.create_loose("sample", [columns[0]._replace(name="weight", affinity="REAL"), *columns])
        )
        database.executemany(f"INSERT INTO sample VALUES (?{', ?' * len(columns)})", self._weighted)
        return database

    def share(self, condition: str, values: Sequence[Any]) -> float:
        """Of the rows that pass a condition on c0, c1, ..."""
        try:
            with briefly(self._database, budget_for(condition)._replace(instructions=_BUDGET)):
                passing = self._database.execute(f"SELECT total(weight) FROM sample WHERE {condition}", values).get
        except ERRORS:
            return 0.3
        return max(float(passing) / max(self.rows, 1), 0.5 / max(len(self._weighted), 1))

    def distinct(self, at: int) -> Distinct:
        if at not in self._distinct:
            self._distinct[at] = self._estimate_distinct(at)
        return self._distinct[at]

    def _estimate_distinct(self, at: int) -> Distinct:
        """Haas and Stokes's estimator. It rests on the sample's repeats, which may be fewer by chance."""
        if self.table.key == (at,) or not self._weighted:
            return Distinct(max(self.rows, 1), max(self.rows, 1))
        counts, size = Counter(row[at + 1] for row in self._weighted), len(self._weighted)
        singles, unseen = sum(count == 1 for count in counts.values()), 1 - size / self.rows
        missed = min(unseen * (2 * sqrt(size - len(counts)) + 3), singles / 2)
        most = self._starts if self.table.key[:1] == (at,) else self.rows
        likely, least = ((len(counts) - more) / (1 - unseen * (singles - 2 * more) / size) for more in (0, missed))
        return Distinct(max(min(likely, most), 1), min(least, most))


def _has_drifted(then: int, now: int) -> bool:
    return abs(now - then) > then / 4 + 20


class Statistics:
    def __init__(self) -> None:
        self._samples: OrderedDict[Table, Sample] = OrderedDict()

    def forget(self, table_ids: Sequence[int]) -> None:
        """Without ids, all."""
        for table, sample in self._samples.items():
            sample.is_stale |= not table_ids or table.id in table_ids

    def notice(self, tables: Iterable[Table], found: Mapping[Group, Found]) -> None:
        notice([self._samples[table] for table in tables if table in self._samples], found)

    def of(self, attempt: Attempt, table: Table) -> Steps[Sample]:
        return (yield from self.of_all(attempt, [table]))[0]

    def of_all(self, attempt: Attempt, tables: Sequence[Table], *, is_last: bool = True) -> Steps[list[Sample]]:
        """Those that it lacks are taken in one round."""
        found: dict[Table, Sample] = {}
        for table in tables:
            sample = self._samples.pop(table, None)
            if not (
                sample is None
                or sample.is_stale
                or attempt.started > sample.taken_at + _MAX_AGE_S
                or (table.placement == LOCAL and _has_drifted(sample.rows, (yield from _count_own_rows(table))))
            ):
                found[table] = self._samples[table] = sample
        if missing := [table for table in tables if table not in found]:
            found |= yield from _take(attempt, missing, is_last)
            self._samples.update(found)
        while len(self._samples) > _MAX_TABLES:
            self._samples.popitem(last=False)
        return [found[table] for table in tables]


def notice(taken: Sequence[Sample], found: Mapping[Group, Found]) -> bool:
    """Every read tells the size of its fragment. Returns whether any of these samples is out of date by that."""
    for sample in taken:
        sizes = [(rows, found[group].rows) for group, rows in sample.sizes.items() if group in found]
        sample.is_stale |= any(now is not None and _has_drifted(then, now) for then, now in sizes)
    return any(sample.is_stale for sample in taken)


def _count_own_rows(table: Table) -> Steps[int]:
    counts: list[Any] = []
    scan = Scan([shape_of(table, [0])], f"SELECT count(*) FROM {table_name(0)}")
    yield Survey(scan, lambda batch: counts.extend(unpack(batch)), _ADD_COUNTS)
    return sum(count for (count,) in counts)


def _take(attempt: Attempt, tables: Sequence[Table], is_last: bool) -> Steps[dict[Table, Sample]]:
    parts: dict[Table, list[samples.Part]] = {table: [] for table in tables}
    groups = {table: attempt.catalog.fragments_of(table) for table in tables}

    def take(own: list[samples.Part], batch: bytes) -> None:
        own.extend(samples.Part(*part) for part in unpack(batch))

    reads = []
    for table in tables:
        sites, sink = len(groups[table] or attempt.catalog.members), partial(take, parts[table])
        scan = samples.Sampling(shape_of(table, range(len(table.columns))), SAMPLE_ROWS // sites + 1)
        if table.placement == LOCAL:
            yield Survey(scan, sink)
        reads += [Read(group, (), scan, sink) for group in groups[table]]
    found: dict[Group, Found] = (yield Fetch(reads, is_last)) if reads else {}
    return {
        table: Sample(table, parts[table], {group: found[group].rows or 0 for group in groups[table]}, attempt.started)
        for table in tables
    }
