"""A slow pipe's lines are stored as they arrive."""

import os
import signal
import subprocess
import threading
import time
from contextlib import closing, suppress

import pytest

import p2node
from p2node._loading import pipes
from p2node._loading.read_ahead import merged
from p2node._loading.reader import Reader
from p2node._loading.records import Options
from tests.p2node.processes import P2NODE, eventually


def batches_of(parts, monkeypatch, **options):
    """Each part comes only once the reader has paused, and the pipe stays open until the last pause."""
    monkeypatch.setattr(pipes, "PATIENCE_S", 0.01)
    reading, writing = os.pipe()
    waiting, select = iter(parts[1:]), pipes.select

    def feed(*arguments):
        if arguments[-1] is None:
            os.write(writing, part.encode()) if (part := next(waiting, None)) else os.close(writing)
        return select(*arguments)

    monkeypatch.setattr(pipes, "select", feed)
    os.write(writing, parts[0].encode())
    with Reader(f"/dev/fd/{reading}", Options(**options), lambda _: None) as reader:
        os.close(reading)
        reader.settle()
        return [batch.rows for batch in merged(reader.batches())]


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        (["a,b\n", "1,x\n", "2,y\n"], {}),
        (["a,b\r\n1,x\r\n2", ",y\r", "\n"], {}),
        (["Title\n\n", "a;b\n", "1;x\n", "\n", "2;y\n"], {}),
        (['a,b\n1,x\n2,"', 'y"\n'], {}),
        (["1,x\n", "2,y\n"], {"header": False}),
        (["a,b\n0,w\n", "1,x\n", "2,y\n"], {"from_line": 3}),
        (["\n", '{"a": 1, "b": "x"}\n{"a"', ': 2, "b": "y"}\n'], {}),
    ],
)
def test_a_pause_ends_the_sample_and_the_batch(monkeypatch, parts, options):
    assert batches_of(parts, monkeypatch, **options) == [[(1, "x")], [(2, "y")]]


def test_a_row_does_not_wait_for_a_cell_of_several_lines(monkeypatch):
    assert batches_of(["a\n1\n", '2\n"3\n', '"\n'], monkeypatch) == [[(1,)], [(2,)], [(3,)]]


def test_a_trickle_without_gaps_pauses_too(monkeypatch):
    monkeypatch.setattr(pipes, "PATIENCE_S", 0.05)
    reading, writing = os.pipe()

    def trickle():
        with suppress(BrokenPipeError), open(writing, "wb", buffering=0) as pipe:
            for _ in range(1000):
                pipe.write(b"1\n")
                time.sleep(0.005)

    threading.Thread(target=trickle).start()
    with open(reading, "rb", buffering=0) as pipe:
        assert None in pipes.arrivals(pipe, b"", 64, 64)


def test_the_command_stores_each_line_and_says_so_when_interrupted(nodes):
    address = nodes.start().address
    command = [*P2NODE, "load", "-", "--table", "t", "--node", address]
    with (
        closing(p2node.connect(address, autocommit=True)) as db,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as load,
    ):
        for count in 1, 2:
            print(f'{{"n": {count}}}', file=load.stdin, flush=True)
            eventually(lambda: db.execute("SELECT 1 FROM sqlite_master").fetchall())
            eventually(lambda count=count: db.execute("SELECT count(*) FROM t").fetchall() == [(count,)])
        load.send_signal(signal.SIGINT)
        assert load.wait(10) == 1
        said = load.stderr.read()
    assert "types come from 1 row" in said and "interrupted\nStored in t: 2 rows" in said
