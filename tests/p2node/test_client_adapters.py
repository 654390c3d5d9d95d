"""NumPy's and pandas' values as parameters: each is stored as what it means, or refused."""

import datetime
import sqlite3

import numpy as np
import pandas as pd
import pytest

import p2node


@pytest.fixture(scope="module")
def echo():
    sim = p2node.Simulation()
    sim.add("a")
    db = sim.connect("a")
    return lambda value: db.execute("SELECT ?", (value,)).fetchone()[0]


def test_whatever_is_missing_is_null(echo):
    missing = [pd.NaT, pd.NA, np.ma.masked, np.ma.array(1, mask=True), np.array(np.datetime64("NaT", "s"))]
    missing += [kind("NaT", unit) for kind in (np.datetime64, np.timedelta64) for unit in ("D", "ns")]
    missing += [kind("nan") for kind in (np.float16, np.float32, np.float64, np.longdouble)]
    assert [echo(value) for value in missing] == [None] * len(missing)


@pytest.mark.parametrize("unit", ["Y", "M", "W", "D", "h", "m", "s", "10s", "ms", "us", "ns"])
@pytest.mark.parametrize("text", ["2024-02-29T13:14:15.120", "1969-12-31T23:59:59.000007", "2001-01-01T00:00:00"])
def test_a_time_has_the_same_text_in_every_unit(echo, unit, text):
    value = np.datetime64(text).astype(f"datetime64[{unit}]")
    plain = value.astype("datetime64[us]").item() if unit == "ns" else value.item()
    assert isinstance(plain, datetime.date) and echo(value) == echo(plain) == str(plain)


def test_no_digit_of_a_time_is_lost(echo):
    for text in "2024-02-29 13:14:15.123456789", "1969-12-31 23:59:59.000000010":
        assert echo(np.datetime64(text)) == echo(pd.Timestamp(text)) == text
    assert echo(np.datetime64(1, "as")) == "1970-01-01 00:00:00.000000000000000001"
    assert echo(np.datetime64("0001-01-01")) == "0001-01-01"
    assert echo(pd.Timestamp("2024-01-01 12:00+02:00")) == "2024-01-01 12:00:00+02:00"


def test_other_scalars_keep_their_values(echo):
    given = [np.True_, np.int8(-3), np.uint64(2**63 - 1), np.float16(0.5), np.longdouble(1.5), np.float32("inf")]
    given += [np.str_("é\0"), np.bytes_(b"a\0"), np.void(b"\1"), np.array(7), np.array([1, 2], "u1")]
    expected = [1, -3, 2**63 - 1, 0.5, 1.5, float("inf"), "é\0", b"a\0", b"\1", 7, b"\1\2"]
    assert repr([echo(value) for value in given]) == repr(expected)


def test_what_has_no_exact_form_is_refused(echo):
    durations = [np.timedelta64(5, "ns"), np.timedelta64(1, "D"), pd.Timedelta(1), datetime.timedelta(1)]
    arrays = [np.array([None]), np.array(["2024"], "M8[Y]"), np.ma.array([1], mask=True), np.zeros(1, "i4,i4")[0]]
    for value in [*durations, *arrays, np.complex64(1j)]:
        with pytest.raises(p2node.ProgrammingError, match=r"parameter 1: type .* is not supported"):
            echo(value)
    inexact = [np.longdouble(1) / 3] * (np.finfo(np.longdouble).nmant > 52)
    for value in [np.datetime64("10000-01-01"), np.datetime64("-100-01-01"), np.uint64(2**63), *inexact]:
        with pytest.raises(p2node.DataError):
            echo(value)


def test_a_registered_adapter_comes_first(echo, monkeypatch):
    monkeypatch.setitem(sqlite3.adapters, (np.timedelta64, sqlite3.PrepareProtocol), lambda value: value.astype(int))
    monkeypatch.setitem(sqlite3.adapters, (type(pd.NaT), sqlite3.PrepareProtocol), lambda value: "never")
    assert (echo(np.timedelta64(5, "s")), echo(pd.NaT)) == (5, "never")
