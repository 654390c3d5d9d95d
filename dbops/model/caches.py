"""A cache counts its entries and not their bytes, so it must not keep a user's long text or value."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

MAX_CACHED, MAX_CACHED_CHARACTERS = 512, 16_000

_Function = TypeVar("_Function", bound=Callable[..., Any])


def cache_if_short(entries: int = MAX_CACHED) -> Callable[[_Function], _Function]:
    """Like `lru_cache`, but a call with a long text or blob is not remembered."""

    def decorate(function: _Function) -> _Function:
        cached = lru_cache(entries)(function)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            for each in arguments:
                if isinstance(each, (str, bytes)) and len(each) > MAX_CACHED_CHARACTERS:
                    return function(*arguments)
            return cached(*arguments)

        return cast(_Function, call)

    return decorate
