"""The tables and queries of TPC-H, and the rows that tpchgen-cli makes for them."""

import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from elements.errors import Error
from p2node._bench.command import progress, require

_BATCH_ROWS = 5000
_CONVERTERS = {"INTEGER": int, "REAL": float, "TEXT": str}


class Table(NamedTuple):
    name: str
    columns: str
    key: str
    placement: str

    @property
    def create(self) -> str:
        return f"CREATE TABLE {self.name} ({self.columns}, PRIMARY KEY ({self.key}))"

    @property
    def insert(self) -> str:
        return f"INSERT INTO {self.name} VALUES ({', '.join('?' for _ in self.columns.split(','))})"

    def file(self, folder: Path) -> Path:
        return folder / f"{self.name}.tbl"

    def batches(self, folder: Path) -> Iterator[list[tuple[Any, ...]]]:
        converters = [_CONVERTERS[column.split()[1]] for column in self.columns.split(",")]
        with self.file(folder).open() as lines:
            while records := [line.split("|")[:-1] for line in islice(lines, _BATCH_ROWS)]:
                yield list(zip(*map(map, converters, zip(*records, strict=True)), strict=True))


_PARTSUPP = Table(
    "partsupp",
    "ps_partkey INTEGER, ps_suppkey INTEGER, ps_availqty INTEGER, ps_supplycost REAL, ps_comment TEXT",
    "ps_partkey, ps_suppkey",
    "PARTITION BY HASH (ps_partkey) WITH (colocate = 'part')",
)
LINEITEM = Table(
    "lineitem",
    "l_orderkey INTEGER, l_partkey INTEGER, l_suppkey INTEGER, l_linenumber INTEGER, l_quantity REAL, "
    "l_extendedprice REAL, l_discount REAL, l_tax REAL, l_returnflag TEXT, l_linestatus TEXT, l_shipdate TEXT, "
    "l_commitdate TEXT, l_receiptdate TEXT, l_shipinstruct TEXT, l_shipmode TEXT, l_comment TEXT",
    "l_orderkey, l_linenumber",
    "PARTITION BY HASH (l_orderkey) WITH (colocate = 'orders')",
)
TABLES = (
    Table(
        "region", "r_regionkey INTEGER, r_name TEXT, r_comment TEXT", "r_regionkey", "REPLICATED WITH (replicas = 1)"
    ),
    Table(
        "nation",
        "n_nationkey INTEGER, n_name TEXT, n_regionkey INTEGER, n_comment TEXT",
        "n_nationkey",
        "REPLICATED WITH (replicas = 1)",
    ),
    Table(
        "supplier",
        "s_suppkey INTEGER, s_name TEXT, s_address TEXT, s_nationkey INTEGER, s_phone TEXT, s_acctbal REAL, "
        "s_comment TEXT",
        "s_suppkey",
        "PARTITION BY HASH (s_suppkey) WITH (replicas = 1)",
    ),
    Table(
        "customer",
        "c_custkey INTEGER, c_name TEXT, c_address TEXT, c_nationkey INTEGER, c_phone TEXT, c_acctbal REAL, "
        "c_mktsegment TEXT, c_comment TEXT",
        "c_custkey",
        "PARTITION BY HASH (c_custkey) WITH (replicas = 1)",
    ),
    Table(
        "part",
        "p_partkey INTEGER, p_name TEXT, p_mfgr TEXT, p_brand TEXT, p_type TEXT, p_size INTEGER, p_container TEXT, "
        "p_retailprice REAL, p_comment TEXT",
        "p_partkey",
        "PARTITION BY HASH (p_partkey) WITH (replicas = 1)",
    ),
    _PARTSUPP,
    Table(
        "orders",
        "o_orderkey INTEGER, o_custkey INTEGER, o_orderstatus TEXT, o_totalprice REAL, o_orderdate TEXT, "
        "o_orderpriority TEXT, o_clerk TEXT, o_shippriority INTEGER, o_comment TEXT",
        "o_orderkey",
        "PARTITION BY HASH (o_orderkey) WITH (replicas = 1)",
    ),
    LINEITEM,
)


def queries(scale: float) -> dict[int, str]:
    text = Path(__file__).with_name("tpch_queries.sql").read_text().format(scale=scale)
    return {int(number): sql for number, sql in re.findall(r"^-- Query (\d+).*\n([^;]+);", text, re.MULTILINE)}


def generate(folder: Path, scale: float, tables: Sequence[Table] = TABLES) -> None:
    # A virtual environment that is not activated has its programs off the PATH.
    program = shutil.which("tpchgen-cli", path=sysconfig.get_path("scripts")) or shutil.which("tpchgen-cli")
    if not program:
        raise Error("the data comes from tpchgen-cli: pip install 'p2node[bench]'")
    progress(f"generating the data at scale {scale:g}")
    names = ",".join(table.name for table in tables)
    command = [program, f"--scale-factor={scale}", f"--tables={names}", f"--output-dir={folder}"]
    result = subprocess.run(command, capture_output=True, text=True)
    require(result.returncode == 0, f"tpchgen-cli said: {result.stderr.strip()}")
    if _PARTSUPP in tables:
        _drop_repeated_keys(_PARTSUPP.file(folder))


def _drop_repeated_keys(file: Path) -> None:
    """At some scales below 0.025 the specification's formula gives a part the same supplier twice."""
    distinct = file.with_suffix(".distinct")
    with file.open() as lines, distinct.open("w") as output:
        for _, offers in groupby(lines, lambda line: line.partition("|")[0]):
            output.writelines({line.split("|")[1]: line for line in offers}.values())
    distinct.replace(file)
