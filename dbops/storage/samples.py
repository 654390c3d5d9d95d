"""An evenly spaced sample of a stored table, for the planner."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import apsw

from dbops.model.catalog import Group
from dbops.model.packing import pack
from dbops.storage.layout import Shape, find, read_layout, source, table_id_of
from dbops.storage.scans import Reader, Visit, request_kind

MAX_VALUE_LENGTH = 120
_MAX_RUN = 100  # No more rows are counted that have the same start of their key.


@request_kind("sample")
class Sampling(NamedTuple):
    shape: Shape
    rows: int

    def open(self, visit: Visit) -> Reader:
        return partial(take, group=visit.group, wanted=self)


class Part(NamedTuple):
    rows: int
    widths: Sequence[float]  # In bytes, packed.
    sample: Sequence[Sequence[Any]]  # With long values cut short.
    starts: float  # At most about so many values of the key's first column. Even spacing hides its repeats.


def take(connection: apsw.Connection, group: Group, wanted: Sampling) -> Iterator[bytes]:
    stored = find(connection, group, table_id_of(wanted.shape))
    if stored is None or not (count := connection.execute(f"SELECT count(*) FROM {stored.name}").get):
        return
    names = read_layout(stored.layout).key_names
    key, marks, step = ", ".join(names), ", ".join("?" * len(names)), -(-count // wanted.rows)
    after = f"SELECT {key} FROM {stored.name} WHERE ({key}) > ({marks}) ORDER BY {key} LIMIT 1 OFFSET {step - 1}"
    by_key = f"{source(connection, group, wanted.shape)} WHERE ({key}) = ({marks})"
    found = connection.execute(f"SELECT {key} FROM {stored.name} ORDER BY {key} LIMIT 1 OFFSET {step // 2}").fetchall()
    run = f"SELECT count(*) FROM (SELECT 1 FROM {stored.name} WHERE {names[0]} = ? LIMIT {_MAX_RUN})"
    sizes, sample, starts = [], [], 0.0
    while found:
        (row,) = connection.execute(by_key, found[0]).fetchall()
        sizes.append([len(pack(value)) for value in row])
        sample.append([value[:MAX_VALUE_LENGTH] if isinstance(value, str | bytes) else value for value in row])
        starts += 1 / connection.execute(run, found[0][:1]).get if len(names) > 1 else 1
        found = connection.execute(after, found[0]).fetchall()
    widths = [sum(column) / len(column) for column in zip(*sizes, strict=True)]
    yield pack([Part(count, widths, sample, count * starts / max(len(sample), 1))])
