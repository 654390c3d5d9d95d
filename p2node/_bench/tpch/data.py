"""The tables and queries of TPC-H, and the rows that tpchgen-cli makes for them."""

import re
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from p2node import Error
from p2node._bench.harness.command import progress
from p2node._bench.harness.processes import run_program, scratch_folder

SCALE, MEMORY_SCALE = 0.1, 1.0
_BATCH_ROWS = 5000
_CONVERTERS = {"INTEGER": int, "REAL": float, "TEXT": str}


class Table(NamedTuple):
    create: str
    name: str
    columns: str
    placement: str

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


_TABLE = re.compile(r"(CREATE TABLE (\w+) \(([^;]+),\s+PRIMARY KEY .*\n\)) (.*);")
TABLES = [Table(*found) for found in _TABLE.findall(Path(__file__).with_name("tables.sql").read_text())]


def queries(scale: float, chosen: Sequence[int] = ()) -> dict[int, str]:
    text = Path(__file__).with_name("queries.sql").read_text().format(scale=scale)
    found = re.findall(r"^-- Query (\d+).*\n([^;]+);", text, re.MULTILINE)
    return {int(number): sql for number, sql in found if not chosen or int(number) in chosen}


@contextmanager
def generated(scale: float, tables: Sequence[Table] = TABLES) -> Iterator[Path]:
    # A virtual environment that is not activated has its programs off the PATH.
    program = shutil.which("tpchgen-cli", path=sysconfig.get_path("scripts")) or shutil.which("tpchgen-cli")
    if not program:
        raise Error("the data comes from tpchgen-cli: pip install 'p2node[bench]'")
    progress(f"generating the data at scale {scale:g}")
    names = ",".join(table.name for table in tables)
    with scratch_folder() as folder:
        run_program(program, f"--scale-factor={scale}", f"--tables={names}", f"--output-dir={folder}")
        if (partsupp := folder / "partsupp.tbl").exists():
            _drop_repeated_keys(partsupp)
        yield folder


def _drop_repeated_keys(file: Path) -> None:
    """At some scales below 0.025 the specification's formula gives a part the same supplier twice."""
    distinct = file.with_suffix(".distinct")
    with file.open() as lines, distinct.open("w") as output:
        for _, offers in groupby(lines, lambda line: line.partition("|")[0]):
            output.writelines({line.split("|")[1]: line for line in offers}.values())
    distinct.replace(file)
