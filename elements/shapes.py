"""Declared types. The compiler checks rules against them, and a node checks the tuples of clients."""

from __future__ import annotations

from dataclasses import dataclass, field

from elements.suggestions import did_you_mean
from elements.values import ID, Fact, Value, brief


@dataclass(eq=False)
class Shape:
    """A type. Null belongs to every one."""

    name: str
    base: str  # The built-in type that its values have at run time.
    fields: dict[str, Shape] = field(default_factory=dict, repr=False)  # Of a record, or of a declared tuple.
    item: Shape | None = None  # Of a list.
    members: tuple[str, ...] = ()  # Of an enum.

    def __str__(self) -> str:
        return self.name.rpartition("::")[2]

    def misfit(self, value: Value) -> str | None:
        """Why the value is not of this type, if it is not."""
        if value is None or self.base == "any":
            return None
        parts = value.fields if type(value) is Fact else value
        if type(value) not in _CLASSES[self.base] or (self.fields and len(parts) != len(self.fields)):
            return f"{brief(value)} is not of type {self}"
        if self.fields and type(value) is Fact and value.name != self.name:
            return f"{brief(value)} is not of type {self}"
        if self.members and value not in self.members:
            hint = did_you_mean(value[:100], self.members) or f"It has {', '.join(self.members)}."
            return f"{brief(value)} is not a member of {self}. {hint}"
        if self.item:
            return next(filter(None, map(self.item.misfit, value)), None)
        return self.misfit_of_fields(parts) if self.fields else None

    def misfit_of_fields(self, values: tuple[Value, ...]) -> str | None:
        for (name, shape), value in zip(self.fields.items(), values, strict=True):
            if problem := shape.misfit(value):
                return f"in {self}.{name}, {problem}"
        return None


_CLASSES: dict[str, tuple[type, ...]] = {
    "any": (),
    "boolean": (bool,),
    "integer": (int,),
    "float": (float, int),
    "id": (ID, int),
    "number": (int, float, ID),
    "string": (str,),
    "bytes": (bytes,),
    "list": (tuple,),
    "tuple": (Fact,),
}
BUILT_IN = {name: Shape(name, name) for name in _CLASSES}
ANY = BUILT_IN["any"]


def list_of(item: Shape) -> Shape:
    return BUILT_IN["list"] if item is ANY else Shape(f"[{item}]", "list", item=item)


def may_agree(one: Shape, other: Shape) -> bool:
    """Whether one value can be meant as both. Two records, or two enums without a common member, never are."""
    if one is other or ANY in (one, other):
        return True
    if not set(_CLASSES[one.base]) & set(_CLASSES[other.base]) or (one.fields and other.fields):
        return False
    if one.members and other.members:
        return bool(set(one.members) & set(other.members))
    return may_agree(one.item or ANY, other.item or ANY)
