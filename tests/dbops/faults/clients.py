"""Clients that append to lists and read them, in statements, programs and transactions, while the schema changes.

A list's shade is its length modulo SHADES, so every append moves its entry in an index. Badges have few names, so a
unique index on them is sometimes impossible, and sometimes in the way. A migration is part of a transaction that
appends: it makes a table, or rebuilds that of the lists. Owners are deleted just as pets are given to them.

Cells are only put and got, by key. That happens in bursts of single statements, which take the short path unless one
of the transactions on the same cells is in their way.
"""

from collections import defaultdict
from typing import NamedTuple

from tests.dbops.faults.transactions import VANISH, Transaction

KEYS, SHADES, BADGES, NAMES, CELLS = 8, 3, 4, 12, 3
FIRST = "first"  # What each cell holds at the start.
INDEXES = {"by_shade": ("list", "shade"), "by_tag": ("mark", "tag"), "by_name": ("badge", "name")}
UNIQUE = "by_name"
UNDONE = "undone"  # The tag of what is rolled back to a savepoint.
_OWNERS = 100
_IDLE_S = 12  # Longer than a node lets a quiet client keep others waiting.


class Step(NamedTuple):
    """Each row of its result is pairs of a list's key and its tags."""

    sql: str
    appends_to: tuple = ()
    inserts: tuple = ()
    shows: tuple | None = ()  # The lists in its result, or None for those of its shade.
    shade: int | None = None
    may_collide: bool = False  # With the unique index, or a foreign key.
    creates: tuple = ()  # Tables.
    puts: int | None = None  # A cell.
    gets: int | None = None
    parameters: tuple = ()


class Operation(NamedTuple):
    tag: str
    kind: str
    steps: list
    pending: object

    @property
    def results(self):
        """Each step with its rows."""
        rows = self.pending.rows
        return zip(self.steps, {"statement": [rows], "program": rows}.get(self.kind, rows[1:]), strict=True)


def _append(tag, *keys):
    change = f"tags = tags || ' {tag}', shade = (shade + 1) % {SHADES}"
    where = f"k = {keys[0]}" if len(keys) == 1 else f"k IN {keys}"
    return Step(f"UPDATE list SET {change} WHERE {where} RETURNING k, tags", appends_to=keys, shows=keys)


def _blind_append(tag, key):
    sql = f"UPDATE list SET tags = tags || ?, shade = (shade + 1) % {SHADES} WHERE k = ?"
    return Step(sql, parameters=(f" {tag}", key), appends_to=(key,))


def _read(key):
    return Step(f"SELECT k, tags FROM list WHERE k = {key}", shows=(key,))


def _mark(tag, *letters):
    rows = ", ".join(f"('{tag}{letter}', '{tag}')" for letter in letters)
    return Step(f"INSERT INTO mark VALUES {rows}", inserts=tuple(tag + letter for letter in letters))


def _put(tag, cell):
    return Step("INSERT OR REPLACE INTO cell VALUES (?, ?)", parameters=(cell, tag), puts=cell)


def _get(cell):
    return Step("SELECT tag FROM cell WHERE k = ?", parameters=(cell,), gets=cell)


