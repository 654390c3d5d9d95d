"""A real node's write-ahead log is emptied whatever its readers do, and no reader gets a partial answer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

import p2node
from p2node._backup.snapshot import back_up
from tests.p2node.processes import Nodes, cli

ROWS, PAD = 3000, 1000
TOTALS = "SELECT count(*), min(n), max(n) FROM t"
MOST_BYTES = 400 * 2**20  # Far over the limit, since the node lets snapshots finish while the writes go on.


class Store:
    def __init__(self, address, folder):
        self.address, self.log = address, folder / "store.sqlite-wal"

    def connect(self):
        return p2node.connect(self.address, autocommit=True)

    def write_until_the_log_is_emptied(self):
        """Or until several times its limit has gone through it, and it is still within that."""
        longest = 0
        with self.connect() as db:
            for writes in count():
                size = self.log.stat().st_size
                assert size < MOST_BYTES
                if size < longest or (writes > 10 and size <= 8 * 2**20):
                    return
                longest = size
                db.execute("UPDATE t SET n = n + 1, pad = randomblob(length(pad))")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("log")) as nodes:
        store = Store(nodes.start("--data", nodes.folder, "--wal-limit", "8M").address, nodes.folder)
        with store.connect() as db:
            db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, n, pad) WITH (fragments = 2)")
            db.executemany("INSERT INTO t VALUES (?, 0, ?)", [(k, bytes(PAD)) for k in range(ROWS)])
        yield store


def test_an_idle_transaction_loses_its_snapshot_and_is_told_why(store):
    with store.connect() as reader:
        reader.execute("BEGIN READ ONLY")
        assert reader.execute(TOTALS).fetchone()[0] == ROWS
        store.write_until_the_log_is_emptied()
        with pytest.raises(p2node.Conflict, match=r"snapshot was lost.*--wal-limit"):
            reader.execute(TOTALS)
        assert reader.execute(TOTALS).fetchone()[0] == ROWS


def test_a_client_that_stops_fetching_holds_no_snapshot(store):
    with store.connect() as reader:
        cursor = reader.execute("SELECT k, n, pad FROM t")
        rows = [cursor.fetchone()]
        store.write_until_the_log_is_emptied()
        rows += cursor.fetchall()
        assert sorted(k for k, _, _ in rows) == list(range(ROWS)) and len({n for _, n, _ in rows}) == 1


def test_a_stalled_backup_starts_again(store, tmp_path):
    notes, stalls = [], [store.write_until_the_log_is_emptied]
    with store.connect() as db:
        db.execute("CREATE TABLE u AS SELECT k FROM t WHERE k < 10")
        (file := tmp_path / "backup").touch()
        written = back_up(db, file, False, notes.append, lambda *_: stalls and stalls.pop()())
    assert len(notes) == 1 and "--wal-limit; starting again" in notes[0]
    assert written.counts == {"t": ROWS, "u": 10}


def test_readers_that_always_overlap_get_whole_answers(store):
    """Each transaction begins before the one before it ends."""
    is_over = threading.Event()

    def read():
        with closing(store.connect()) as one, closing(store.connect()) as other:
            while not is_over.is_set():
                one.execute("BEGIN READ ONLY")
                rows, least, most = one.execute(TOTALS).fetchone()
                assert (rows, least) == (ROWS, most)
                other.rollback()
                one, other = other, one

    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        try:
            store.write_until_the_log_is_emptied()
            store.write_until_the_log_is_emptied()
        finally:
            is_over.set()
        reading.result()


def test_a_limit_that_sqlite_would_pass_by_itself_is_refused():
    assert "at least 8M" in cli("--temporary", "--listen", "127.0.0.1:0", "--wal-limit", "1M", status=1).stderr
