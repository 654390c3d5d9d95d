"""Random queries get the answer of one SQLite, under every strategy."""

import sqlite3
from contextlib import contextmanager

import pytest

from tests.dbops.plans.random_queries import RandomQueries
from tests.dbops.twin import canonical

STRATEGIES = ("auto", "central", "distributed", "tree", "broadcast", "rehash", "lookup", "semijoin")
QUICK_SEEDS, SOAK_SEEDS = range(3), range(3, 300)
QUERIES, INSERTS = 20, 2
MAX_ROWS, MAX_STEPS = 400, 100_000


def quick_answer(oracle, sql, parameters):
    oracle.set_progress_handler(lambda: True, MAX_STEPS)
    try:
        return oracle.execute(sql, parameters).fetchall()
    except sqlite3.OperationalError as error:
        assert str(error) == "interrupted", sql
        return None
    finally:
        oracle.set_progress_handler(None, 0)


def draw(generator, make, number):
    while number:
        query, parameters = make(), generator.parameters()
        rows = quick_answer(generator.twin.oracle, query.sql, parameters)
        # Half of all answers are empty, and those show little.
        if rows is not None and len(rows) <= MAX_ROWS and (rows or generator.chance(0.15)):
            number -= 1
            yield query, parameters


def blurred(rows):
    """The same for values that some collation takes for equal."""
    blur = {str: lambda text: text.lower().rstrip(), int: float}
    return [[blur.get(type(value), lambda same: same)(value) for value in row] for row in rows]


@contextmanager
def reported(seed, strategy, generator, sql, parameters):
    try:
        yield
    except Exception:
        print(f"seed {seed}, strategy {strategy}, {len(generator.twin.cluster.addresses)} nodes")
        print(*generator.schema, sql, parameters, sep=";\n")
        raise


def check(twin, query, parameters, strategy):
    if query.is_loose:
        rows = blurred(twin.cluster.sql(query.sql, parameters, strategy=strategy).rows)
        expected = blurred(twin.oracle.execute(query.sql, parameters))
        assert canonical(rows, query.is_ordered) == canonical(expected, query.is_ordered)
    else:
        twin.check(query.sql, parameters, ordered=query.is_ordered, strategy=strategy)


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.soak) for seed in SOAK_SEEDS)])
def test_every_strategy_gives_sqlites_answer(seed):
    generator = RandomQueries(seed)
    twin = generator.twin
    for query, parameters in draw(generator, generator.query, QUERIES):
        for strategy in STRATEGIES:
            with reported(seed, strategy, generator, query.sql, parameters):
                check(twin, query, parameters, strategy)
    for query, parameters in draw(generator, generator.rows_to_insert, INSERTS):
        sql = f"INSERT INTO target {query.sql}"
        for strategy in STRATEGIES:
            with reported(seed, strategy, generator, sql, parameters):
                twin.cluster.sql(sql, parameters, strategy=strategy)
                twin.oracle.execute(sql, parameters)
                twin.check("SELECT * FROM target")
                # A row in the wrong fragment shows only when it is looked up.
                twin.check("SELECT * FROM target WHERE a IN (1, 2, 'a') AND b IN (1, 2, 'a')")
                twin.both("DELETE FROM target")


def test_most_queries_are_not_gathered():
    plans = [
        generator.twin.cluster.explain(query.sql, parameters).partition("\n")[0]
        for generator in map(RandomQueries, QUICK_SEEDS)
        for query, parameters in draw(generator, generator.query, QUERIES)
    ]
    assert sum("gather" not in plan for plan in plans) >= 0.7 * len(plans)
