"""The rules that a node runs: the files it started with, and those installed since."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import chord
import dbops
from elements.errors import Refused
from elements.program import Program
from elements.values import Value, brief
from overlog import Source
from p2node import _program_cache
from p2node._programs import compile_rules
from p2node._wire import has_types

_REVISIONS = {"ring": chord.REVISIONS, "db": dbops.REVISIONS}


class Installed(NamedTuple):
    source: Source
    defines: Mapping[str, str]

    @classmethod
    def parse(cls, value: Value) -> "Installed":
        match value:
            case (str(file), str(text), tuple(includes)), tuple(defines) if all(
                has_types(pair, str, str) for pair in includes + defines
            ):
                return cls(Source(file, text, includes), dict(defines))
        raise Refused("the rules to install are malformed")


class Rulebook:
    """It holds texts, not paths, since a file may change on disk while the node runs."""

    def __init__(self, sources: Sequence[Source], defines: Mapping[str, str]) -> None:
        self._sources, self._defines = sources, defines
        self.installed: dict[str, Installed] = {}
        if not (program := _program_cache.load(sources, defines)):
            _program_cache.save(sources, defines, program := self.compile({}))
        self.program = program
        modules = {name.partition("::")[0] for name in program.relations if "::" in name}
        self.modules = tuple([(name, *revisions) for name, revisions in _REVISIONS.items() if name in modules])

    def compile(self, installed: Mapping[str, Installed], sql_tables: Collection[str] | None = None) -> Program:
        defines = dict(self._defines)
        for addition in installed.values():
            defines = {**addition.defines, **defines}  # The first definition wins.
        return compile_rules([*self._sources, *(each.source for each in installed.values())], defines, sql_tables)

    @property
    def has_database(self) -> bool:
        return any(name.startswith("db::") for name in self.program.relations)

    def check_name(self, name: str, *, is_table: bool) -> None:
        """Raise Refused, with suggestions, unless the program has such a table or relation."""
        relations = self.program.relations
        known = [r.name for r in relations.values() if (r.is_table or not is_table) and not {"~", "#"} & set(r.name)]
        if name in known:
            return
        if name in relations and not relations[name].is_table and is_table:
            raise Refused(f"{name} is an event, so it is never stored; start the node with --watch {name} to see it")
        near = [other for other in known if other.endswith(f"::{name}")] or get_close_matches(name[:100], known)
        hint = f"; did you mean {' or '.join(near)}?" if near else ""
        if is_table and known and not near:
            hint = f"; the tables are {', '.join(sorted(known))}"
        raise Refused(f"the rules have no {'table' if is_table else 'relation'} {brief(name)}{hint}")
