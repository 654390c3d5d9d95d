"""The constructors and type objects that PEP 249 asks of a module."""

import datetime

Date, Time, Timestamp, Binary = datetime.date, datetime.time, datetime.datetime, bytes

# A type belongs to a value, not to its column, so no cursor's description holds these.
STRING, BINARY, NUMBER, DATETIME, ROWID = "TEXT", "BLOB", "NUMERIC", "DATETIME", "ROWID"


def DateFromTicks(ticks: float) -> datetime.date:
    return Date.fromtimestamp(ticks)


def TimeFromTicks(ticks: float) -> datetime.time:
    return Timestamp.fromtimestamp(ticks).time()


def TimestampFromTicks(ticks: float) -> datetime.datetime:
    return Timestamp.fromtimestamp(ticks)
