"""The file that repeats a run. It is plain JSON, and reading it runs no code."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from elements.errors import Error
from overlog import Source
from p2node._exploring.schedule import Schedule, Seconds
from p2node._new_file import output_file

MOST_NODES = 100_000


class Setup(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The options of `p2node sim` that shape a run. It holds the rules' text, and only the names of plugins."""

    nodes: Annotated[int, msgspec.Meta(ge=1, le=MOST_NODES)]
    until_s: Seconds | None
    script: tuple[str, ...]
    latency: tuple[Seconds, Seconds]
    bandwidth: float | None
    loss: float
    defines: dict[str, str]
    plugins: tuple[str, ...]
    rules: tuple[Source, ...]
    folder: str  # Where the rules' names start from.


class SavedRun(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal["p2node run 1"]
    failure: str
    schedule: Schedule
    setup: Setup | None = None  # A scenario in Python has none.

    def write(self, path: str | os.PathLike[str]) -> None:
        try:
            with output_file(path) as file:
                file.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None


def read_run(path: str | os.PathLike[str]) -> SavedRun:
    try:
        return msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=SavedRun)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Error(f"{path} is not a run that explore saved: {error}") from None
