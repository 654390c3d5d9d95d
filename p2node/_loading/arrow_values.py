"""Arrow's arrays as lists of Python values. Its own `to_pylist` would refuse or round nanoseconds."""

import uuid
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from p2node._loading import iso
from p2node._loading.records import InputError

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def values(array: Any) -> list[Any]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        stored = values(array.storage)
        is_uuid = kind.extension_name == "arrow.uuid"
        return [each and str(uuid.UUID(bytes=each)) for each in stored] if is_uuid else stored
    if types.is_dictionary(kind):
        return values(decoded(array))
    if types.is_run_end_encoded(kind):
        return values(pc.run_end_decode(array))
    if types.is_nested(kind):
        return _masked(array, _nested(array))
    if types.is_temporal(kind):
        return _times(array)
    plain: list[Any] = (array.cast(pa.float64()) if types.is_floating(kind) else array).to_pylist()
    return plain


def decoded(array: Any) -> Any:
    """Without its dictionary, if it has one."""
    if not types.is_dictionary(array.type):
        return array
    plain = _WITHOUT_VIEWS.get(array.type.value_type)  # pyarrow cannot take from the views that polars writes.
    return (array.dictionary.cast(plain) if plain else array.dictionary).take(array.indices)


def declared_types(kind: Any) -> list[type]:
    """What a column holds, even if it has no values."""
    if isinstance(kind, pa.BaseExtensionType) or types.is_null(kind):
        return []
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return declared_types(kind.value_type)
    if types.is_decimal(kind):
        return [float if kind.scale else int]
    if types.is_integer(kind) or types.is_boolean(kind):
        return [int]
    return [float if types.is_floating(kind) else bytes if "binary" in str(kind) and not kind.num_fields else str]


def _masked(array: Any, cells: list[Any]) -> list[Any]:
    if not array.null_count:
        return cells
    return [cell if is_valid else None for cell, is_valid in zip(cells, array.is_valid().to_pylist(), strict=True)]


def _nested(array: Any) -> list[Any]:
    kind = array.type
    if types.is_struct(kind):
        names, fields = [field.name for field in kind], [values(field) for field in array.flatten()]
        return [_object(names, [field[row] for field in fields]) for row in range(len(array))]
    if types.is_map(kind):
        offsets = array.offsets.to_pylist()
        first = offsets[0]
        keys, items = (values(part[first : offsets[-1]]) for part in (array.keys, array.items))
        return [_object(keys[a - first : b - first], items[a - first : b - first]) for a, b in pairwise(offsets)]
    if types.is_union(kind):
        raise InputError(f"a column has the type {kind}, which cannot be loaded. Split it into its members.")
    elements = iter(values(array.flatten()))
    return [list(islice(elements, length or 0)) for length in pc.list_value_length(array).to_pylist()]


def _object(keys: list[Any], items: list[Any]) -> Any:
    """Pairs, if JSON's keys cannot stand for these."""
    if all(isinstance(key, str) for key in keys) and len(set(keys)) == len(keys):
        return dict(zip(keys, items, strict=True))
    return [list(pair) for pair in zip(keys, items, strict=True)]


def _times(array: Any) -> list[Any]:
    kind = array.type
    if types.is_interval(kind):
        return [each and iso.interval(each[0], each[1], each[2], 9) for each in array.to_pylist()]
    if types.is_duration(kind):
        ticks = array.cast(pa.int64()).to_pylist()
        return [None if each is None else iso.duration(each, _DIGITS[kind.unit]) for each in ticks]
    is_zoned = types.is_timestamp(kind) and bool(kind.tz)
    texts = (array.cast(pa.timestamp(kind.unit)) if is_zoned else array).cast(pa.string())  # UTC sorts as text.
    texts = pc.replace_substring_regex(texts, r"\.0+$|(\.(?:\d{3})+?)(?:000)+$", r"\1")
    cells = [each and each + "+00:00" * is_zoned for each in texts.to_pylist()]
    if types.is_timestamp(kind) or types.is_date(kind):
        ticks = array.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        last = 2 ** (kind.bit_width - 1) - 1  # DuckDB's and PostgreSQL's infinity.
        is_odd = pc.or_(pc.starts_with(texts, "<"), pc.is_in(ticks, pa.array([last, -last], ticks.type)))
        for place in pc.indices_nonzero(is_odd).to_pylist():
            if abs(tick := ticks[place].as_py()) < last:
                raise InputError(f"a {kind} has the value {tick}, which is too far off to be written as a date.")
            cells[place] = "-" * (tick < 0) + "infinity"
    return cells
