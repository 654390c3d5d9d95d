"""The rule language: from text to a program of element strands.

The passes, in order: preprocess, parse, modules, declarations, check, localize, provenance, stratify, plan.
"""

from overlog.compiler import compile_sources
from overlog.errors import RuleError
from overlog.literals import parse_tuple, tuple_variables
from overlog.preprocess import bundle
from overlog.sources import Source

__all__ = ["RuleError", "Source", "bundle", "compile_sources", "parse_tuple", "tuple_variables"]
