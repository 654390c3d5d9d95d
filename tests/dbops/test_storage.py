import random

import apsw
import pytest

from dbops.model.schema import HIDDEN_KEY
from dbops.storage import changes, copies, layout, patches
from dbops.storage.changes import Change, Guess, pack_changes, pack_guesses
from dbops.syntax.definitions import describe
from elements.state.sqlite import prepare


def table_of(columns, table_id=1):
    return describe(table_id, "t", f"CREATE TABLE t ({columns})")


def new_store():
    return apsw.Connection(":memory:")


def apply(store, group, data):
    for each in patches.read(data):
        patches.apply(store, group, each)


def change(table, new=(), old=()):
    return pack_changes([Change(layout.layout_of(table), old, new)])


def select(store, group, table, what="*", rest=""):
    return store.execute(f"SELECT {what} FROM ({layout.source(store, group, layout.shape_of(table))}) {rest}")


def test_a_table_that_was_never_written_is_empty():
    store, table = new_store(), table_of("a, b TEXT")
    assert prepare(store, layout.source(store, 1, layout.shape_of(table))).names == ["a", "b", HIDDEN_KEY]
    assert select(store, 1, table).fetchall() == []
    assert layout.count_rows(store, 1) == {}
    assert not changes.any_present(store, 1, pack_guesses([Guess(1, [(1,)])]))
    layout.drop_group(store, 1)


@pytest.mark.parametrize("columns", ["k INTEGER PRIMARY KEY, v", "k TEXT COLLATE NOCASE PRIMARY KEY, v"])
def test_a_key_is_looked_up_through_the_source(columns):
    store, table = new_store(), table_of(columns)
    apply(store, 1, change(table, [(5, "five"), (6, "six")]))
    assert select(store, 1, table, "v", "WHERE k = '5'").fetchall() == [("five",)]
    query = f"EXPLAIN QUERY PLAN SELECT * FROM ({layout.source(store, 1, layout.shape_of(table))}) WHERE k = 5"
    assert [row[3].split()[0] for row in store.execute(query)] == ["SEARCH"]


@pytest.mark.parametrize("kind", ["INT", "REAL", "NUMERIC", "TEXT", "", "TEXT COLLATE NOCASE"])
@pytest.mark.parametrize("default", [None, 5, -(2**63), 1.0, 0.1, -1e999, "5", "!", "it's\0A", "a", b"5"])
def test_a_late_column_acts_the_same_before_and_after_it_is_stored(kind, default):
    store, oracle, old = new_store(), new_store(), table_of("k INTEGER PRIMARY KEY, s TEXT")
    new = table_of(f"k INTEGER PRIMARY KEY, s TEXT, late {kind}")
    oracle.execute(new.sql)
    oracle.execute("INSERT INTO t VALUES (1, '5', ?)", (default,))
    (held,) = oracle.execute("SELECT late FROM t").fetchone()
    new = new._replace(columns=(*old.columns, new.columns[2]._replace(default=held)))
    what = "late, typeof(late), late = 5, late = '5', late < '5', late = s, late = 'A', late IN ('5'), late > 4"
    expected = oracle.execute(f"SELECT {what} FROM t").fetchall()
    apply(store, 1, change(old, [(1, "5")]))
    assert select(store, 1, new, what).fetchall() == expected
    apply(store, 1, change(new, [(2, "", None)]))
    assert select(store, 1, new, what, "WHERE k = 1").fetchall() == expected


def test_a_rollback_takes_the_table_with_it():
    store, table = new_store(), table_of("k PRIMARY KEY")
    store.execute("BEGIN")
    apply(store, 1, change(table, [("a",)]))
    assert select(store, 1, table).fetchall() == [("a",)]
    store.execute("ROLLBACK")
    assert select(store, 1, table).fetchall() == []
    apply(store, 1, change(table, [("b",)]))
    assert select(store, 1, table).fetchall() == [("b",)]


@pytest.mark.parametrize("count", [1, 7, 8, 64, 150])
def test_guesses_are_checked_under_the_collation(count):
    store, table = new_store(), table_of("a TEXT COLLATE NOCASE, b, PRIMARY KEY (b, a)")
    apply(store, 1, change(table, [("tea", 1)]))
    absent = [(number + 2, "tea") for number in range(count)]
    assert not changes.any_present(store, 1, pack_guesses([Guess(1, absent)]))
    assert changes.any_present(store, 1, pack_guesses([Guess(1, [*absent[1:], (1.0, "TEA")])]))
    assert not changes.any_present(store, 2, pack_guesses([Guess(1, [(1, "tea")])]))


def test_dropping_spares_other_groups_and_newer_tables():
    store = new_store()
    for group in 1, 2, "local":
        for table_id in 1, 2, 3:
            apply(store, group, change(table_of("k PRIMARY KEY", table_id), [(1,), (2,)]))
    layout.drop_group(store, 2)
    layout.drop_tables_except(store, [1], below=3)
    assert [layout.count_rows(store, group) for group in (1, 2, "local")] == [{1: 2, 3: 2}, {}, {1: 2, 3: 2}]
    assert store.execute("SELECT count(*) FROM sqlite_master WHERE name LIKE 'rows%'").fetchone() == (4,)


@pytest.mark.parametrize("seed", range(10))
def test_a_copy_made_during_writes_is_exact_once_the_log_is_replayed(seed, monkeypatch):
    monkeypatch.setattr(copies, "CHUNK_BYTES", 60)
    rng, sender, receiver = random.Random(seed), new_store(), new_store()
    definitions = {1: "k INTEGER PRIMARY KEY, v", 2: "k COLLATE NOCASE, v, PRIMARY KEY (k)"}
    models = {1: {}, 2: {}}

    def write():
        table_id = rng.choice([1, 2])
        if rng.random() < 0.03:
            definitions[table_id] = definitions[table_id].replace(
                ", v", ", v, late", "late" not in definitions[table_id]
            )
        table, model = table_of(definitions[table_id], table_id), models[table_id]
        key = rng.randrange(30) if table_id == 1 or rng.random() < 0.5 else rng.choice("aAbBcCdD")
        old = model.pop(str(key).lower(), None)
        row = (key, *(rng.random() for _ in table.columns[1:]))
        new = [model.setdefault(str(key).lower(), row)] if rng.random() < 0.7 else []
        entry = change(table, new, [old] if old else [])
        apply(sender, 1, entry)
        return entry

    for _ in range(60):
        write()
    stale = change(table_of("k PRIMARY KEY", 9), [("stale",)])
    apply(receiver, 1, stale)
    copies.receive(receiver, 1, copies.read_chunk(receiver, 1, None)[0])  # An earlier copy, which broke off.
    copies.abandon(receiver, 1)
    log, position, chunks = [], None, 0
    while position or not chunks:
        chunk, position = copies.read_chunk(sender, 1, position)
        copies.receive(receiver, 1, chunk)
        log += [write() for _ in range(5)]
        chunks += 1
    assert chunks > 3 and layout.count_rows(receiver, 1) == {9: 1}
    copies.finish(receiver, 1)
    for entry in log + log[len(log) // 2 :]:
        apply(receiver, 1, entry)
    assert layout.count_rows(receiver, 1) == {table_id: len(model) for table_id, model in models.items()}
    for table_id, model in models.items():
        table = table_of(definitions[table_id], table_id)
        expected = {(*row, None)[: len(table.columns)] for row in model.values()}
        assert set(select(receiver, 1, table)) == set(select(sender, 1, table)) == expected
