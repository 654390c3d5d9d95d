"""The one door through which Python reaches rules, for the bundled code and for plugins alike."""

import inspect
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from elements.errors import Error
from elements.values import Value, to_value

_Callable = TypeVar("_Callable", bound=Callable[..., Any])
_BUNDLED_PACKAGES = ("elements", "chord", "dbops")


@dataclass(frozen=True)
class Function:
    name: str
    call: Callable[..., Value]
    least_arguments: int
    most_arguments: float
    reads_node: bool = False  # It takes the runtime first, so it gives different results for the same arguments.
    random: bool = False
    grows: bool = False  # Its result is longer than its arguments, which counts against the step's limit.


FUNCTIONS: dict[str, Function] = {}
ELEMENTS: dict[str, Callable[..., Any]] = {}
TRUSTED_ELEMENTS: set[Callable[..., Any]] = set()
_PLUGIN_MODULES: set[str] = set()


def is_bundled(thing: Callable[..., Any]) -> bool:
    return thing.__module__.partition(".")[0] in _BUNDLED_PACKAGES


def place_in_plugin(error: Exception) -> str | None:
    """The last line of a plugin that the error passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") in _PLUGIN_MODULES:
            return f"{frame.f_code.co_filename.rpartition('/')[2]}:{line}"
    return None


def _admit(name: str, thing: Callable[..., Any], taken_by: Callable[..., Any] | None) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise Error(f"rules cannot spell the name {name}")
    if taken_by and is_bundled(taken_by) and not is_bundled(thing):
        raise Error(f"{name} is built in; give the plugin's another name")
    if not is_bundled(thing):
        _PLUGIN_MODULES.add(thing.__module__)


def add_function(
    call: Callable[..., Value], *, reads_node: bool = False, random: bool = False, grows: bool = False
) -> None:
    """Register a function that is trusted to return values."""
    name = call.__name__ if call.__name__.startswith("f_") else "f_" + call.__name__
    _admit(name, call, FUNCTIONS[name].call if name in FUNCTIONS else None)
    parameters = list(inspect.signature(call).parameters.values())[reads_node:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    most = float("inf") if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
    least = sum(p.default is p.empty for p in positional)
    FUNCTIONS[name] = Function(name, call, least, most, reads_node, random, grows)


def function(call: _Callable) -> _Callable:
    """Let rules call this function, as `f_name`. Its result must depend on its arguments alone."""

    @wraps(call)
    def checked(*arguments: Value) -> Value:
        return to_value(call(*arguments))

    add_function(checked)
    return call


def element(definition: _Callable) -> _Callable:
    """Let rules use this element in `stage("Name", in, out)`.

    It is a function of `(context, event)`, or a class built from `(context)` and called with `(event)`.
    Either returns or yields its output tuples.
    """
    _admit(definition.__name__, definition, ELEMENTS.get(definition.__name__))
    ELEMENTS[definition.__name__] = definition
    return definition


def trusted_element(definition: _Callable) -> _Callable:
    """A bundled element whose fields are values throughout, with no Python list, so that nothing need convert them."""
    TRUSTED_ELEMENTS.add(definition)
    return element(definition)
