"""What a backup holds beside the user's tables, indexes and views. This is a stored format.

    p2_backup(name, value)                    `format`, `taken` (UTC), and a `gap` for each thing that it may lack
    p2_schema(type, name, tbl_name, sql, clause)    each object as the cluster declared it, and each table's placement

A LOCAL table has a last column `_node` and no constraints, since its keys are unique only on each node.
"""

from typing import NamedTuple

from elements.errors import Error

FORMAT_VERSION = 1
ABOUT, SCHEMA = "p2_backup", "p2_schema"
CLASHES = "p2_clashes_"  # Before a table's name: salvaged rows whose unique values other rows have too.


class BackupError(Error):
    """A backup or a restore cannot go on."""


class Declaration(NamedTuple):
    type: str  # table, index, view or trigger
    name: str
    table: str
    sql: str
    clause: str = ""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_local(self) -> bool:
        return self.clause.startswith("LOCAL")
