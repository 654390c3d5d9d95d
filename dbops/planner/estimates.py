"""How many rows and bytes the planner expects."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any

from dbops.planner.expressions import Expression, Link, Variable, joined, variables_in, written
from dbops.planner.reach import Reach
from dbops.planner.relations import Stored
from dbops.planner.statistics import SAMPLE_ROWS, Sample
from dbops.planner.tree import Source
from dbops.syntax.text import Query

_UNKNOWN_ROWS, _UNKNOWN_DISTINCT, _UNKNOWN_BYTES = 1000, 10, 8
_FEW_SAMPLED = 5  # A value that a sample has more often is a common one.
OTHER_SHARE = 0.3  # Of the rows that pass a condition of which nothing is known.


class Estimates:
    def __init__(self, samples: Mapping[int, Sample], values: Sequence[Any]) -> None:
        """`samples` are by table id. A statement without choices to make has none."""
        self._samples, self._values = samples, values
        self._columns: dict[Variable, tuple[Sample, int]] = {}
        self._keys: list[tuple[frozenset[Variable], float]] = []

    def stored(self, reach: Reach) -> Stored:
        if (sample := self._samples.get(reach.table.id)) is None:
            return Stored(reach, _UNKNOWN_ROWS, _UNKNOWN_ROWS)
        self._keys.append((frozenset([reach.source.variables[at] for at in reach.table.key]), sample.rows))
        rows = self.passing(reach, () if reach.is_point else reach.conditions)
        rows = len(reach.prefixes([self._values])) if reach.is_point else rows
        return Stored(reach, max(rows, 1), rows if reach.is_keyed else sample.rows)

    def passing(self, reach: Reach, conditions: Sequence[Expression]) -> float:
        """How many of the table's rows pass these of its conditions."""
        source, sample = reach.source, self._samples[reach.table.id]
        self._columns |= {variable: (sample, at) for at, variable in enumerate(source.variables[: len(sample.widths)])}
        rows, tested = sample.rows * self._share(source, sample, conditions), variables_in(*conditions)
        for at, constants in reach.pinned.items():  # A sample is too coarse for one value among many.
            is_rare = source.variables[at] in tested and (distinct := self.distinct(source.variables[at])) > 100
            if is_rare and rows <= _FEW_SAMPLED * len(constants) * sample.rows / SAMPLE_ROWS:
                rows = min(rows, sample.rows * len(constants) / distinct)
        return rows

    def _share(self, source: Source, sample: Sample, conditions: Sequence[Expression]) -> float:
        if not conditions:
            return 1
        names: dict[Any, str] = {variable: f"c{at}" for at, variable in enumerate(source.variables)}
        query = Query.of(written(joined("AND", conditions), names.__getitem__))
        return sample.share(query.sql, query.values(self._values))

    def inherit(self, variable: Variable, original: Variable | None) -> None:
        if original in self._columns:
            self._columns[variable] = self._columns[original]

    def distinct(self, variable: Variable) -> float:
        """In the whole table that it comes from."""
        if variable not in self._columns:
            return _UNKNOWN_DISTINCT
        sample, at = self._columns[variable]
        return sample.distinct(at).likely

    def distinct_beside(self, variable: Variable, other: Variable) -> float:
        """Where it is compared with another table's key, it refers to that, unless its sample says otherwise."""
        if variable in self._columns and other in self._columns:
            (sample, at), (parent, key) = self._columns[variable], self._columns[other]
            if parent.table.key == (key,) and sample.distinct(at).least <= parent.rows:
                return min(self.distinct(variable), self.distinct(other))
        return self.distinct(variable)

    def groups(self, variables: Iterable[Variable], rows: float) -> float:
        return max(min(prod(map(self.distinct, variables)), rows), 1)

    def width(self, variables: Collection[Variable]) -> float:
        known = [self._columns[variable] for variable in variables if variable in self._columns]
        return 1 + sum(sample.widths[at] for sample, at in known) + _UNKNOWN_BYTES * (len(variables) - len(known))

    def share_linked(self, links: Sequence[Link]) -> float:
        """Of all pairs of rows."""
        values = prod(max(self.distinct_beside(one, other), self.distinct_beside(other, one)) for one, other in links)
        linked = {variable for link in links for variable in link}
        covered = [max(rows, 1) for key, rows in self._keys if len(key) > 1 and key <= linked]
        return 1 / min([values, *covered])
