"""`text REGEXP pattern`, in Python's syntax.

`re` holds the interpreter's lock until it is done, which may be never. The package `regex` lets go of it, and gives up.
"""

from functools import lru_cache
from importlib import import_module
from typing import Any

_PATIENCE_S, _CHARACTERS_PER_S = 2.0, 1_000_000
_MOST_PARTS = 100_000


def regexp(pattern: Any, value: Any) -> bool | None:
    if pattern is None or value is None:
        return None
    text = _as_text(value)
    patience_s = _PATIENCE_S + len(text) / _CHARACTERS_PER_S
    try:
        return _compiled(_as_text(pattern)).search(text, concurrent=True, timeout=patience_s) is not None
    except TimeoutError:
        raise TimeoutError(f"the pattern needs more than the limit of {patience_s:.0f} s for one value") from None


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


@lru_cache(maxsize=32)
def _compiled(pattern: str) -> Any:
    """`regex` writes out each repetition, so a short pattern could take all memory."""
    if len(pattern) > _MOST_PARTS or _parts(import_module("re._parser").parse(pattern)) > _MOST_PARTS:
        raise ValueError(f"the pattern is over the limit of {_MOST_PARTS:,} parts, with its repetitions written out")
    return import_module("regex").compile(pattern, cache_pattern=False)


def _parts(tree: Any) -> int:
    match getattr(tree, "data", tree):
        case (operator, (int(least), _, repeated)) if str(operator).endswith("REPEAT"):
            return (least + 1) * _parts(repeated)
        case list(items):
            return len(items) + sum(map(_parts, items))
        case tuple(items):
            return sum(map(_parts, items))
    return 0
