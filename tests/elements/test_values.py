"""Values, their written form, their encoding and their hashes."""

import contextlib

import mmh3
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elements.codec import decode, encode
from elements.errors import CodecError
from elements.functions import f_hash
from elements.values import ID, Fact, order_key, show, to_value
from overlog import parse_tuple

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**200), 2**200),
    st.integers(0, 2**160 - 1).map(ID),
    st.floats(allow_nan=False),
    st.text(st.characters()),
    st.binary(),
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner).map(tuple) | st.builds(Fact, st.sampled_from(["a", "ping"]), st.lists(inner)),
    max_leaves=8,
)


@quick
@given(values)
def test_a_value_survives_the_codec_and_its_written_form(value):
    assert repr(decode(encode(value))) == repr(value)
    assert repr(parse_tuple(f"t({show(value)})", {}).fields) == repr((value,))
    assert show(value).isprintable()


@quick
@given(values, st.integers(0, 99), st.binary(max_size=6), st.integers(0, 3))
def test_damaged_bytes_give_a_value_or_a_codec_error(value, place, junk, cut):
    data = encode(value)
    place %= len(data)
    with contextlib.suppress(CodecError):
        decoded = decode(data[:place] + junk + data[place + cut :])
        assert repr(to_value(decoded)) == repr(decoded)


@pytest.mark.parametrize(
    "data",
    [b"", b"\xc1", b"\x01\x01", b"\x80", b"\x81\x01\x90", b"\xd4\x01\x00", b"\xdd\xff\xff\xff\xff", b"\x91" * 9999],
)
def test_bytes_that_hold_no_value(data):
    with pytest.raises(CodecError):
        decode(data)


@pytest.mark.parametrize("thing", [2**5000, {1}, object()], ids=["huge", "set", "object"])
def test_what_cannot_be_encoded(thing):
    with pytest.raises(CodecError):
        encode(thing)


@quick
@given(values, values)
def test_the_total_order_agrees_with_equality(one, other):
    assert (order_key(one) < order_key(other)) + (order_key(other) < order_key(one)) + (one == other) == 1


@pytest.mark.parametrize(
    ("value", "encoded", "expected"),
    [
        (1, b"\x01", "16fe7483905cce7a85670e43e46788771cd93b45"),
        ("tea", b"\xa3tea", "061a4549b2e374bf891556a817920651bdbc4c7a"),
        ((None, 1.5), b"\x92\xc0\xcb?\xf8\0\0\0\0\0\0", "ddb001a060c7f6e6b523eff758b79c858401c44b"),
    ],
)
def test_hashes_are_pinned(value, encoded, expected):
    """Stored data is placed by them, so they must never change."""
    assert f"{f_hash(value):040x}" == expected
    assert expected.startswith(mmh3.hash_bytes(encoded).hex())
