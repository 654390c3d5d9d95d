"""Bugs to plant in the rules, from the BUGS of every file here.

Each is a name for three texts: what is right, which must occur once in the rules, what is planted instead, and the
invariant or property that must catch it.
"""

from importlib import import_module
from pkgutil import iter_modules

BUGS = {
    name: bug for _, file, _ in iter_modules(__path__) for name, bug in import_module(f"{__name__}.{file}").BUGS.items()
}
