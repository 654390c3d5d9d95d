"""Turns a parameter of any other type into one of SQLite's: as sqlite3 does, and then NumPy's and pandas' own."""

import datetime
import sqlite3
import sys
from contextlib import suppress
from typing import Any

from p2node._errors import DataError


def adapted(value: Any) -> Any:
    """What it cannot adapt comes back as it is. Raises DataError rather than change a value."""
    adapter = sqlite3.adapters.get((type(value), sqlite3.PrepareProtocol))
    # sqlite3's own adapters, for dates, are deprecated.
    if adapter is None or getattr(adapter, "__module__", None) != "sqlite3.dbapi2":
        value = sqlite3.adapt(value, sqlite3.PrepareProtocol, value)
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")  # Whoever has their values has imported them.
    if pandas and isinstance(value, (type(pandas.NaT), type(pandas.NA))):
        return None
    if numpy and isinstance(value, (numpy.generic, numpy.ndarray)):
        return _from_numpy(numpy, value)
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    with suppress(TypeError, ValueError, NotImplementedError):
        view = memoryview(value)
        return view.tobytes() if view.ndim else view.tolist()
    return value


def _from_numpy(numpy: Any, value: Any) -> Any:
    kind = value.dtype.kind
    if value.ndim:  # A blob, as in sqlite3, unless that would lose a unit or a mask, or hold pointers.
        is_plain = kind not in "mM" and not value.dtype.hasobject and not numpy.ma.is_masked(value)
        return value.tobytes() if is_plain else value
    if isinstance(value, numpy.ndarray):
        return None if numpy.ma.is_masked(value) else adapted(value[()])
    if kind in "fmM" and numpy.isnan(value):
        return None
    if kind == "M":
        return _time_text(numpy, value)
    if kind == "f":
        if float(value) != value:
            raise DataError(f"a REAL cannot hold {value!r} exactly; round it with float()")
        return float(value)
    if kind in "SU":  # They are bytes and str already, and `item` would drop their last NULs.
        return value
    return value.item() if kind in "biuV" and not value.dtype.names else value


def _time_text(numpy: Any, value: Any) -> str:
    """As for a date, a datetime or a pandas.Timestamp, so that equal times are equal texts whatever their unit."""
    day, _, time = str(numpy.datetime_as_string(value)).partition("T")
    if len(day.partition("-")[0]) != 4 or day.startswith("0000"):
        raise DataError(f"the time {value} is outside the years 1 to 9999")
    day += "-01-01"[len(day) - 4 :]
    if not time:
        return day
    clock, _, fraction = time.partition(".")
    clock += ":00:00"[len(clock) - 2 :]
    if not (digits := fraction.rstrip("0")):
        return f"{day} {clock}"
    return f"{day} {clock}.{(digits + '0' * (-len(digits) % 3)).ljust(6, '0')}"
