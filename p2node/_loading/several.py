"""Several files for one table."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from p2node._loading.conversion import Column, Type
from p2node._loading.names import matched
from p2node._loading.reader import Reader, find_column, settled, wider
from p2node._loading.records import InputError, NoRecords, Note, Options
from p2node._loading.spellings import Ledger


class FileError(InputError):
    """It names its file."""


def expanded(patterns: Iterable[str]) -> list[str]:
    """A pattern's files go by name. A file that two patterns match comes once."""
    paths: dict[str, str] = {}
    for pattern in patterns:
        is_literal = os.path.lexists(pattern) or glob.escape(pattern) == pattern
        found = [pattern] if is_literal else sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        if os.path.isdir(pattern):
            raise InputError(
                f"{pattern} is a folder. For its files, give a glob such as '{os.path.join(pattern, '**', '*.csv')}'"
            )
        if not found:
            raise InputError(f"no file matches {pattern}")
        for path in found:
            paths.setdefault(os.path.realpath(path), path)
    if len(paths) > 1:
        for path in paths.values():
            if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
                raise InputError(f"{label(path)} is not a regular file, so it cannot be one of several")
    return list(paths.values())


def label(path: str) -> str:
    return "standard input" if path == "-" else path


def notes_of(path: str, paths: Sequence[str], note: Note) -> Note:
    return note if len(paths) == 1 else lambda text: note(f"{path}: {text}")


@contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise FileError(f"{label(path)}: {error}") from None


def options_of(number: int, options: Options, shared: Sequence[Column]) -> Options:
    """For the file with that place among them."""
    from_line = 1 if number else options.from_line
    return replace(options, from_line=from_line, shared_columns=[column.name for column in shared])


def shared_columns(paths: Sequence[str], options: Options, surveys_all: bool, ledger: Ledger) -> list[Column]:
    """Those of all the files, by name, with types that suit each file."""
    types: dict[str, Type] = {}
    is_typed = False
    for path in paths:
        with naming(path), suppress(NoRecords), Reader(path, options, lambda _: None, surveys_all, ledger) as reader:
            reader.settle()
            is_typed, own = is_typed or reader.is_typed, reader.own_types()
            for ours, theirs in matched(list(own), list(types)).items():
                keeps_types = is_typed and ours not in reader.partitions
                types[theirs] = wider(types.get(theirs, Type.UNKNOWN), own[ours], keeps_types)
    if not (columns := [settled(name, kind) for name, kind in types.items()]):
        raise InputError("there is nothing to load")
    for wanted in options.types:
        find_column(wanted, columns, "--type")
    return columns


def settle_among(reader: Reader, shared: Sequence[Column]) -> list[str]:
    """Give the reader the types of the shared columns, if there are any. Returns its columns' names among them."""
    types = {column.name: column.type for column in shared}
    names = matched([column.name for column in reader.columns], list(types))
    reader.widen({ours: types[theirs] for ours, theirs in names.items() if theirs in types})
    reader.settle()
    return list(names.values())
