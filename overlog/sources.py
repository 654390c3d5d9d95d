"""Finds rule files, and reads them however they were saved."""

import codecs
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from elements.suggestions import did_you_mean
from overlog.errors import Position, RuleError

_MAX_FILE_BYTES = 16 * 2**20


class Source(NamedTuple):
    """A rule file as text. It is compiled without reading any file but the bundled ones."""

    name: str
    text: str
    includes: tuple[tuple[str, str], ...] = ()  # The name and text of each file that it may include.


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if data[1:2] == b"\0" and data[3:4] == b"\0":
        return data.decode("utf-16-le", errors="replace")
    # Line by line, so that one Latin-1 comment does not garble the UTF-8 strings elsewhere.
    return "".join(map(_decode_line, data.splitlines(keepends=True)))


def _decode_line(line: bytes) -> str:
    text = line.decode(errors="surrogateescape")
    if text.isascii():
        return text
    return "".join(
        bytes([ord(c) - 0xDC00]).decode("cp1252", errors="replace") if "\udc80" <= c <= "\udcff" else c for c in text
    )


def read(path: Path, position: Position | None) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RuleError(position, f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise RuleError(position, f"{path} is over the limit of {_MAX_FILE_BYTES} bytes for a rule file")
    return decode(data)


def find_bundled(name: str, folders: Sequence[Path]) -> Path | None:
    if os.path.isabs(name) or ".." in Path(name).parts:
        return None
    return next((folder / name for folder in folders if name.endswith(".olg") and os.path.isfile(folder / name)), None)


def not_found(name: str, beside: str, folders: Sequence[Path], position: Position | None) -> RuleError:
    bundled = sorted(path.name for folder in folders for path in folder.glob("*.olg"))
    hint = did_you_mean(name, bundled) or f"The bundled files are {', '.join(bundled)}."
    if os.path.isfile(f"{beside}.olg"):
        hint = f"Did you mean {name}.olg?"
    return RuleError(position, f"there is no rule file {name!r}", hint)
