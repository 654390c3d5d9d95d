"""Decides what each name means: a module's own relation, a public one, a function, a record or a tuple value."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import elements.functions  # noqa: F401  (It registers the built-in functions.)
from elements.expressions import Call, Constant, Expression, MakeFact, Operation, Variable
from elements.registry import FUNCTIONS
from elements.shapes import ANY, BUILT_IN, Shape, list_of
from elements.suggestions import did_you_mean
from overlog.errors import File, Position, RuleError
from overlog.syntax import (
    Aggregated,
    Applied,
    Atom,
    Declaration,
    FieldDeclaration,
    Fold,
    Interval,
    Label,
    MakeRecord,
    Statement,
    Symbol,
    Term,
    rewrite,
    rewrite_term,
)
from overlog.tokens import Token

SYSTEM_HEADS = {"sys::emit": 2, "sys::after": 4, "sys::ready": 1, "sys::stop": 1, "sys::fail": 2}
SYSTEM_EVENTS = {"sys::linkReset": 2, "sys::linkBusy": 2, "sys::clientGone": 2}


def _mentioned(statement: Statement) -> Iterable[str]:
    return (token.text for token in statement.tokens if token.kind == "NAME" and token is not statement.tokens[0])


def _symbols(statement: Statement) -> list[str]:
    return [part.name for part in statement.head.parts if isinstance(part, Symbol)]


def no_such_field(shape: Shape, name: str, position: Position) -> RuleError:
    hint = did_you_mean(name, shape.fields, 0.6) or f"Its fields are {', '.join(shape.fields)}."
    return RuleError(position, f"{shape} has no field {name}", hint)


def left_out(variable: str) -> str | None:
    """The complaint, if this wildcard stands for a field that `name{...}` does not give."""
    shape, _, name = variable.rpartition("#")[2].partition(".")
    return f"{shape} needs its field {name}: only a pattern may leave fields out" if name else None


def _outline(declaration: Declaration) -> object:
    fields = [(field.name.text, field.is_location) for field in declaration.fields]
    return declaration.kind, fields, [member.text for member in declaration.members]


def _refuse_repeats(names: Iterable[Token]) -> None:
    seen: set[str] = set()
    for name in names:
        if name.text in seen:
            raise RuleError(name.position, f"{name.text} is named twice")
        seen.add(name.text)


@dataclass(frozen=True)
class _Declared:
    declaration: Declaration
    shape: Shape
    only_in: str | None  # The part of a module that keeps it to itself.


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
        self._wildcards = count()
        self._tuples: dict[str, _Declared] = {}  # Tables, events and tuples.
        self._types: dict[str, _Declared] = {}  # Records and enums.
        self._declare([statement.declaration for statement in statements if statement.declaration])

    @property
    def has_declarations(self) -> bool:
        return bool(self._tuples or self._types)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the tables, events and tuples."""
        return {name: declared.shape for name, declared in self._tuples.items()}

    @property
    def types(self) -> dict[str, Shape]:
        """The records and enums."""
        return {name: declared.shape for name, declared in self._types.items()}

    def _declare(self, declarations: Sequence[Declaration]) -> None:
        for each in declarations:
            short, position = each.name.text, each.name.position
            is_type = each.kind in ("record", "enum")
            if "::" in short or short == "periodic" or short.startswith("f_") or (is_type and short in BUILT_IN):
                raise RuleError(position, f"{short} cannot be declared: the name is built in, or another module's")
            _refuse_repeats([*each.members, *(field.name for field in each.fields)])
            name, part = self._qualified(short, position.file), self._part.get(position.file)
            shape = Shape(name, {"record": "list", "enum": "string"}.get(each.kind, "tuple"))
            shape.location = each.location
            shape.members = tuple([member.text for member in each.members])
            declared = _Declared(each, shape, part if "::" in name and (part, short) not in self._shared else None)
            first = (self._types if is_type else self._tuples).setdefault(name, declared)
            # Two modules that meet in a public relation may each say what it is.
            if first is not declared and ("::" in name or _outline(first.declaration) != _outline(each)):
                raise RuleError(position, f"{short} is declared already, at {first.declaration.name.position}")
        for declared in (*self._types.values(), *self._tuples.values()):
            declared.shape.fields.update({field.name.text: self._type(field) for field in declared.declaration.fields})

    def _type(self, field: FieldDeclaration) -> Shape:
        if field.type_name is None:
            return ANY
        short, position = field.type_name.text, field.type_name.position
        name = self._qualified(short, position.file)
        if short in BUILT_IN:
            shape = BUILT_IN[short]
        elif declared := self._types.get(name) or self._tuples.get(name):
            shape = self._reached(declared, position).shape
        else:
            known = [*BUILT_IN, *(str(each.shape) for each in self._seen(self._types, position.file))]
            hint = did_you_mean(short, known, 0.55) or f"There are {', '.join(known)}."
            raise RuleError(position, f"unknown type {short}", hint)
        for _ in range(field.depth):
            shape = list_of(shape)
        return shape

    def _qualified(self, name: str, file: File) -> str:
        module = self.module(file)
        return name if module is None or name in self._public[module] else f"{module}::{name}"

    def _is_seen(self, declared: _Declared, file: File) -> bool:
        return declared.only_in is None or declared.only_in == self._part.get(file)

    def _seen(self, space: dict[str, _Declared], file: File) -> Iterator[_Declared]:
        for name, declared in space.items():
            if self._is_seen(declared, file) and self._qualified(declared.declaration.name.text, file) == name:
                yield declared

    def _reached(self, declared: _Declared, position: Position) -> _Declared:
        if not self._is_seen(declared, position.file):
            hint = f"It is declared at {declared.declaration.name.position}, and that part can export it."
            raise RuleError(position, f"{declared.shape} is private to {declared.only_in}", hint)
        return declared

    def tuple_shape(self, name: str, file: File) -> Shape | None:
        declared = self._tuples.get(name)
        return declared.shape if declared and self._is_seen(declared, file) else None

    def records(self, file: File) -> list[Shape]:
        return [declared.shape for declared in self._seen(self._types, file) if declared.shape.fields]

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

    def relation(self, name: str, position: Position) -> str:
        if name in SYSTEM_HEADS or name in SYSTEM_EVENTS or name == "periodic":
            return name
        if name.startswith("sys::"):
            raise RuleError(position, f"unknown relation {name}", did_you_mean(name, [*SYSTEM_HEADS, *SYSTEM_EVENTS]))
        if "::" in name:
            raise RuleError(position, f"{name} is private to its module", "The module can export it.")
        name = self._qualified(name, position.file)
        if name in self._tuples:
            self._reached(self._tuples[name], position)
        return name

    def _in_order(
        self, declared: _Declared, labels: Sequence[Label], parts: Sequence[Expression], position: Position
    ) -> tuple[Expression, ...]:
        """The fields of `name{...}` by position, with a wildcard for each that is left out."""
        shape, location = declared.shape, declared.declaration.location
        given: dict[str, Expression] = {}
        for label, part in zip(labels, parts, strict=True):
            if label is None and location is None:
                raise RuleError(position, f"the {declared.declaration.kind} {shape} has no location")
            name, where = (label.text, label.position) if label else (list(shape.fields)[location or 0], position)
            if name not in shape.fields:
                raise no_such_field(shape, name, where)
            if name in given:
                raise RuleError(where, f"the field {name} of {shape} is given twice")
            given[name] = part
        return tuple(
            [given.get(name) or Variable(f"_#{next(self._wildcards)}#{shape}.{name}") for name in shape.fields]
        )

    def _undeclared(self, short: str, position: Position) -> RuleError:
        if hidden := self._types.get(self._qualified(short, position.file)):
            self._reached(hidden, position)
        known = [str(each.shape) for space in (self._tuples, self._types) for each in self._seen(space, position.file)]
        hint = (
            did_you_mean(short, known) or "Declare it with table, event, tuple or record, or give its fields in order."
        )
        return RuleError(position, f"the fields of {short} have no names", hint)

    def _atom(self, atom: Atom) -> Atom:
        name = self.relation(atom.name, atom.position)
        declared = self._tuples.get(name)
        if declared and declared.declaration.kind == "tuple":
            hint = f"It is declared at {declared.declaration.name.position}. An event needs `event` and a location."
            raise RuleError(atom.position, f"{atom.name} is only a tuple value", hint)
        if atom.labels is None:
            return replace(atom, name=name)
        if declared is None:
            raise self._undeclared(atom.name, atom.position)
        fields = self._in_order(declared, atom.labels, atom.fields, atom.position)
        location = None if atom.location is None else declared.declaration.location
        return replace(atom, name=name, fields=fields, location=location, labels=None)

    def _value(self, value: Applied) -> Expression:
        """A record or a tuple. An unmarked tuple that only shares its name with a relation is not bound by that."""
        file, parts = value.position.file, value.parts
        is_plain = value.labels is None and not value.marks and "::" not in value.name and value.name != "periodic"
        name = self._qualified(value.name, file)
        declared = self._types.get(name)
        if not declared or declared.shape.members or value.marks or not self._is_seen(declared, file):
            name = name if is_plain else self.relation(value.name, value.position)
            declared = self._tuples.get(name)
            if declared and is_plain and (declared.declaration.kind != "tuple" or not self._is_seen(declared, file)):
                declared = None
        if value.labels is not None:
            if declared is None:
                raise self._undeclared(value.name, value.position)
            parts = self._in_order(declared, value.labels, parts, value.position)
        elif declared and len(parts) != len(declared.shape.fields):
            message = f"{value.name} has {len(parts)} fields here, but {len(declared.shape.fields)}"
            raise RuleError(value.position, f"{message} at {declared.declaration.name.position}")
        if declared and declared.declaration.kind == "record":
            return MakeRecord(parts, declared.shape)
        return MakeFact(parts, name)

    def _member(self, symbol: Symbol) -> Constant:
        members = [member for each in self._seen(self._types, symbol.position.file) for member in each.shape.members]
        if symbol.name in members:
            return Constant(symbol.name)
        hint = f'A variable starts with a capital, and a string has quotes: "{symbol.name}".'
        if hidden := next((each for each in self._types.values() if symbol.name in each.shape.members), None):
            hint = f"It is a member of {hidden.shape}, which is not exported. {hint}"
        raise RuleError(symbol.position, f"{symbol.name} is not a value", did_you_mean(symbol.name, members) or hint)

    def head(self, atom: Atom) -> Atom:
        """Resolve a head, whose fields may be aggregates."""
        fields = [
            replace(part, parts=(self.expression(part.parts[0]),))
            if isinstance(part, Aggregated)
            else self.expression(part)
            for part in atom.fields
        ]
        return self._atom(replace(atom, fields=tuple(fields)))

    def term(self, term: Term) -> Term:
        if isinstance(term, Fold):
            pattern, argument = self.expression(term.pattern), self.expression(term.argument)
            return replace(term, pattern=pattern, argument=argument, body=tuple(map(self.term, term.body)))
        term = rewrite_term(term, self._resolve)
        return self._atom(term) if isinstance(term, Atom) else term

    def expression(self, expression: Expression) -> Expression:
        return rewrite(expression, self._resolve)

    def _resolve(self, part: Expression) -> Expression:
        if isinstance(part, Symbol):
            return self._member(part)
        if isinstance(part, Aggregated):
            hint = f"In a body, write X := {part.kind}<...> of (...)."
            raise RuleError(part.position, f"the aggregate {part.kind} can only be a field of a rule's head", hint)
        if isinstance(part, Interval):
            return Operation(part.parts, part.operator)
        if not isinstance(part, Applied):
            return part
        if part.change:
            raise RuleError(part.position, f"{part.name}#{part.change} can only be a term of a rule's body")
        if not part.name.startswith("f_") or part.labels is not None:
            return self._value(part)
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
