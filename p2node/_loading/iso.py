"""Spans of time as ISO 8601 text."""

from decimal import Decimal


def duration(ticks: int, digits: int) -> str:
    """A second has 10 to the power of `digits` ticks."""
    return f"{'-' * (ticks < 0)}PT{seconds(abs(ticks), digits)}S"


def seconds(ticks: int, digits: int) -> str:
    return f"{Decimal(ticks).scaleb(-digits).normalize():f}"
