"""Declared types. The compiler checks rules against them, a node checks its clients, and tools show the names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from elements.suggestions import did_you_mean
from elements.values import ID, Fact, Record, Row, Value, brief, show


@dataclass(eq=False)
class Shape:
    """A type. Null belongs to every one."""

    name: str
    base: str  # The built-in type that its values have at run time.
    fields: dict[str, Shape] = field(default_factory=dict, repr=False)  # Of a record, or of a declared tuple.
    item: Shape | None = None  # Of a list.
    members: tuple[str, ...] = ()  # Of an enum.
    location: int | None = None  # Of a table or an event.

    def __str__(self) -> str:
        return self.name.rpartition("::")[2]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "named"}

    def __call__(self, *values: Value, **by_name: Value) -> Any:
        """Build a record or a tuple, from its first fields in order and the others by name."""
        rest = list(self.fields)[len(values) :]
        if len(values) > len(self.fields) or set(by_name) != set(rest):
            unknown = next((name for name in by_name if name not in self.fields), "")
            hint = did_you_mean(unknown, self.fields) or ""
            raise TypeError(f"{self} needs each of its fields once: {', '.join(self.fields)}. {hint}".rstrip())
        values += tuple([by_name[name] for name in rest])
        return self.named(values) if self.base == "list" else self.named(self.name, values)

    @cached_property
    def named(self) -> type[Any]:
        """The kind of Record or Fact that has these fields as attributes."""
        is_record = self.base == "list"

        def read(place: int, shape: Shape, whole: Any) -> Value:
            return shape.with_names((whole if is_record else whole.fields)[place])

        def plain(whole: Any) -> tuple[Any, ...]:
            return (tuple, (tuple(whole),)) if is_record else (Fact, (whole.name, whole.fields))

        getters = {name: property(partial(read, n, shape)) for n, (name, shape) in enumerate(self.fields.items())}
        return type(str(self), (Record if is_record else Fact,), {"__slots__": (), "__reduce__": plain, **getters})

    @cached_property
    def _typed_fields(self) -> list[tuple[int, str, Shape]]:
        return [(place, name, shape) for place, (name, shape) in enumerate(self.fields.items()) if shape.base != "any"]

    def describes(self, value: Value) -> bool:
        """Whether the value has the outline of this record or tuple."""
        if self.base == "tuple":
            return isinstance(value, Fact) and value.name == self.name and len(value.fields) == len(self.fields)
        return isinstance(value, tuple) and len(value) == len(self.fields)

    def with_names(self, value: Value) -> Value:
        if self.fields and self.describes(value):
            return self.named(value) if self.base == "list" else self.named(value.name, value.fields)
        return tuple(map(self.item.with_names, value)) if self.item and type(value) is tuple else value

    def misfit(self, value: Value) -> str | None:
        """Why the value is not of this type, if it is not."""
        if value is None or self.base == "any":
            return None
        if type(value) not in _CLASSES[self.base] or (self.fields and not self.describes(value)):
            is_record = bool(self.fields) and self.base == "list"
            return f"{brief(value)} is not of type {self}" + is_record * f", the list [{', '.join(self.fields)}]"
        if self.members and value not in self.members:
            hint = did_you_mean(value[:100], self.members) or f"It has {', '.join(self.members)}."
            return f"{brief(value)} is not a member of {self}. {hint}"
        if self.item:
            return next(filter(None, map(self.item.misfit, value)), None)
        return self.misfit_of_fields(value.fields if type(value) is Fact else value) if self.fields else None

    def misfit_of_fields(self, values: tuple[Value, ...]) -> str | None:
        for place, name, shape in self._typed_fields:
            if problem := shape.misfit(values[place]):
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


def show_named(value: Value, tuples: Mapping[str, Shape], shape: Shape = ANY) -> str:
    """`show`, but with the names that the declarations give. `tuples` has the tables, events and tuples."""
    if isinstance(value, Fact):
        shape, parts = tuples.get(value.name, ANY), value.fields
    elif isinstance(value, tuple):
        parts = value
    else:
        return value if value in shape.members else show(value)
    if not shape.fields or not shape.describes(value):
        items = ", ".join([show_named(part, tuples, shape.item or ANY) for part in parts])
        return f"{show(Fact(value.name))[:-1]}{items})" if isinstance(value, Fact) else f"[{items}]"
    labels = ["@" if place == shape.location else f"{name}: " for place, name in enumerate(shape.fields)]
    texts = [show_named(part, tuples, each) for part, each in zip(parts, shape.fields.values(), strict=True)]
    return f"{shape.name if isinstance(value, Fact) else shape}{{{', '.join(map(str.__add__, labels, texts))}}}"


def show_tuple(name: str, fields: Row, tuples: Mapping[str, Shape]) -> str:
    try:
        return show_named(Fact(name, fields), tuples)
    except RecursionError:
        return f"{name}(nested too deeply to show)"


def may_agree(one: Shape, other: Shape) -> bool:
    """Whether one value can be meant as both. Two records, or two enums without a common member, never are."""
    if one is other or ANY in (one, other):
        return True
    if not set(_CLASSES[one.base]) & set(_CLASSES[other.base]) or (one.fields and other.fields):
        return False
    if one.members and other.members:
        return bool(set(one.members) & set(other.members))
    return may_agree(one.item or ANY, other.item or ANY)
