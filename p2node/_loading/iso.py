"""Spans of time as ISO 8601 text."""

from decimal import Decimal


def duration(ticks: int, digits: int) -> str:
    """A second has 10 to the power of `digits` ticks."""
    return f"{'-' * (ticks < 0)}PT{_seconds(abs(ticks), digits)}S"


def interval(months: int, days: int, ticks: int, digits: int) -> str:
    return f"P{months}M{days}DT{_seconds(ticks, digits)}S"


def _seconds(ticks: int, digits: int) -> str:
    return f"{Decimal(ticks).scaleb(-digits).normalize():f}"
