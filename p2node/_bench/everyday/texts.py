"""Statements whose cost lies in their text: a dump, a join of many tables, and literals in place of parameters."""

from itertools import count, pairwise
from random import Random

from p2node._bench.everyday.pair import Cost, Pair, fresh_pair, repeat
from p2node._bench.everyday.shop import SALE, add_customers
from p2node._bench.harness.command import progress
from p2node._bench.harness.report import Report, amount

_JOINED_TABLES = 64
_ROWS_PER_JOINED_TABLE = 10
_CUSTOMERS = 10_000


def _against_sqlite(report: Report, title: str, cost: Cost) -> None:
    values = cost.values()
    note = f", with {amount(values['nodes_cpu_ms'], 'ms')} of the nodes' CPU"
    report.compare(title, "ms", "One SQLite file", values, note)


def _dump(report: Report, pair: Pair, inserts: int, rounds: int, random: Random) -> None:
    """As SQLite writes one: a transaction that makes a table, and has an INSERT for each row."""
    lines = ["BEGIN TRANSACTION;", f"CREATE TABLE dumped {SALE};"]
    for key in range(inserts):
        values = f"{key},{random.randrange(1000)},{random.randrange(10**9)},'K{key:08}','paid',{key % 1000}"
        note = "NULL" if key % 10 == 0 else f"'It''s at door {key % 97}'"
        lines.append(f"INSERT INTO dumped VALUES({values},{note});")
    script, cost = "\n".join([*lines, "COMMIT;"]), Cost()
    for number in range(rounds):
        progress(f"the dump: round {number + 1} of {rounds}")
        pair.run("the dump", lambda db: db.executescript(script).fetchall(), cost)
        pair.query("SELECT * FROM dumped ORDER BY id")
        pair.execute("DROP TABLE dumped")
        pair.cluster.settle()
    _against_sqlite(report, f"A dump of {inserts:,} INSERTs, through executescript", cost)


def _join(report: Report, pair: Pair, seconds: float, random: Random) -> None:
    """As in sqllogictest's select5, a chain from one key. Each run has a new order, so neither side has it prepared."""
    progress(f"joining {_JOINED_TABLES} tables")
    tables, keys = range(_JOINED_TABLES), range(_ROWS_PER_JOINED_TABLE)
    for n in tables:
        pair.create(f"t{n} (a{n} INTEGER PRIMARY KEY, b{n} INTEGER, x{n} TEXT)")
        rows = (f"({a}, {b}, 'table {n} row {a}')" for a, b in enumerate(random.sample(keys, len(keys))))
        pair.execute(f"INSERT INTO t{n} VALUES {', '.join(rows)}")
    pair.settle()

    def join(cost: Cost) -> None:
        chain = random.sample(tables, len(tables))
        terms = [f"a{chain[0]} = {random.choice(keys)}", *(f"b{one} = a{other}" for one, other in pairwise(chain))]
        random.shuffle(terms)
        columns, sources = (", ".join(f"{prefix}{n}" for n in tables) for prefix in "xt")
        pair.query(f"SELECT {columns} FROM {sources} WHERE {' AND '.join(terms)}", (), cost)

    _against_sqlite(report, f"A join of {_JOINED_TABLES} small tables", *repeat(seconds, join))


def _literals(report: Report, pair: Pair, seconds: float, random: Random) -> None:
    """No text with literals comes twice."""
    progress("literals and parameters")
    add_customers(pair, _CUSTOMERS)
    pair.settle()
    sql, totals = "SELECT name FROM customer WHERE id = {} AND total < {}", count(1)

    def with_literals(cost: Cost) -> None:
        pair.query(sql.format(random.randrange(_CUSTOMERS), next(totals)), (), cost)

    def with_parameters(cost: Cost) -> None:
        pair.query(sql.format("?", "?"), (random.randrange(_CUSTOMERS), next(totals)), cost)

    literals, parameters = repeat(5 * seconds, with_literals, with_parameters)
    rows = [{"with": "literals", **literals.cells()}, {"with": "parameters", **parameters.cells()}]
    report.tables["A keyed read, in ms"] = rows
    values = {"literals_ms": literals.ms, "parameters_ms": parameters.ms}
    report.compare("A keyed read with literals", "ms", "With parameters", values)


def texts(report: Report, only: list[str], nodes: int, inserts: int, rounds: int, seconds: float, seed: int) -> None:
    with fresh_pair(nodes) as pair:
        if "dump" in only:
            _dump(report, pair, inserts, rounds, Random(seed))
        if "literals" in only:
            _literals(report, pair, seconds, Random(seed))
        if "join" in only:
            _join(report, pair, seconds, Random(seed))
