"""Joining two tables by sending the smaller one to the rows of the larger."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from dbops.sql import mirrors
from dbops.sql.errors import SqlError
from dbops.sql.needs import WHOLE, Attempt, Done, Fetch, Lock, Read, Sink, Steps, Survey
from dbops.sql.schema import LOCAL, Table, quote
from dbops.sql.spool import Spool
from dbops.storage.batches import MAX_ROW_BYTES
from dbops.storage.layout import shape_of
from dbops.storage.packing import pack, unpack
from dbops.storage.scans import ROWS, Scan, Stage

Term: TypeAlias = tuple[str, str, str]  # A column of the left table, an operator, and a column of the right one.

LEFT, RIGHT = "_p2_left", "_p2_right"

_ADD_SIZES = pack(
    Stage(
        ["CREATE TABLE sizes (rows, keys)"], "INSERT INTO sizes VALUES (?, ?)", "SELECT sum(rows), max(keys) FROM sizes"
    )
)


class _Side(NamedTuple):
    table: Table
    fields: Sequence[str]  # The columns that it is joined on.
    alias: str

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.table.columns]

    @property
    def select(self) -> str:
        return f"SELECT {', '.join(map(quote, self.names))} FROM {ROWS}"


class _Size(NamedTuple):
    rows: int
    keys: int  # It has at least this many different values to join on.


class _Join:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.missed: dict[str, None] = {}
        self.holds_locks = False

    def ask(self, table: Table, scan: Scan, sink: Sink, merge: bytes | None = None) -> Steps[None]:
        packed = pack(scan)
        if table.placement == LOCAL:
            self.missed |= dict.fromkeys((yield Survey(packed, sink, merge)))
        else:
            groups = self.attempt.catalog.fragments_of(table)
            yield Fetch([Read(group, [Lock(WHOLE, False)], packed, sink) for group in groups], is_last=False)
            self.holds_locks = True

    def measure(self, side: _Side, key: int | None) -> Steps[_Size]:
        sizes: list[tuple[int, int]] = []
        keys = "0" if key is None else f"count(DISTINCT {quote(side.fields[key])})"
        scan = Scan(shape_of(side.table), f"SELECT count(*), {keys} FROM {ROWS}")
        yield from self.ask(side.table, scan, lambda batch: sizes.extend(unpack(batch)), _ADD_SIZES)
        return _Size(sum(rows or 0 for rows, _ in sizes), max((keys or 0 for _, keys in sizes), default=0))

    def collect(self, side: _Side) -> Steps[list[bytes] | None]:
        """None if its rows do not fit in a frame."""
        batches: list[bytes] = []
        size_bytes = 0

        def take(batch: bytes) -> None:
            nonlocal size_bytes
            size_bytes += len(batch)
            if size_bytes <= MAX_ROW_BYTES:
                batches.append(batch)

        yield from self.ask(side.table, Scan(shape_of(side.table), side.select), take)
        return batches if size_bytes <= MAX_ROW_BYTES else None

    def pays(self, small: _Side, small_size: _Size, large: _Side, large_size: _Size) -> bool:
        """Whether copies of the small table and the joined rows hold fewer values than the large table."""
        catalog = self.attempt.catalog
        sites = len(catalog.members if large.table.placement == LOCAL else catalog.fragments_of(large.table))
        matches = small_size.rows * large_size.rows / max(small_size.keys, large_size.keys, 1)
        shipped = sites * small_size.rows * len(small.names) + matches * (len(small.names) + len(large.names))
        return shipped < large_size.rows * len(large.names)


def condition(terms: Sequence[Term]) -> str:
    return " AND ".join(f"{LEFT}.{quote(one)} {sign} {RIGHT}.{quote(other)}" for one, sign, other in terms) or "1"


def broadcast(
    attempt: Attempt, left_table: Table, right_table: Table, terms: Sequence[Term], is_forced: bool
) -> Steps[Done | None]:
    """Unless it is forced, returns None where gathering both tables is better, and the caller must then do that."""
    left = _Side(left_table, [term[0] for term in terms], LEFT)
    right = _Side(right_table, [term[2] for term in terms], RIGHT)
    operators = [term[1] for term in terms]
    key = operators.index("==") if "==" in operators and not is_forced else None
    if key is None and not is_forced:  # The result of an inequality is usually far larger than its inputs.
        return None
    join = _Join(attempt)
    sized = [(left, (yield from join.measure(left, key))), (right, (yield from join.measure(right, key)))]
    (small, small_size), (large, large_size) = sorted(sized, key=lambda pair: pair[1].rows)
    if not is_forced and not join.pays(small, small_size, large, large_size):
        return None
    carried = yield from join.collect(small)
    if carried is None:
        if not is_forced:
            return None
        limit = f"the limit of {MAX_ROW_BYTES >> 20} MB for a broadcast"
        raise SqlError(f"{small.table.name} is over {limit}: use the strategy central", "OperationalError")
    setup = [mirrors.create_loose(side.alias, side.table.columns) for side in (small, large)]
    indexed = [name for name, operator in zip(small.fields, operators, strict=True) if operator == "=="]
    setup += [f"CREATE INDEX joined ON {small.alias} ({quote(name)})" for name in [*indexed, *small.fields][:1]]
    results = f"{left.alias}.*, {right.alias}.*"
    stage = Stage(
        setup,
        mirrors.insert_into(large.alias, large.names),
        f"SELECT {results} FROM {large.alias} CROSS JOIN {small.alias} ON {condition(terms)}",
        carry=mirrors.insert_into(small.alias, small.names),
        carried=carried,
        clear=f"DELETE FROM {large.alias}",
    )
    with Spool() as spool:
        yield from join.ask(large.table, Scan(shape_of(large.table), large.select, then=stage), spool.add)
        if join.holds_locks:
            yield Fetch([], is_last=True)
        yield from spool.stream([*left.names, *right.names])
    return Done(missed=list(join.missed))
