"""A simulated cluster beside one SQLite database, whose answers it must give. Tests see only what a user can."""

import re
from typing import NamedTuple

import p2node
from tests.dbops.clusters import cluster, request, settle
from tests.support import one_sqlite

LATENCY_S = 0.001


class Result(NamedTuple):
    names: list | None
    rows: list
    changed: int
    last_key: int | None = None
    warnings: tuple = ()
    missed: tuple = ()
    bytes: int = 0  # Between nodes, while it ran.
    round_trips: int = 0  # Between nodes, one after another.


class Cluster:
    """Nodes are n0, n1, ... No border moves by itself, so that a statement's costs are its own."""

    def __init__(self, nodes=3, seed=1, latency=LATENCY_S):
        self.sim, _ = cluster(nodes, seed, defines={"BALANCE": False}, latency=latency)
        self.addresses = [f"n{number}" for number in range(nodes)]

    def sql(self, sql, parameters=(), at="n0", **options):
        return self._measured(lambda db: _fetched(db.execute(sql, parameters)), at, **options)

    def many(self, sql, parameter_sets, at="n0"):
        return self._measured(lambda db: _fetched(db.executemany(sql, parameter_sets)), at)

    def request(self, name, *fields, at="n0"):
        """Send a data tuple. Its `failed` is raised."""
        return self._measured(lambda db: _replied(request(db, name, *fields)), at)

    def _measured(self, run, at, **options):
        sim = self.sim
        sent, began = sim.bytes, sim.now
        with sim.connect(at, autocommit=True, **options) as db:
            return run(db)._replace(bytes=sim.bytes - sent, round_trips=round((sim.now - began) / LATENCY_S / 2))

    def explain(self, sql, parameters=(), **options):
        return "\n".join(line for (line,) in self.sql(f"EXPLAIN {sql}", parameters, **options).rows)

    def rows_moved(self, sql, **options):
        """By the parts of a query's plan."""
        _, *parts = self.sql(f"EXPLAIN ANALYZE {sql}", **options).rows
        return sum(rows or 0 for _, rows, *_ in parts)

    def bytes_moved(self, sql, **options):
        """Of rows alone, whatever the plan."""
        return self.sql(f"EXPLAIN ANALYZE {sql}", **options).rows[0][3]

    def fragments_planned(self, sql):
        return int(re.search(r"(\d+) of \d+ fragments", self.explain(sql))[1])

    def schema(self):
        return self.sql("SELECT * FROM sqlite_master").rows, self.sql("SELECT * FROM p2_tables").rows

    def set_time(self, seconds):
        for address in self.addresses:
            self.sim.set_clock(address, seconds - self.sim.now)

    def settle(self):
        settle(self.sim, "n0")


def _fetched(cursor):
    rows, names = cursor.fetchall(), cursor.description and [column[0] for column in cursor.description]
    return Result(names, rows, cursor.rowcount, cursor.lastrowid, tuple(str(text) for _, text in cursor.messages))


def _replied(replies):
    if "failed" in replies:
        raise p2node.DatabaseError(replies["failed"])
    return Result(None, replies["rows"], replies["done"], missed=replies.get("missed", ()))


def canonical(rows, ordered=False):
    """Rows in a form that tells 1 from 1.0, and ignores only the last bits of floats."""
    texts = [repr([float(f"{v:.9g}") + 0.0 if isinstance(v, float) else v for v in row]) for row in rows]
    return texts if ordered else sorted(texts)


class Twin:
    def __init__(self, nodes=3, seed=1, **options):
        self.cluster, self.oracle = Cluster(nodes, seed, **options), one_sqlite()

    def create(self, definition, placement="", rows=()):
        self.cluster.sql(f"CREATE TABLE {definition} {placement}")
        self.oracle.execute(f"CREATE TABLE {definition}")
        addresses, rows = self.cluster.addresses if "LOCAL" in placement else ["n0"], list(rows)
        for i, address in enumerate(addresses):
            if share := rows[i :: len(addresses)]:
                insert = f"INSERT INTO {definition.split()[0]} VALUES ({', '.join('?' * len(share[0]))})"
                self.cluster.many(insert, share, at=address)
                self.oracle.executemany(insert, share)

    def both(self, sql):
        self.cluster.sql(sql)
        self.oracle.execute(sql)

    def check(self, sql, parameters=(), ordered=False, **options):
        result, cursor = self.cluster.sql(sql, parameters, **options), self.oracle.execute(sql, parameters)
        assert canonical(result.rows, ordered) == canonical(cursor, ordered), (sql, parameters)
        assert result.names == [column[0] for column in cursor.description], sql
        return result
