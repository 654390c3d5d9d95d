"""Keeps the direct rows of durable tables in the store.

A stored row expires by the system's clock, since that is where the next run's monotonic time starts.
"""

from collections.abc import Iterable

from elements.codec import Encoder, decode
from elements.errors import StoreError
from elements.state.store import Store
from elements.state.table import Table
from elements.values import Value

_MAX_UNWRITTEN = 10_000
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS durable_tables (name TEXT PRIMARY KEY, location INTEGER NOT NULL)",
    "CREATE TABLE IF NOT EXISTS durable_rows (slot INTEGER PRIMARY KEY, name TEXT NOT NULL, row BLOB NOT NULL, expiry)",
)


class DurableTables:
    def __init__(self, store: Store, clock_offset_s: float) -> None:
        self._store, self._clock_offset_s = store, clock_offset_s
        self._slots: dict[Table, dict[Value, int]] = {}
        self._encoder = Encoder()
        self._unwritten: dict[tuple[Table, Value], tuple[bytes, float] | None] = {}
        self._last_slot: int | None = None
        store.before_commit = self._write

    def load(self, table: Table, address: str, now: float) -> bool:
        """Fill the table from the store, and return whether the store knew it."""
        relation, connection = table.relation, self._store.write()
        for statement in _SCHEMA:
            connection.execute(statement)
        self._slots[table] = {}
        known = connection.execute("SELECT location FROM durable_tables WHERE name = ?", (relation.name,)).fetchone()
        if not known:
            connection.execute("INSERT INTO durable_tables VALUES (?, ?)", (relation.name, relation.location))
            return False
        query = "SELECT slot, row, expiry FROM durable_rows WHERE name = ? ORDER BY slot"
        slots, entries, location = [], [], known[0]
        for slot, data, expiry in list(connection.execute(query, (relation.name,))):
            row = decode(data)
            if relation.arity is not None and (len(row), location) != (relation.arity, relation.location):
                raise StoreError(
                    f"the durable table {relation.name} was stored with {len(row)} fields and its location in field "
                    f"{location + 1}, but the rules give it {relation.arity} fields and its location in field "
                    f"{relation.location + 1}. Use the earlier layout, or another name for the table"
                )
            slots.append(slot)
            row = (*row[:location], address, *row[location + 1 :])
            entries.append((row, min(expiry - self._clock_offset_s, now + relation.lifetime_s)))
        self._slots[table] = dict(zip(table.restore(entries), slots, strict=True))
        if (kept := sum(1 for _ in table.entries())) < len(slots):
            limit = f"size of {relation.size:g}" if kept >= relation.size else "key"
            raise StoreError(
                f"the durable table {relation.name} holds {len(slots)} stored rows, and its {limit} in the rules "
                f"would keep only {kept}. Use the earlier declaration, or another name for the table"
            )
        return True

    def correct_clock(self, offset_s: float) -> None:
        jump_s, self._clock_offset_s = offset_s - self._clock_offset_s, offset_s
        for table in self._slots:
            if table.relation.is_soft:
                update = "UPDATE durable_rows SET expiry = expiry + ? WHERE name = ?"
                self._store.write().execute(update, (jump_s, table.relation.name))

    def save(self, touched: Iterable[tuple[Table, Value]]) -> None:
        """Note the rows as they are now. They are written together at the sync, each once however often it changed."""
        encode = self._encoder.encode
        rows = [(place, (entry := place[0].entry(place[1])) and (encode(entry[0]), entry[1])) for place in touched]
        for place, row in rows:
            self._unwritten.pop(place, None)
            self._unwritten[place] = row
            if not place[0].relation.deferred:
                self._store.is_dirty = True
        if len(self._unwritten) > _MAX_UNWRITTEN:
            self._store.is_dirty = True

    def _write(self) -> None:
        if not self._unwritten:
            return
        connection, gone, new = self._store.begin(), [], []
        if self._last_slot is None:
            self._last_slot = connection.execute("SELECT max(slot) FROM durable_rows").get or 0
        for (table, key), row in self._unwritten.items():
            slots = self._slots[table]
            if key in slots:
                gone.append((slots.pop(key),))
            if row:
                slots[key] = self._last_slot = self._last_slot + 1
                new.append((self._last_slot, table.relation.name, row[0], row[1] + self._clock_offset_s))
        self._unwritten.clear()
        connection.executemany("DELETE FROM durable_rows WHERE slot = ?", gone)
        connection.executemany("INSERT INTO durable_rows VALUES (?, ?, ?, ?)", new)
