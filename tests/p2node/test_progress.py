"""A real node's progress, on a terminal and in p2_queries."""

import os
import pty
import signal
import subprocess

import p2node
from tests.p2node.processes import P2NODE, WAIT_S, eventually, read_until

# Too many rows to finish while the test looks on.
LONG = "INSERT INTO copies SELECT one.k FROM t AS one, t AS two, t AS three, t AS four"


def test_the_command_shows_a_long_write_and_ctrl_c_cancels_it(nodes):
    address = nodes.start().address
    db = nodes.enter_context(p2node.connect(address, autocommit=True))
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY); CREATE TABLE copies (pad)")
    db.executemany("INSERT INTO t VALUES (?)", [(k,) for k in range(200)])
    screen, terminal = pty.openpty()
    nodes.callback(os.close, screen)
    nodes.callback(os.close, terminal)

    command = nodes.enter_context(subprocess.Popen([*P2NODE, "sql", "--node", address, LONG], stderr=terminal))
    nodes.callback(command.kill)
    read_until(screen, b"(Ctrl-C cancels)")
    listed = "SELECT phase IS NOT NULL FROM p2_queries WHERE sql = ?"
    assert db.execute(listed, (LONG,)).fetchall() == [(1,)]
    command.send_signal(signal.SIGINT)
    assert b"\r\x1b[K" in read_until(screen, b"interrupted; nothing changed")
    assert command.wait(WAIT_S) == 1
    eventually(lambda: not db.execute(listed, (LONG,)).fetchall())
    assert db.execute("SELECT count(*) FROM copies").fetchall() == [(0,)]
