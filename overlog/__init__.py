"""The rule language: from text to a program of element strands.

The passes, in order: preprocess, parse, modules, schema, declarations (with names and typecheck for each rule), check,
folds, localize, provenance, stratify, plan. Properties become the views of a second program.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from overlog.compiler import compile_sources
    from overlog.errors import RuleError
    from overlog.literals import parse_tuple, tuple_variables
    from overlog.preprocess import bundle
    from overlog.sources import Source

# Imported on first use, so that a client command which only reads a tuple starts fast.
_HOMES = {
    "RuleError": "errors",
    "Source": "sources",
    "bundle": "preprocess",
    "compile_sources": "compiler",
    "parse_tuple": "literals",
    "tuple_variables": "literals",
}

__all__ = ["RuleError", "Source", "bundle", "compile_sources", "parse_tuple", "tuple_variables"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'overlog' has no attribute {name!r}")
    return getattr(import_module(f"overlog.{_HOMES[name]}"), name)
