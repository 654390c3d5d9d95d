"""Helpers that many tests share."""

from functools import cache

import apsw

import p2node
from elements.state import dbapi
from overlog import Source, bundle
from p2node._programs import BUNDLED_FOLDERS, compile_rules


def one_sqlite():
    """An empty database of the nodes' own SQLite, with the methods of sqlite3. Python's may give other answers."""
    native = apsw.Connection(":memory:")
    return dbapi.Connection(lambda: native)


def tables(*declarations):
    """Hard-state tables: tables("edge 2,3", "log") keys edge by fields 2 and 3, and log by nothing."""
    pairs = [declaration.partition(" ")[::2] for declaration in declarations]
    return "".join(f"materialize({name}, infinity, infinity, keys({key})).\n" for name, key in pairs)


def compile_text(text, **defines):
    return compile_rules([Source("test.olg", text)], defines)


def start(text, nodes=("a",), *, seed=1, fused=True, defines=None, **options):
    """A simulation in which each of the nodes runs the program, and joins through the first."""
    sim = p2node.Simulation(seed=seed, **options)
    sim._recorder.fused = fused
    for address in nodes:
        sim.add(address, rules=Source("test.olg", text), join=nodes[0], defines=defines)
    return sim


def rows(sim, name, address="a"):
    """A table's rows a second from now, sorted and without their first field."""
    sim.run(1)
    return sorted(row[1:] for row in sim.table(address, name))


def outputs(sim, *tuples, seconds=1):
    """Send each (name, field, ...) to node a, and return the `out` tuples that follow, without their first field."""
    seen = sim.watch("out", check=False)
    for name, *fields in tuples:
        sim.send(name, "a", *fields)
    sim.run(seconds)
    return [each.fields[1:] for each in seen]


@cache
def _bundled(name):
    return bundle(next(folder / name for folder in BUNDLED_FOLDERS if (folder / name).exists()), BUNDLED_FOLDERS)


def altered(name, right, wrong):
    """A bundled file, with one text in place of the other in one of the files that it includes."""
    path, text, includes = _bundled(name)
    places = sum(part.count(right) for _, part in includes)
    assert places == 1, f"the rules have {right!r} in {places} places"
    return Source(path, text, tuple((file, part.replace(right, wrong)) for file, part in includes))
