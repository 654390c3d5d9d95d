"""Watches of random queries follow one SQLite through random changes."""

from collections import Counter

import pytest

from tests.dbops.clusters import cluster
from tests.dbops.plans.random_queries import RandomQueries
from tests.dbops.plans.test_differential import blurred, draw, quick_answer
from tests.dbops.twin import canonical

QUERIES, ROUNDS = 20, 3


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 80))])
def test_random_watches_give_sqlites_answer(seed):
    generator, (sim, db) = RandomQueries(seed), cluster(2, seed)
    oracle = generator.twin.oracle
    for sql in generator.schema:
        db.execute(sql)
    rows = {name: oracle.execute(f"SELECT * FROM {name}").fetchall() for name in "tuv"}
    for name in filter(generator.relations.__contains__, "tuvw"):
        db.executemany(f"INSERT INTO {name} VALUES (?, ?, ?, ?)", oracle.execute(f"SELECT * FROM {name}").fetchall())
    watched = [
        (query, parameters, db.watch(query.sql, parameters), Counter())
        for query, parameters in draw(generator, generator.query, QUERIES)
    ]
    for _ in range(ROUNDS):
        for name, first in rows.items():
            writes = [(f"DELETE FROM {name} WHERE k % 4 = ?", [generator.pick(range(4))])]
            writes += [(f"REPLACE INTO {name} VALUES (?, ?, ?, ?)", row) for row in first if generator.chance(0.15)]
            for write in writes:
                db.execute(*write)
                oracle.execute(*write)
        sim.run(3)  # After a burst, cuts can be a second apart, and a change may need the second of them.
        for query, parameters, watch, copy in watched:
            while changes := watch.poll(0.02):
                for diff, row in changes:
                    copy[repr(row), row] += diff
            if (expected := quick_answer(oracle, query.sql, parameters)) is not None:
                seen = blurred if query.is_loose else list
                found = [row for _, row in copy.elements()]
                assert min(copy.values(), default=0) >= 0
                assert canonical(seen(found)) == canonical(seen(expected)), (generator.schema, query.sql, parameters)
