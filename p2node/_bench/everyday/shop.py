"""The tables: sales, and a tenth as many customers. Each row is a function of its key."""

from p2node._bench.everyday.pair import Pair
from p2node._bench.harness.command import progress

SALE = "(id INTEGER PRIMARY KEY, customer INTEGER, at INTEGER, code TEXT, state TEXT, amount INTEGER, note TEXT)"
SALES_PER_CUSTOMER = 10
END_OF_TIME = 1_000_000_007  # A prime, so that no two sales have one time.

_ROWS_PER_FILL = 50_000
_FILL = """
    INSERT INTO {} WITH RECURSIVE numbers(n) AS (SELECT ? UNION ALL SELECT n + 1 FROM numbers LIMIT ?)
    SELECT {} FROM numbers
"""


def _fill(pair: Pair, table: str, values: str, rows: int) -> None:
    for start in range(0, rows, _ROWS_PER_FILL):
        pair.execute(_FILL.format(table, values), (start, min(_ROWS_PER_FILL, rows - start)))


def add_customers(pair: Pair, customers: int, placement: str = "") -> None:
    pair.create("customer (id INTEGER PRIMARY KEY, name TEXT, total INTEGER)", placement)
    _fill(pair, "customer", "n, 'Customer ' || n, 0", customers)


def open_shop(pair: Pair, sales: int, placement: str = "") -> None:
    """At any size, ten sales have no time and twenty are open. Times do not follow the keys."""
    progress(f"loading {sales:,} sales")
    customers = sales // SALES_PER_CUSTOMER
    add_customers(pair, customers, placement)
    pair.create(f"sale {SALE}", placement)
    values = f"""
        n, n % {customers}, iif(n % {sales // 10} = 7, NULL, n * 618033989 % {END_OF_TIME}), printf('K%08d', n),
        iif(n % {sales // 20} = 3, 'open', 'paid'), n * 31 % 1000, printf('Delivered to door %d of the depot', n % 97)
    """
    _fill(pair, "sale", values, sales)
