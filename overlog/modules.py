"""Which module and part each file belongs to, and which names it shares."""

from collections.abc import Iterable, Sequence

from overlog.errors import File, RuleError
from overlog.syntax import (
    Statement,
    Symbol,
)

SYSTEM_HEADS = {"sys::emit": 2, "sys::after": 4, "sys::afterSync": 2, "sys::ready": 1, "sys::stop": 1, "sys::fail": 2}
SYSTEM_EVENTS = {"sys::linkReset": 2, "sys::linkBusy": 2, "sys::clientGone": 2}


def _mentioned(statement: Statement) -> Iterable[str]:
    return (token.text for token in statement.tokens if token.kind == "NAME" and token is not statement.tokens[0])


def _symbols(statement: Statement) -> list[str]:
    return [part.name for part in statement.head.parts if isinstance(part, Symbol)]


class Modules:
    """Files that name the same module share its private names, except for those that one part of it declares."""

    def __init__(self, statements: Sequence[Statement], includes: dict[File, list[File]]) -> None:
        self._module: dict[File, str | None] = {}
        self._part: dict[File, str] = {}  # Such as db::raft.
        self._shared: set[tuple[str, str]] = set()  # Each part, with each name that it exports.
        self._strict: set[str | File] = set()
        exports: dict[File, set[str]] = {file: set() for file in includes}
        for statement in statements:
            file, keyword, names = statement.position.file, statement.head.name, _symbols(statement)
            is_first = file not in self._module
            module = self._module.setdefault(file, None)
            if statement.claim:
                continue
            if not statement.bare:
                mentioned = () if statement.declaration else _mentioned(statement)
                exports[file].update(() if module else (statement.head.name, *mentioned))
            elif keyword == "module" and len(names) == 1 and names[0].partition("::")[0] != "sys":
                if not is_first:
                    raise RuleError(statement.position, "module must be the first statement of its file")
                self._module[file] = names[0].partition("::")[0]
                if "::" in names[0]:
                    self._part[file] = names[0]
            elif keyword == "export" and names and file in self._part:
                self._shared.update((self._part[file], name) for name in names)
            elif keyword == "export" and names:
                exports[file].update(names)
            elif keyword == "strict" and not names:
                self._strict.add(module or file)
            else:
                hint = "A statement without parentheses is `module name.`, `export a, b.` or `strict.`"
                raise RuleError(statement.position, f"{keyword} is not understood here", hint)
        self._public = self._visible(exports, includes)

    def qualified(self, name: str, file: File) -> str:
        """The name as the runtime knows it."""
        module = self.module(file)
        return name if module is None or name in self._public[module] else f"{module}::{name}"

    def _visible(self, exports: dict[File, set[str]], includes: dict[File, list[File]]) -> dict[str, set[str]]:
        public: dict[str, set[str]] = {module: set() for module in self._module.values() if module}
        for module, names in public.items():
            files = [file for file in includes if self._module.get(file) == module]
            for file in files:  # The list grows as it is read.
                names |= exports[file]
                files += [other for other in includes[file] if other not in files]
                if name := self._module.get(file):
                    files += [other for other in includes if self._module.get(other) == name and other not in files]
        return public

    def module(self, file: File) -> str | None:
        return self._module.get(file)

    def part(self, file: File) -> str | None:
        return self._part.get(file)

    def is_strict(self, file: File) -> bool:
        return (self.module(file) or file) in self._strict

    def keeper(self, name: str, file: File) -> str | None:
        """The part that keeps a name to itself, if this file declares it."""
        part = self.part(file)
        return part if "::" in self.qualified(name, file) and (part, name) not in self._shared else None
