"""A result that lacks a member's rows raises a Python warning, since pandas and the like never show `messages`."""

import re
import sys
import warnings
from types import FrameType

from p2node._client.statement import Statement
from p2node._errors import Warning

# Python would show only the first from each line, and later results would look whole. Any filter of the user's wins.
warnings.filterwarnings("always", category=Warning, append=True)


def warn_of_missed(statement: Statement) -> None:
    """Once for each member, in the name of the code that called the client."""
    texts, statement.unwarned = statement.unwarned, ()
    for text in texts:
        level, frame = 1, sys._getframe()
        while frame.f_back and _is_clients(frame):
            level, frame = level + 1, frame.f_back
        warnings.warn(text, Warning, stacklevel=level)


def leave_to(module: str) -> None:
    """This module of p2node reports `messages` by itself, so a warning would say it twice."""
    warnings.filterwarnings("ignore", category=Warning, module=re.escape(module) + "$")


def _is_clients(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("p2node._client.")
