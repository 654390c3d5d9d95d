"""Backups and restores of simulated clusters."""

import sqlite3
from contextlib import closing

from p2node._backup.contents import DECLARED
from p2node._backup.restorer import Choices, Restorer
from p2node._backup.snapshot import back_up
from p2node._backup.source import open_source


def quiet(*_):
    pass


def backup(sim, path, progress=quiet, allows_missing=False, note=quiet, **options):
    path.write_bytes(b"")
    with closing(sim.connect("n0", autocommit=True, **options)) as db:
        return back_up(db, path, allows_missing, note, progress)


def restore(sim, path, progress=quiet, **choices):
    """Returns the notes."""
    notes = []
    with open_source(path) as source:

        def connect(node):
            return sim.connect(node or "n0", autocommit=True)

        Restorer(source, connect, Choices(**choices), notes.append, progress).run()
    return "\n".join(notes)


def read(path, query):
    with closing(sqlite3.connect(path)) as file:
        return file.execute(query).fetchall()


def write(path, script):
    with closing(sqlite3.connect(path)) as file:
        file.executescript(script)
    return path


def exactly(rows):
    """So that 1 and 1.0 differ."""
    return sorted(map(repr, rows))


def names(db):
    return sorted(name for _, name, *_ in db.execute(DECLARED))