class Clients:
    def __init__(self, sim, rng):
        self.operations = []
        self.may_idle = True
        self._sim, self._rng = sim, rng
        self._sent_to = defaultdict(list)

    def create(self, db, by_range):
        placement = "PARTITION BY RANGE (k)" if by_range else "WITH (fragments = 4)"
        self._list = f"(k INTEGER PRIMARY KEY, tags TEXT, shade INTEGER) {placement}"
        db.execute(f"CREATE TABLE list {self._list}")
        db.execute("CREATE TABLE owner (k INTEGER PRIMARY KEY) REPLICATED")
        db.execute("CREATE TABLE pet (k PRIMARY KEY, owner REFERENCES owner ON DELETE CASCADE) WITH (fragments = 2)")
        db.executemany("INSERT INTO owner VALUES (?)", [(k,) for k in range(_OWNERS)])
        db.execute(f"CREATE TABLE mark (k TEXT PRIMARY KEY, tag TEXT) {placement}")
        db.execute("CREATE TABLE badge (k INTEGER PRIMARY KEY, name INTEGER) WITH (fragments = 2)")
        db.execute(f"CREATE TABLE cell (k INTEGER PRIMARY KEY, tag TEXT) {placement.replace('4', '2')}")
        db.executemany("INSERT INTO cell VALUES (?, ?)", [(k, FIRST) for k in range(CELLS)])
        db.executemany("INSERT INTO list VALUES (?, '', 0)", [(k,) for k in range(KEYS)])
        db.executemany("INSERT INTO badge VALUES (?, ?)", [(k, k) for k in range(BADGES)])

    def submit(self, node):
        tag = f"t{len(self.operations)}"
        kind = self._rng.choices(["statement", "program", "transaction", "read only"], [12, 2, 4, 2])[0]
        if kind == "statement":
            steps = [self._statement(tag)]
            pending = self._sim.submit(node, steps[0].sql)
        elif kind == "program":
            steps = self._writing(tag)
            pending = self._sim.submit(node, [(step.sql, step.parameters) for step in steps])
        else:
            steps = self._writing(tag) if kind == "transaction" else [self._query() for _ in range(3)]
            if kind == "transaction" and self._rng.random() < 0.3:
                places = [at + 1 for at, step in enumerate(steps) if step.sql != "DROP TABLE list"]
                at = self._rng.choice([0, *places])
                steps[at:at] = self._detour()
            pending = Transaction(self._sim, node, self._script(kind, steps))
        self._add(node, Operation(tag, kind, steps, pending))

    def _add(self, node, operation):
        self.operations.append(operation)
        self._sent_to[node].append(operation.pending)

    def waiting_at(self, node):
        return sum(not pending.done for pending in self._sent_to[node])

    def are_done(self):
        return all(each.pending.done for each in self.operations)

    def burst(self, node):
        """They reach the node together, and so share messages, entries and confirmations."""
        for _ in range(self._rng.choice([1, 2, 5])):
            tag = f"t{len(self.operations)}"
            step = self._keyed(tag)
            self._add(node, Operation(tag, "statement", [step], self._sim.submit(node, step.sql, step.parameters)))

    def composite(self, node):
        """Programs that read nothing. Those that come while the first is committing may commit as one."""
        for _ in range(4):
            tag = f"t{len(self.operations)}"
            steps = [_mark(tag, "a", "b"), _blind_append(tag, self._rng.randrange(KEYS))]
            pending = self._sim.submit(node, [(step.sql, step.parameters) for step in steps])
            self._add(node, Operation(tag, "program", steps, pending))

    def scan(self, node):
        """A plan of several sections, which pins its cut in waves."""
        step = Step("SELECT DISTINCT k + 0, tags FROM list", shows=tuple(range(KEYS)))
        pending = self._sim.submit(node, step.sql, strategy="rehash")
        self._add(node, Operation(f"t{len(self.operations)}", "statement", [step], pending))

    def _keyed(self, tag):
        cell, key = self._rng.randrange(CELLS), self._rng.randrange(KEYS)
        choices = [
            (8, _get(cell)),
            (5, _put(tag, cell)),
            (1, Step("UPDATE cell SET tag = ? WHERE k = ?", parameters=(tag, cell), puts=cell)),
            (3, Step("SELECT k, tags FROM list WHERE k = ?", parameters=(key,), shows=(key,))),
            (3, _blind_append(tag, key)),
            (1, Step("INSERT INTO mark VALUES (?, ?)", parameters=(f"{tag}a", tag), inserts=(f"{tag}a",))),
        ]
        weights, steps = zip(*choices, strict=True)
        return self._rng.choices(steps, weights)[0]

    def _query(self):
        (a, b), shade = self._rng.sample(range(KEYS), 2), self._rng.randrange(SHADES)
        return self._rng.choice(
            [
                _read(a),
                Step(f"SELECT k, tags FROM list WHERE k IN ({a}, {b})", shows=(a, b)),
                Step("SELECT k, tags FROM list", shows=tuple(range(KEYS))),
                Step(f"SELECT k, tags FROM list WHERE shade = {shade}", shows=None, shade=shade),
                Step(f"SELECT k, tags FROM list WHERE shade IN {tuple(range(SHADES))}", shows=tuple(range(KEYS))),
            ]
        )

    def _rename(self):
        name, key = self._rng.randrange(NAMES), self._rng.randrange(BADGES)
        return Step(f"UPDATE badge SET name = {name} WHERE k = {key}", may_collide=True)

    def _adoption(self, tag):
        """No owner comes back, so an orphan would stay one."""
        owner = (len(self.operations) // 16 + self._rng.randrange(2)) % _OWNERS
        adopt = Step(f"INSERT INTO pet VALUES ('{tag}', {owner})", may_collide=True)
        return self._rng.choice([adopt, adopt, Step(f"DELETE FROM owner WHERE k = {owner}")])

    def _detour(self):
        spoil = f"UPDATE list SET tags = tags || ' {UNDONE}' WHERE k = {self._rng.randrange(KEYS)}"
        wreck = self._rng.choice(
            [f"CREATE TABLE {UNDONE} AS SELECT * FROM badge", "DROP TABLE mark", "DELETE FROM mark"]
        )
        return [Step(sql) for sql in ("SAVEPOINT s", spoil, wreck, "ROLLBACK TO s", "RELEASE s")]

    def _migration(self, tag):
        new_table = [
            Step(f"CREATE TABLE {tag} (k PRIMARY KEY) WITH (fragments = 1)", creates=(tag,)),
            Step(f"INSERT INTO {tag} VALUES ('{tag}m')", inserts=(f"{tag}m",)),
        ]
        rebuild = [f"CREATE TABLE new_list {self._list}", "INSERT INTO new_list SELECT * FROM list"]
        rebuild += ["DROP TABLE list", "ALTER TABLE new_list RENAME TO list"]
        return self._rng.choice([new_table, [Step(sql) for sql in rebuild], [self._definition(f"{tag}e")]])

    def _definition(self, tag):
        index = self._rng.choice(list(INDEXES))
        (table, column), unique = INDEXES[index], "UNIQUE" * (index == UNIQUE)
        create = Step(f"CREATE {unique} INDEX IF NOT EXISTS {index} ON {table} ({column})", may_collide=bool(unique))
        new_table = Step(f"CREATE TABLE {tag} (k PRIMARY KEY) WITH (fragments = 1)", creates=(tag,))
        return self._rng.choices([create, Step(f"DROP INDEX IF EXISTS {index}"), new_table], [6, 2, 1])[0]

    def _statement(self, tag):
        rng = self._rng
        if rng.random() < 0.12:
            return self._definition(tag)
        a, b = rng.sample(range(KEYS), 2)
        append, other = _append(tag, a), f"(SELECT tags FROM list AS other WHERE other.k = {b})"
        copy = f"INSERT INTO mark SELECT '{tag}a', tags FROM list WHERE k = {a} RETURNING {a}, tag"
        return rng.choice(
            [
                append,
                append,
                _append(tag, a, b),
                append._replace(sql=f"{append.sql}, {b}, {other}", shows=(a, b)),
                _mark(tag, "a"),
                _mark(tag, "a", "b"),
                Step(copy, inserts=(f"{tag}a",), shows=(a,)),
                self._rename(),
                self._adoption(tag),
                *(self._query() for _ in range(3)),
            ]
        )

    def _writing(self, tag):
        """It appends to a list at most once, so that its tag has one place there."""
        a, b, c = self._rng.sample(range(KEYS), 3)
        extras = [_append(tag, b), _read(a), _read(c), self._query(), _mark(tag, "a"), self._rename()]
        extras.append(self._adoption(tag))
        steps = [_append(tag, a), *self._rng.sample(extras, self._rng.randint(1, 3))]
        if self._rng.random() < 0.5:
            cell = self._rng.randrange(CELLS)
            steps += [_get(cell), _put(tag, self._rng.choice([cell, self._rng.randrange(CELLS)]))]
        self._rng.shuffle(steps)
        if self._rng.random() < 0.25:
            at = self._rng.randint(0, len(steps))
            steps[at:at] = self._migration(tag)
        return steps

    def _script(self, kind, steps):
        rng, script = self._rng, ["BEGIN" if kind == "transaction" else "BEGIN READ ONLY"]
        for step in steps:
            (pause_s,) = rng.choices([0, 0.01, 0.7, _IDLE_S], [60, 25, 14, self.may_idle])
            script += [(step.sql, step.parameters), pause_s]
        return script + rng.choices(["COMMIT", "ROLLBACK", VANISH], [8, 1, 1])
