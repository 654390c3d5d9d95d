"""The language's operators, where they differ from Python's."""

import math
import operator
from collections.abc import Callable

from elements.codec import MAX_FRAME_BYTES, MAX_INTEGER_BITS
from elements.values import ID, ID_MASK, Fact, Value, brief

_NUMBERS = frozenset({bool, int, float, ID})
_new = int.__new__


def number(value: Value) -> Value:
    if type(value) not in _NUMBERS:
        raise TypeError(f"{brief(value)} is not a number")
    return value


def bounded(sequence: Value) -> Value:
    """A rule that doubles a string or list in a loop must fail before it takes all memory."""
    if len(sequence) > MAX_FRAME_BYTES:
        raise OverflowError(f"a value is over the limit of {MAX_FRAME_BYTES} items")
    return sequence


def _arithmetic(symbol: str, compute: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def apply(left: Value, right: Value) -> Value:
        if type(left) not in _NUMBERS or type(right) not in _NUMBERS:
            if symbol == "+" and type(left) is type(right) and type(left) in (str, bytes):
                return bounded(left + right)
            raise TypeError(f"cannot compute {brief(left)} {symbol} {brief(right)}")
        result = compute(left, right)
        if type(result) is float:
            if result != result:  # NaN equals nothing, so a view could never take such a row back.
                raise ArithmeticError(f"{brief(left)} {symbol} {brief(right)} is not a number")
            return result
        if type(left) is ID or type(right) is ID:
            return _new(ID, result & ID_MASK)
        if result.bit_length() > MAX_INTEGER_BITS:
            raise OverflowError(f"an integer is over the limit of {MAX_INTEGER_BITS} bits")
        return result

    return apply


def _divide(left: Value, right: Value) -> Value:
    if not right:
        raise ZeroDivisionError("division by zero")
    if type(left) is float or type(right) is float:
        return left / right
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def _remainder(left: Value, right: Value) -> Value:
    if right and (type(left) is float or type(right) is float):
        return math.fmod(left, right)
    return left - _divide(left, right) * right


def _shift_left(left: Value, right: Value) -> Value:
    return left << min(right, MAX_INTEGER_BITS + 1)


def _ordering(compare: Callable[[Value, Value], bool]) -> Callable[[Value, Value], bool]:
    def apply(left: Value, right: Value) -> bool:
        try:
            return compare(left, right)
        except TypeError:
            return False

    return apply


def _interval(after: Callable[[Value, Value], bool], before: Callable[[Value, Value], bool]) -> Callable[..., bool]:
    closed = after is operator.ge and before is operator.le

    def apply(value: Value, low: Value, high: Value) -> bool:
        try:
            if low < high or (closed and low == high):
                return after(value, low) and before(value, high)
            return after(value, low) or before(value, high)
        except TypeError:
            return False

    return apply


def _negate(value: Value) -> Value:
    return ID(-value) if type(value) is ID else -number(value)


def _invert(value: Value) -> Value:
    return ID(~value) if type(value) is ID else ~operator.index(number(value))


def _index(container: Value, position: Value) -> Value:
    items = container.fields if type(container) is Fact else container
    if type(items) is not tuple:
        raise TypeError(f"cannot index {brief(container)}")
    if not isinstance(position, int) or not 0 <= position < len(items):
        raise IndexError(f"{brief(container)} has no item {brief(position)}")
    return items[position]


ORDERINGS = ("<", "<=", ">", ">=")
INTERVALS = ("in()", "in(]", "in[)", "in[]")

OPERATORS: dict[str, Callable[..., Value]] = {
    "+": _arithmetic("+", operator.add),
    "-": _arithmetic("-", operator.sub),
    "*": _arithmetic("*", operator.mul),
    "/": _arithmetic("/", _divide),
    "%": _arithmetic("%", _remainder),
    "<<": _arithmetic("<<", _shift_left),
    ">>": _arithmetic(">>", operator.rshift),
    "&": _arithmetic("&", operator.and_),
    "|": _arithmetic("|", operator.or_),
    "^": _arithmetic("^", operator.xor),
    "==": operator.eq,
    "!=": operator.ne,
    "<": _ordering(operator.lt),
    "<=": _ordering(operator.le),
    ">": _ordering(operator.gt),
    ">=": _ordering(operator.ge),
    "in()": _interval(operator.gt, operator.lt),
    "in(]": _interval(operator.gt, operator.le),
    "in[)": _interval(operator.ge, operator.lt),
    "in[]": _interval(operator.ge, operator.le),
    "!": operator.not_,
    "~": _invert,
    "negate": _negate,
    "index": _index,
    "number": number,
}
