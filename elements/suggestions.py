"""Guesses which name was meant."""

import difflib
from collections.abc import Iterable


def similar(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_lowercase = {other.lower(): other for other in known if other != name}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, 1, cutoff)
    return by_lowercase[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    match = similar(name, known, cutoff)
    return match and f"Did you mean {match}?"
