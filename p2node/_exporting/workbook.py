"""Rows as an xlsx workbook.

The sheet is what a spreadsheet's user expects. But a cell cannot tell 2 from 2.0, a blob from its digits, or NULL from
empty text. So a hidden sheet has a letter for the type of each value, under a checksum that shows whether the letters
still belong to the cells.

The XML is written here since XlsxWriter and openpyxl both round a float to 16 digits.
"""

import math
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, product, repeat
from string import ascii_uppercase
from types import NoneType
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile

import msgpack

from p2node._errors import DataError
from p2node._exporting.rows import Batches, Row

TYPES_SHEET = "p2node types"
MAX_ROWS = 2**20 - 1  # Below the header.
MAX_CELL_LENGTH = 32_767
MAX_SHEET_BYTES = 2**31 - 2**24  # Beyond lies ZIP64, which not every spreadsheet reads.
_MAX_COLUMNS = 2**14
_MAX_INTEGER = 10**15 - 1  # A spreadsheet shows, and saves, 15 digits.

_LETTERS = {NoneType: "n", int: "i", float: "r", str: "t", bytes: "b"}
_FROM_CELL: dict[str, Callable[[Any], Any]] = {
    "n": lambda cell: None if cell == "" else cell,
    "i": lambda cell: int(cell) if isinstance(cell, str) or cell == int(cell) else cell,
    "r": float,
    "t": lambda cell: cell,
    "b": bytes.fromhex,
}

# What XML cannot hold or would change is spelled _xHHHH_, and so is an underscore that could be taken to start that.
_SPECIAL = re.compile("[&<>\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4})")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}

_PROLOG = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN, _RELATIONS = f"{_SCHEMAS}/spreadsheetml/2006/main", f"{_SCHEMAS}/officeDocument/2006/relationships"
_MEDIA = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_FIXED_PARTS = {
    "[Content_Types].xml": f"""<Types xmlns="{_SCHEMAS}/package/2006/content-types">
<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>
<Override PartName="/xl/workbook.xml" ContentType="{_MEDIA}.sheet.main+xml"/>
<Override PartName="/xl/worksheets/sheet1.xml" ContentType="{_MEDIA}.worksheet+xml"/>
<Override PartName="/xl/worksheets/sheet2.xml" ContentType="{_MEDIA}.worksheet+xml"/>
</Types>""",
    "_rels/.rels": f"""<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">
<Relationship Id="rId1" Type="{_RELATIONS}/officeDocument" Target="xl/workbook.xml"/>
</Relationships>""",
    "xl/workbook.xml": f"""<workbook xmlns="{_MAIN}" xmlns:r="{_RELATIONS}"><sheets>
<sheet name="Result" sheetId="1" r:id="rId1"/>
<sheet name="{TYPES_SHEET}" sheetId="2" r:id="rId2" state="hidden"/>
</sheets></workbook>""",
    "xl/_rels/workbook.xml.rels": f"""<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">
<Relationship Id="rId1" Type="{_RELATIONS}/worksheet" Target="worksheets/sheet1.xml"/>
<Relationship Id="rId2" Type="{_RELATIONS}/worksheet" Target="worksheets/sheet2.xml"/>
</Relationships>""",
}


def write_workbook(names: Sequence[str], batches: Batches, file: IO[bytes], spool: IO[bytes]) -> None:
    """The hidden sheet waits in `spool`, since an archive is written one part at a time."""
    if len(names) > _MAX_COLUMNS:
        raise _too_large(f"a sheet holds {_MAX_COLUMNS:,} columns, and the result has {len(names):,}")
    labels = list(islice(_column_labels(), len(names)))
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in _FIXED_PARTS.items():
            archive.writestr(name, _PROLOG + text)
        with _sheet(archive, 1) as sheet:
            checksum, size = _checksum(names, 0), sheet.write(_row(1, labels, names))
            for number, row in enumerate(chain.from_iterable(batches), 2):
                if number - 1 > MAX_ROWS:
                    raise _too_large(f"a sheet holds {MAX_ROWS:,} rows below its header, and the result has more")
                if (size := size + len(xml := _row(number, labels, row))) > MAX_SHEET_BYTES:
                    raise _too_large("a sheet holds 2 GB of XML, and the result takes more")
                sheet.write(xml)
                spool.write(_row(number, "A", ["".join([_LETTERS[type(value)] for value in row])]))
                checksum = _checksum(row, checksum)
        with _sheet(archive, 2) as sheet:
            sheet.write(_row(1, "A", [checksum]))
            spool.seek(0)
            shutil.copyfileobj(spool, sheet)


def restored(cells: Sequence[Row], types: Sequence[Row]) -> list[Row] | None:
    """The header and the rows as they were written, or None if the cells have been changed since.

    Each sheet is given from A1 on, with empty text for an empty cell.
    """
    if not types or not 0 < len(cells) <= len(types):
        return None
    rows, checksum = [cells[0]], _checksum(cells[0], 0)
    padded = chain(islice(cells, 1, None), repeat([""] * len(cells[0])))  # Readers drop empty rows at the end.
    try:
        for (letters,), row in zip(islice(types, 1, None), padded, strict=False):
            rows.append([_FROM_CELL[letter](cell) for letter, cell in zip(letters, row, strict=True)])
            checksum = _checksum(rows[-1], checksum)
    except (ValueError, TypeError, KeyError, OverflowError):
        return None
    return rows if [checksum] == list(types[0]) else None


def _checksum(row: Row, so_far: int) -> int:
    return zlib.crc32(msgpack.packb(row, default=repr), so_far)


def _too_large(cause: str) -> DataError:
    return DataError(f"too large for xlsx: {cause}. CSV, JSON and Parquet do not have this limit")


def _column_labels() -> Iterator[str]:
    return ("".join(letters) for length in (1, 2, 3) for letters in product(ascii_uppercase, repeat=length))


@contextmanager
def _sheet(archive: ZipFile, number: int) -> Iterator[IO[bytes]]:
    with archive.open(f"xl/worksheets/sheet{number}.xml", "w") as part:
        part.write(f'{_PROLOG}<worksheet xmlns="{_MAIN}"><sheetData>'.encode())
        yield part
        part.write(b"</sheetData></worksheet>")


def _row(number: int, labels: Sequence[str], row: Row) -> bytes:
    cells = [_cell(f"{label}{number}", value) for label, value in zip(labels, row, strict=True) if value is not None]
    return f'<row r="{number}">{"".join(cells)}</row>'.encode()


def _cell(place: str, value: Any) -> str:
    kind = type(value)
    if (kind is int and abs(value) <= _MAX_INTEGER) or (kind is float and math.isfinite(value)):
        return f'<c r="{place}"><v>{value!r}</v></c>'
    text = value.hex() if kind is bytes else str(value)
    if len(text) > MAX_CELL_LENGTH // 2 and (length := len(text.encode("utf-16-le")) // 2) > MAX_CELL_LENGTH:
        raise _too_large(f"a cell holds {MAX_CELL_LENGTH:,} characters, and {place} would have {length:,}")
    return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{_SPECIAL.sub(_escaped, text)}</t></is></c>'


def _escaped(found: re.Match[str]) -> str:
    return _ENTITIES.get(found[0]) or f"_x{ord(found[0]):04X}_"
