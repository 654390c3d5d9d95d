"""SQL functions in Python: those of plugins, and REGEXP. Every connection of the process has them all."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar, overload

import apsw

from elements.errors import Error
from elements.state.regexp import regexp

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

# A call cannot be interrupted, and SQLite's progress handler counts it as one instruction. So this is asked before
# each call. Every thread has its own.
MUST_STOP: ContextVar[Callable[[], bool]] = ContextVar("MUST_STOP", default=lambda: False)

_ANY_NUMBER = -1
_MOST_ARGUMENTS = 1000
# The database itself may rely on any other built-in function, even as it applies a log entry.
_REPLACEABLE = re.compile(
    r"a?(cos|sin|tan)h?|atan2|ceil|ceiling|degrees|exp|floor|ln|log|log2|log10|mod|pi|pow|power|radians|sign|sqrt|trunc"
    r"|concat|concat_ws|lower|upper|regexp|soundex|median|percentile(_cont|_disc)?"
)
_SUPPLIED_LATER = ("cast", "random", "randomblob")


@contextmanager
def stopping(must_stop: Callable[[], bool]) -> Iterator[None]:
    """Within this block, a statement is interrupted if it would call a function when that is true."""
    outer = MUST_STOP.get()
    MUST_STOP.set(lambda: must_stop() or outer())
    try:
        yield
    finally:
        MUST_STOP.set(outer)


def stop_if_asked() -> None:
    if MUST_STOP.get()():
        raise apsw.InterruptError("interrupted")


class SqlFunction(NamedTuple):
    name: str  # In lower case.
    call: Callable[..., Any]  # Of an aggregate, its class.
    counts: Sequence[int]  # The numbers of arguments that it takes.
    is_deterministic: bool

    @property
    def is_aggregate(self) -> bool:
        return inspect.isclass(self.call) and hasattr(self.call, "step")

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        stop_if_asked()
        try:
            return call(*arguments)
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()
            raise apsw.SQLError(f"{self.name}() raised {cause}") from None

    def result(self, call: Callable[..., Any], *arguments: Any) -> Any:
        value = self.run(call, *arguments)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise apsw.SQLError(f"{self.name}() returned an integer of more than 64 bits")
        if value is not None and not isinstance(value, int | float | str | bytes | bytearray | memoryview):
            raise apsw.SQLError(f"{self.name}() returned a {type(value).__name__}, which is not a value of SQL")
        return value

    def install(self, connection: apsw.Connection) -> None:
        flags = apsw.SQLITE_INNOCUOUS | apsw.SQLITE_DETERMINISTIC * self.is_deterministic
        start: Any = partial(_Group, self)
        for count in self.counts:
            if not self.is_aggregate:
                connection.create_scalar_function(self.name, partial(self.result, self.call), count, flags=flags)
            elif hasattr(self.call, "inverse"):
                connection.create_window_function(self.name, start, count, flags=flags)
            else:
                connection.create_aggregate_function(self.name, start, count, flags=flags)


class _Group:
    """One use of an aggregate. As in `sqlite3`, that of no rows is NULL."""

    def __init__(self, function: SqlFunction) -> None:
        self._function = function
        self._state: Any = None

    def step(self, *arguments: Any) -> None:
        state, self._state = self._state, None  # SQLite asks for the result even after an error.
        state = self._function.run(self._function.call) if state is None else state
        self._function.run(state.step, *arguments)
        self._state = state

    def inverse(self, *arguments: Any) -> None:
        self._function.run(self._state.inverse, *arguments)

    def value(self) -> Any:
        return None if self._state is None else self._function.result(self._state.value)

    def final(self) -> Any:
        return None if self._state is None else self._function.result(self._state.finalize)


SQL_FUNCTIONS = {"regexp": SqlFunction("regexp", regexp, (2,), is_deterministic=True)}


def _install_all(connection: apsw.Connection) -> None:
    for function in list(SQL_FUNCTIONS.values()):
        function.install(connection)


apsw.connection_hooks.append(_install_all)


def plugged_in() -> tuple[str, ...]:
    """The names of those that come from plugins."""
    return tuple(sorted(name for name, function in SQL_FUNCTIONS.items() if function.call is not regexp))


@cache
def _built_in() -> frozenset[str]:
    """It is first called before any plugin's function is registered."""
    names = apsw.Connection(":memory:").execute("SELECT name FROM pragma_function_list")
    return frozenset([*(name for (name,) in names), *_SUPPLIED_LATER])


def _counts_of(call: Callable[..., Any], skipped: int) -> Sequence[int]:
    try:
        parameters = list(inspect.signature(call).parameters.values())
    except ValueError:
        return (_ANY_NUMBER,)
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return (_ANY_NUMBER,)
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return range(sum(each.default is each.empty for each in positional) - skipped, len(positional) - skipped + 1)


@overload
def sql_function(
    call: _Callable, /, *, name: str | None = None, arguments: int | None = None, deterministic: bool = True
) -> _Callable: ...
@overload
def sql_function(
    *, name: str | None = None, arguments: int | None = None, deterministic: bool = True
) -> Callable[[_Callable], _Callable]: ...
def sql_function(
    call: Any = None, /, *, name: str | None = None, arguments: int | None = None, deterministic: bool = True
) -> Any:
    """Let SQL call this function. A class with `step` and `finalize` is an aggregate, as in `sqlite3`.

    With `value` and `inverse` too, it is a window function. `name` and the number of `arguments` default to its own,
    and -1 is any number. Unless its result depends on its arguments alone, say `deterministic=False`.
    """
    if call is None:
        return partial(sql_function, name=name, arguments=arguments, deterministic=deterministic)
    if not callable(call):
        raise Error(f"sql_function takes a function or a class, not {call!r}; give a name as name=...")
    name = getattr(call, "__name__", "") if name is None else name
    if not re.fullmatch(r"[A-Za-z_]\w{0,254}", name, re.ASCII) or name.lower().startswith(("_p2_", "sqlite_")):
        raise Error(f"{name!r} cannot be the name of an SQL function; give another as name=...")
    function = SqlFunction(name.lower(), call, (), deterministic)
    if function.name in _built_in() and not _REPLACEABLE.fullmatch(function.name):
        raise Error(f"{name}() is built in, and the database relies on it; give the plugin's another name")
    if function.is_aggregate:
        wanted = ["finalize", *(["value", "inverse"] * (hasattr(call, "inverse")))]
        if lacking := [method for method in wanted if not hasattr(call, method)]:
            raise Error(f"the aggregate {name} needs a method {lacking[0]}")
    if arguments is not None and not _ANY_NUMBER <= arguments <= _MOST_ARGUMENTS:
        raise Error(f"{name}() can take from 0 to {_MOST_ARGUMENTS:,} arguments, or -1 for any number")
    own = _counts_of(call.step, 1) if function.is_aggregate else _counts_of(call, 0)
    SQL_FUNCTIONS[function.name] = function = function._replace(counts=own if arguments is None else (arguments,))
    for connection in apsw.connections():  # A simulation may be running already.
        with suppress(apsw.Error):
            function.install(connection)
    return call
