"""The built-in functions."""

import hashlib
from collections.abc import Callable
from random import Random
from typing import Protocol, TypeVar

import mmh3

from elements import aggregates
from elements.codec import encode
from elements.operators import bounded, number
from elements.registry import add_function
from elements.values import ID, Fact, Row, Value, brief, show

_Callable = TypeVar("_Callable", bound=Callable[..., Value])
_MAX_RANGE = 10_000_000


class _Node(Protocol):
    now: float
    clock_offset_s: float
    random: Random


def _builtin(call: _Callable) -> _Callable:
    add_function(call)
    return call


def _growing(call: _Callable) -> _Callable:
    add_function(call, grows=True)
    return call


def as_list(value: Value) -> Row:
    if type(value) is not tuple:
        raise TypeError(f"{brief(value)} is not a list")
    return value


def _as_fact(value: Value) -> Fact:
    if type(value) is not Fact:
        raise TypeError(f"{brief(value)} is not a tuple")
    return value


def _canonical(value: Value) -> Value:
    """One representative for values that are equal, so that they hash alike."""
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, tuple):
        return tuple(map(_canonical, value))
    if isinstance(value, Fact):
        return Fact(value.name, _canonical(value.fields))
    return value


def f_now(node: _Node) -> float:
    return node.now


def f_systemTime(node: _Node) -> float:
    return node.now + node.clock_offset_s


def f_rand(node: _Node) -> int:
    return node.random.getrandbits(63)


def f_coinFlip(node: _Node, chance: Value) -> bool:
    return bool(node.random.random() < number(chance))


add_function(f_now, reads_node=True)
add_function(f_systemTime, reads_node=True)
add_function(f_rand, reads_node=True, random=True)
add_function(f_coinFlip, reads_node=True, random=True)


@_builtin
def f_sha1(value: Value) -> ID:
    data = value if isinstance(value, bytes) else f_tostr(_canonical(value)).encode(errors="surrogatepass")
    return ID(int.from_bytes(hashlib.sha1(data).digest()))


@_builtin
def f_hash(value: Value) -> ID:
    data = encode(_canonical(value))
    return ID(int.from_bytes(mmh3.hash_bytes(data, 0) + mmh3.hash_bytes(data, 1)[:4]))


_NOTHING = object()


@_growing
def f_append(first: Value, item: Value = _NOTHING) -> Row:
    return (first,) if item is _NOTHING else (*as_list(first), item)


@_growing
def f_concat(first: Value, second: Value) -> Value:
    if type(first) is not type(second) or type(first) not in (tuple, str, bytes):
        raise TypeError(f"cannot concatenate {brief(first)} and {brief(second)}")
    return bounded(first + second)


@_builtin
def f_member(items: Value, item: Value) -> bool:
    return item in as_list(items)


@_growing
def f_cons(item: Value, items: Value) -> Row:
    return (item, *as_list(items))


@_builtin
def f_car(items: Value) -> Value:
    if not as_list(items):
        raise ValueError("the list is empty")
    return items[0]


@_builtin
def f_cdr(items: Value) -> Row:
    return as_list(items)[1:]


@_builtin
def f_size(value: Value) -> int:
    if type(value) in (str, bytes):
        return len(value)
    return len(value.fields if type(value) is Fact else as_list(value))


@_builtin
def f_min(first: Value, *others: Value) -> Value:
    return aggregates.least(aggregates.known((first, *others) if others else as_list(first)))


@_builtin
def f_max(first: Value, *others: Value) -> Value:
    return aggregates.greatest(aggregates.known((first, *others) if others else as_list(first)))


@_growing
def f_tostr(value: Value) -> str:
    return value if isinstance(value, str) else str(bounded(show(value)))


@_builtin
def f_toid(value: Value) -> ID:
    if not isinstance(value, int):
        raise TypeError(f"{brief(value)} is not an ID or an integer; f_sha1 makes an ID of any value")
    return ID(value)


@_builtin
def f_strfind(needle: Value, text: Value) -> int:
    if type(needle) is not str or type(text) is not str:
        raise TypeError(f"cannot look for {brief(needle)} in {brief(text)}")
    return text.find(needle)


@_builtin
def f_slice(items: Value, start: Value, end: Value) -> Value:
    return (items if type(items) in (str, bytes) else as_list(items))[start:end]


@_builtin
def f_tuple(name: Value, fields: Value) -> Fact:
    if type(name) is not str:
        raise TypeError(f"{brief(name)} is not a name")
    return Fact(name, as_list(fields))


@_builtin
def f_name(value: Value) -> str:
    return _as_fact(value).name


@_builtin
def f_fields(value: Value) -> Row:
    return _as_fact(value).fields


@_growing
def f_range(start: Value, end: Value) -> Row:
    if number(end) - number(start) > _MAX_RANGE:
        raise OverflowError(f"a range is over the limit of {_MAX_RANGE} items")
    return tuple(range(start, end))


@_growing
def f_union(*lists: Value) -> Row:
    return aggregates.ordered(dict.fromkeys([item for items in lists for item in as_list(items)]))


@_builtin
def f_without(items: Value, unwanted: Value) -> Row:
    dropped = frozenset(as_list(unwanted))
    return tuple([item for item in as_list(items) if item not in dropped])


@_growing
def f_flatten(lists: Value) -> Row:
    return tuple([item for items in as_list(lists) for item in as_list(items)])


@_builtin
def f_type(value: Value) -> str:
    return _TYPE_NAMES[type(value)]


_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "float",
    ID: "id",
    str: "string",
    bytes: "bytes",
    tuple: "list",
    Fact: "tuple",
}
