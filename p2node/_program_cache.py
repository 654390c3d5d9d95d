"""Compiled programs, kept so that the stock node's rules are not compiled at every start.

The files are pickles, so they are read only from a folder that nobody but this user can write to.
"""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import chord
import dbops.database
import elements
import elements.functions
import overlog
from elements.program import Program
from elements.registry import ELEMENTS, FUNCTIONS, Function, is_bundled
from overlog.sources import Source
from p2node._garbage import rare_collections
from p2node._programs import MANY_RULES

_KEPT_FILES = 16


class _Pickler(pickle.Pickler):
    def persistent_id(self, thing: Any) -> str | None:
        return thing.name if isinstance(thing, Function) and FUNCTIONS.get(thing.name) is thing else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Function:
        return FUNCTIONS[name]


@cache
def _code_version() -> bytes:
    """Changes with any file that a compiled program depends on."""
    folders = [Path(package.__path__[0]) for package in (elements, overlog, chord, dbops)]
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".olg", ".lark")]
    stats = [(str(path), path.stat()) for path in sorted([*files, *Path(__file__).parent.glob("*.olg")])]
    return repr((sys.version, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])).encode()


def _place(sources: Sequence[Source], defines: Mapping[str, object]) -> Path | None:
    """None if the program may use a plugin, or there is no private folder."""
    if not all(map(is_bundled, [*ELEMENTS.values(), *(function.call for function in FUNCTIONS.values())])):
        return None
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "p2node"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (stat := folder.stat()).st_uid != os.getuid() or stat.st_mode & 0o022:
        return None
    return folder / f"{hashlib.sha256(_code_version() + ascii((list(sources), defines)).encode()).hexdigest()}.pickle"


def load(sources: Sequence[Source], defines: Mapping[str, object]) -> Program | None:
    with suppress(Exception):  # Whatever is wrong with the cache, compiling puts it right.
        if place := _place(sources, defines):
            with place.open("rb") as file, rare_collections():
                program: Program = _Unpickler(file).load()
                return program
    return None


def save(sources: Sequence[Source], defines: Mapping[str, object], program: Program) -> None:
    with suppress(OSError, RuntimeError, pickle.PicklingError):
        if len(program.rules) >= MANY_RULES and (place := _place(sources, defines)):
            file: IO[bytes]
            with tempfile.NamedTemporaryFile(dir=place.parent, delete=False) as file:
                _Pickler(file).dump(program)
            os.replace(file.name, place)
            for old in sorted(place.parent.iterdir(), key=lambda path: -path.stat().st_mtime)[_KEPT_FILES:]:
                old.unlink()
