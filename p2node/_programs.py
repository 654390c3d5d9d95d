"""Finds rule files and plugins, and compiles them."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

import chord
import dbops.database
import overlog
from dbops.jobs.code import JOBS
from elements.errors import Error
from elements.program import Program
from elements.registry import ELEMENTS, FUNCTIONS
from overlog import Source
from p2node._garbage import rare_collections

RuleFile: TypeAlias = str | os.PathLike[str] | Source
Plugin: TypeAlias = str | os.PathLike[str] | ModuleType

STOCK_RULES = "chord.olg"
BUNDLED_FOLDERS = tuple(Path(file).parent for file in (__file__, chord.__file__, dbops.__file__))

MANY_RULES = 100  # A smaller program compiles too fast to be worth keeping.

_MAX_KEPT = 16
_latest_programs: dict[object, Program] = {}  # In order of use.


def compile_rules(
    files: Sequence[RuleFile], defines: Mapping[str, object] | None = None, sql_tables: Collection[str] | None = None
) -> Program:
    """Compile paths, names of bundled files and texts as one program. Raises RuleError.

    `sql_tables`, where the schema is known, are names that the bodies of a user's rules cannot match.
    """
    with rare_collections():
        return overlog.compile_sources(files, defines or {}, BUNDLED_FOLDERS, sql_tables)


def shared_program(files: Sequence[RuleFile], defines: Mapping[str, object] | None = None) -> Program:
    """As `compile_rules`, but a process that runs many simulations compiles a large program once.

    That holds for texts and bundled files, which cannot change. A text may call plugins, which can.
    """
    if not all(isinstance(file, Source) or (isinstance(file, str) and not os.path.exists(file)) for file in files):
        return compile_rules(files, defines)
    has_text = any(isinstance(file, Source) for file in files)
    key = *files, repr(defines or {}), (*FUNCTIONS.values(), *ELEMENTS.values()) if has_text else ()
    program = _latest_programs.pop(key, None) or compile_rules(files, defines)
    if len(program.rules) >= MANY_RULES:
        _latest_programs[key] = program
        if len(_latest_programs) > _MAX_KEPT:
            del _latest_programs[next(iter(_latest_programs))]
    return program


def load_plugins(plugins: Iterable[Plugin]) -> None:
    """Import each module or file, whose decorators register what it adds."""
    jobs: dict[str, str] = {}  # The plugin that has made each.
    for plugin in plugins:
        if isinstance(plugin, ModuleType):
            continue
        name, before = os.fspath(plugin), dict(JOBS)
        try:
            if name.endswith(".py") or os.sep in name:
                _import_file(Path(name))
            else:
                importlib.import_module(name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name and os.path.isfile(f"{name}.py"):
                raise Error(f"there is no plugin module {name}. Did you mean the file {name}.py?") from error
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            raise Error(f"cannot load the plugin {name}{place}: {type(error).__name__}: {error}") from error
        for job in [job for job, code in JOBS.items() if code is not before.get(job)]:
            if job in jobs and JOBS[job].digest != before[job].digest:
                raise Error(f"the plugins {jobs[job]} and {name} both make a job {job}")
            jobs[job] = name


def _import_file(path: Path) -> None:
    specification = importlib.util.spec_from_file_location(f"p2node_plugin_{path.stem}", path)
    if not specification or not specification.loader or not path.is_file():
        raise FileNotFoundError("there is no such Python file")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # Last, so that a file beside the plugin cannot hide a module that the node needs.
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
