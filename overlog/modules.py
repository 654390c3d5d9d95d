"""Decides what each name means: a module's own relation, a public one, a function or a tuple value."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import elements.functions  # noqa: F401  (It registers the built-in functions.)
from elements.expressions import Call, Constant, Expression, MakeFact, Operation
from elements.registry import FUNCTIONS
from elements.suggestions import did_you_mean
from overlog.errors import File, Position, RuleError
from overlog.syntax import Aggregated, Applied, Atom, Interval, Statement, Symbol, Term, rewrite, rewrite_term

SYSTEM_HEADS = {"sys::emit": 2, "sys::after": 4, "sys::ready": 1, "sys::stop": 1, "sys::fail": 2}
SYSTEM_EVENTS = {"sys::linkReset": 2, "sys::linkBusy": 2, "sys::clientGone": 2}


def _mentioned(statement: Statement) -> Iterable[str]:
    return (token.text for token in statement.tokens if token.kind == "NAME" and token is not statement.tokens[0])


def _symbols(statement: Statement) -> list[str]:
    return [part.name for part in statement.head.parts if isinstance(part, Symbol)]


class Modules:
    """Files that name the same module share its private relations."""

    def __init__(self, statements: Sequence[Statement], includes: dict[File, list[File]]) -> None:
        self._module: dict[File, str | None] = {}
        self._strict: set[str | File] = set()
        exports: dict[File, set[str]] = {file: set() for file in includes}
        for statement in statements:
            file, keyword, names = statement.position.file, statement.head.name, _symbols(statement)
            is_first = file not in self._module
            module = self._module.setdefault(file, None)
            if not statement.bare:
                exports[file].update(() if module else (statement.head.name, *_mentioned(statement)))
            elif keyword == "module" and len(names) == 1 and names != ["sys"] and "::" not in names[0]:
                if not is_first:
                    raise RuleError(statement.position, "module must be the first statement of its file")
                self._module[file] = names[0]
            elif keyword == "export" and names:
                exports[file].update(names)
            elif keyword == "strict" and not names:
                self._strict.add(module or file)
            else:
                hint = "A statement without parentheses is `module name.`, `export a, b.` or `strict.`"
                raise RuleError(statement.position, f"{keyword} is not understood here", hint)
        self._public = self._visible(exports, includes)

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

    def is_strict(self, file: File) -> bool:
        return (self.module(file) or file) in self._strict

    def relation(self, name: str, position: Position) -> str:
        if name in SYSTEM_HEADS or name in SYSTEM_EVENTS or name == "periodic":
            return name
        if name.startswith("sys::"):
            raise RuleError(position, f"unknown relation {name}", did_you_mean(name, [*SYSTEM_HEADS, *SYSTEM_EVENTS]))
        if "::" in name:
            raise RuleError(position, f"{name} is private to its module", "The module can export it.")
        module = self.module(position.file)
        return name if module is None or name in self._public[module] else f"{module}::{name}"

    def head(self, atom: Atom) -> Atom:
        """Resolve a head, whose fields may be aggregates."""
        fields = [
            replace(part, parts=(self.expression(part.parts[0]),))
            if isinstance(part, Aggregated)
            else self.expression(part)
            for part in atom.fields
        ]
        return replace(atom, name=self.relation(atom.name, atom.position), fields=tuple(fields))

    def term(self, term: Term) -> Term:
        term = rewrite_term(term, self._resolve)
        return replace(term, name=self.relation(term.name, term.position)) if isinstance(term, Atom) else term

    def expression(self, expression: Expression) -> Expression:
        return rewrite(expression, self._resolve)

    def _resolve(self, part: Expression) -> Expression:
        if isinstance(part, Symbol):
            hint = f'A variable starts with a capital, and a string has quotes: "{part.name}".'
            raise RuleError(part.position, f"{part.name} is not a value", hint)
        if isinstance(part, Aggregated):
            raise RuleError(part.position, f"the aggregate {part.kind} can only be a field of a rule's head")
        if isinstance(part, Interval):
            return Operation(part.parts, part.operator)
        if not isinstance(part, Applied):
            return part
        if part.change:
            raise RuleError(part.position, f"{part.name}#{part.change} can only be a term of a rule's body")
        if not part.name.startswith("f_"):
            return MakeFact(part.parts, self.relation(part.name, part.position))
        function = FUNCTIONS.get(part.name)
        if function is None:
            hint = did_you_mean(part.name, FUNCTIONS) or ""
            hint = f"{hint} A plugin's functions need @p2node.function, and --plugin.".strip()
            raise RuleError(part.position, f"unknown function {part.name}", hint)
        arguments = part.parts
        if not function.least_arguments <= len(arguments) <= function.most_arguments:
            least, most = function.least_arguments, function.most_arguments
            wanted = (
                f"{least}" if least == most else f"at least {least}" if len(arguments) < least else f"at most {most}"
            )
            raise RuleError(part.position, f"{part.name} takes {wanted} arguments, not {len(arguments)}")
        if part.name == "f_tuple" and isinstance(arguments[0], Constant) and isinstance(arguments[0].value, str):
            arguments = (Constant(self.relation(arguments[0].value, part.position)), *arguments[1:])
        return Call(arguments, function)
