"""What is kept of each run, for ever. A stored format."""

from typing import NamedTuple

COLUMNS = """
    job TEXT, run TEXT, tag TEXT, steps BLOB, input TEXT, records INT, wants_output INT, fed INT,
    rejected INT, output INT, started REAL, finished REAL, PRIMARY KEY (job, run)"""


class RunRow(NamedTuple):
    job: str
    name: str
    tag: str  # In the names of its inboxes.
    steps: bytes
    input: str  # A digest.
    records: int
    wants_output: bool
    fed: int
    rejected: int
    output: int
    started: float
    finished: float | None
