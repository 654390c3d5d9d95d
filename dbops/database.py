"""Importing this registers the elements and functions that database.olg calls, which may be in any layer."""

from importlib import import_module
from pkgutil import walk_packages

import dbops

for _module in walk_packages(dbops.__path__, "dbops."):
    import_module(_module.name)
