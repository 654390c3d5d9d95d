"""The jobs that this process has loaded. No code ever comes from the network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elements.registry import function
from elements.values import Row


class Step(NamedTuple):
    """It is stored with each run."""

    name: str
    table: str | None
    key: tuple[str, ...]  # Fields of its records.
    is_grouped: bool


class Order(NamedTuple):
    """What a run's client wants of the nodes. The record `order` of jobs.olg."""

    job: str
    digest: str  # Of the job's code.
    tag: str
    rejects: bool


@dataclass
class Code:
    make_error: Callable[[str, str], Exception]  # From a kind and a message, what a client would raise.
    is_ctrl_c: Callable[[BaseException], bool]  # Rather than something that a step has raised.
    steps: list[Step] = field(default_factory=list)
    functions: list[Callable[..., Any]] = field(default_factory=list)
    digest: str = ""


JOBS: dict[str, Code] = {}


@function
def f_jobCode(name: str) -> Row:
    """[Digest, Steps], or else null and the names of the jobs that there are."""
    code = JOBS.get(name)
    return (code.digest, code.steps) if code else (None, sorted(JOBS))
