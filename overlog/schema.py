"""The declared tables, events, tuples, records and enums, and which files may use each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from elements.shapes import ANY, BUILT_IN, Shape, list_of
from elements.suggestions import did_you_mean
from overlog.errors import File, Position, RuleError
from overlog.modules import Modules
from overlog.syntax import (
    Declaration,
    FieldDeclaration,
    Statement,
)
from overlog.tokens import Token


def no_such_field(shape: Shape, name: str, position: Position) -> RuleError:
    hint = did_you_mean(name, shape.fields, 0.6) or f"Its fields are {', '.join(shape.fields)}."
    return RuleError(position, f"{shape} has no field {name}", hint)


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
class Declared:
    declaration: Declaration
    shape: Shape
    only_in: str | None  # The part of a module that keeps it to itself.


class Schema:
    def __init__(self, statements: Sequence[Statement], modules: Modules) -> None:
        self.modules = modules
        self.tuples: dict[str, Declared] = {}  # Tables, events and tuples.
        self.types: dict[str, Declared] = {}  # Records and enums.
        self._declare([statement.declaration for statement in statements if statement.declaration])

    def _declare(self, declarations: Sequence[Declaration]) -> None:
        for each in declarations:
            short, position = each.name.text, each.name.position
            is_type = each.kind in ("record", "enum")
            if "::" in short or short == "periodic" or short.startswith("f_") or (is_type and short in BUILT_IN):
                raise RuleError(position, f"{short} cannot be declared: the name is built in, or another module's")
            _refuse_repeats([*each.members, *(field.name for field in each.fields)])
            name = self.modules.qualified(short, position.file)
            shape = Shape(name, {"record": "list", "enum": "string"}.get(each.kind, "tuple"))
            shape.location = each.location
            shape.members = tuple([member.text for member in each.members])
            declared = Declared(each, shape, self.modules.keeper(short, position.file))
            first = (self.types if is_type else self.tuples).setdefault(name, declared)
            # Two modules that meet in a public relation may each say what it is.
            if first is not declared and ("::" in name or _outline(first.declaration) != _outline(each)):
                raise RuleError(position, f"{short} is declared already, at {first.declaration.name.position}")
        for declared in (*self.types.values(), *self.tuples.values()):
            declared.shape.fields.update({field.name.text: self._type(field) for field in declared.declaration.fields})

    def _type(self, field: FieldDeclaration) -> Shape:
        if field.type_name is None:
            return ANY
        short, position = field.type_name.text, field.type_name.position
        name = self.modules.qualified(short, position.file)
        if short in BUILT_IN:
            shape = BUILT_IN[short]
        elif declared := self.types.get(name) or self.tuples.get(name):
            shape = self.reached(declared, position).shape
        else:
            known = [*BUILT_IN, *(str(each.shape) for each in self.seen(self.types, position.file))]
            hint = did_you_mean(short, known, 0.55) or f"There are {', '.join(known)}."
            raise RuleError(position, f"unknown type {short}", hint)
        for _ in range(field.depth):
            shape = list_of(shape)
        return shape

    def is_seen(self, declared: Declared, file: File) -> bool:
        return declared.only_in is None or declared.only_in == self.modules.part(file)

    def seen(self, space: dict[str, Declared], file: File) -> Iterator[Declared]:
        for name, declared in space.items():
            if self.is_seen(declared, file) and self.modules.qualified(declared.declaration.name.text, file) == name:
                yield declared

    def reached(self, declared: Declared, position: Position) -> Declared:
        if not self.is_seen(declared, position.file):
            hint = f"It is declared at {declared.declaration.name.position}, and that part can export it."
            raise RuleError(position, f"{declared.shape} is private to {declared.only_in}", hint)
        return declared

    def tuple_shape(self, name: str, file: File) -> Shape | None:
        declared = self.tuples.get(name)
        return declared.shape if declared and self.is_seen(declared, file) else None

    def records(self, file: File) -> list[Shape]:
        return [declared.shape for declared in self.seen(self.types, file) if declared.shape.fields]
