"""CSV and its kin, as columns of texts."""

import csv
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, repeat, zip_longest

from p2node._loading.conversion import SQLITE_NUMBER
from p2node._loading.decoding import MAX_RECORD_CHARACTERS, Passage
from p2node._loading.layout import LINES_SEEN, find_layout
from p2node._loading.names import column_names, matched
from p2node._loading.numbers import INFINITIES, parse_number
from p2node._loading.quoting import (
    FIGURE,
    NULL_ROW,
    QUOTED,
    UNGUARDED,
    heading_needs_quotes,
    is_guarded,
    needs_quotes,
    quoted_cells,
)
from p2node._loading.records import PAUSE, BadRow, Chunk, InputError, Note, Options, shown
from p2node._terminal import counted


class Delimited:
    """If it `is_exact`, the file quotes only what it must, so each cell that was in quotes starts with QUOTED."""

    def __init__(self, head: Passage, rest: Iterator[Passage], options: Options, note: Note) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
        lines = head.lines()
        layout = find_layout(lines[:LINES_SEEN], head.line, options, note)
        self._dialect, self.headings, first_line = layout.dialect, layout.headings, layout.first_line
        self.separator: str = self._dialect["delimiter"]
        self._passages = chain([Passage(first_line, "".join(lines[first_line - head.line :]))], rest)
        self._options = options
        self.left_out = +Counter({"title row": layout.titles})
        self._quoted_cells = quoted_cells(self.separator + " " * self._dialect["skipinitialspace"])
        table = lines[layout.header_line - head.line :][:LINES_SEEN]
        is_usual = options.quote == '"' and not self._dialect["skipinitialspace"]
        self.is_exact = is_usual and not self._quotes_by_habit(table)
        self._header = [heading.strip() for heading in self.headings]
        if self.is_exact and not options.raw and any(map(is_guarded, self.headings)):
            note(UNGUARDED)
            self.headings = [heading[1:] if is_guarded(heading) else heading for heading in self.headings]
        # Separators at the end of the header promise no cells.
        named = [place for place, heading in enumerate(self.headings, 1) if heading]
        self._least_width = max(named, default=len(self.headings))

    def _quotes_by_habit(self, lines: list[str]) -> bool:
        """Whether the header has quotes that it could do without, or a column has them that holds no bare numbers."""
        header, *rows = csv.reader(self._marked("".join(lines)), **self._dialect)
        if any(cell[:1] == QUOTED and not heading_needs_quotes(cell[1:]) for cell in header):
            return True
        declared = self._options.table_columns
        names = matched(column_names(cell.removeprefix(QUOTED + "'") for cell in header), list(declared)).values()
        columns = zip_longest(self.headings, *rows, fillvalue="")
        for name, (heading, *cells) in zip(names, columns, strict=False):
            texts = [cell[1:] for cell in cells if cell[:1] == QUOTED]
            if declared.get(name):  # Any text needs quotes there, but SQLite keeps none that looks like a number.
                has_needless = any(map(SQLITE_NUMBER.fullmatch, texts))
            else:
                has_needless = not all(needs_quotes(text, heading.strip()) for text in texts)
            if has_needless and not any(cell in INFINITIES or parse_number(cell, ".") is not None for cell in cells):
                return True
        return False

    def _marked(self, text: str) -> list[str]:
        """Its lines, with QUOTED in each quoted cell. The quotes of 1,234 say nothing, since its comma needs them."""
        parts, opening = self._quoted_cells.split(text), '"' + QUOTED
        parts[1::2] = [
            ('"' if cell[:1] != "'" and FIGURE.fullmatch(cell[:-1]) else opening) + cell for cell in parts[1::2]
        ]
        return Passage(0, "".join(parts)).lines()

    def chunks(self) -> Iterator[Chunk]:
        unfinished = Passage(0, "")
        for number, passage in enumerate(self._passages):
            if number and not passage.text:  # The first is empty if nothing came with the header.
                yield PAUSE
            elif unfinished.text:
                may_close = self._options.quote in passage.text
                unfinished = Passage(unfinished.line, unfinished.text + passage.text)
                if may_close:
                    chunk, unfinished = self._parse(unfinished)
                    yield chunk
            elif plain := self._split(passage):
                yield plain._replace(characters=len(passage.text))
            else:
                chunk, unfinished = self._parse(passage)
                yield chunk
            if len(unfinished.text) > MAX_RECORD_CHARACTERS:
                break
        if unfinished.text:
            raise InputError(
                f"line {unfinished.line}: a quote is never closed. If quotes are ordinary text, give --quote none."
            )

    def _split(self, passage: Passage) -> Chunk | None:
        """A shortcut for a passage in which each line is a full row without quotes."""
        text, separator, width = passage.text, self.separator, len(self.headings)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        if "\r" in text or "\0" in text or (self._options.quote or "\0") in text or self._dialect["skipinitialspace"]:
            return None
        lines = text.removesuffix("\n").split("\n")
        if set(map(str.count, lines, repeat(separator))) != {width - 1}:
            return None
        cells = separator.join(lines).split(separator)
        columns = [cells[place::width] for place in range(width)]
        return self._plain_chunk(range(passage.line, passage.line + len(lines)), columns)

    def _plain_chunk(self, lines: Sequence[int], columns: Sequence[Sequence[str]]) -> Chunk | None:
        """None if a row may be blank, be all NULL or repeat the header."""
        may_be_blank = all("" in map(str.strip, column) for column in columns[1:]) and (
            "" in map(str.strip, columns[0]) or NULL_ROW in columns[0]
        )
        may_repeat = all(name in map(str.strip, column) for name, column in zip(self._header, columns, strict=True))
        return None if may_be_blank or may_repeat else Chunk(lines, columns, [])

    def _parse(self, passage: Passage) -> tuple[Chunk, Passage]:
        """Also gives the start of a record that goes on in the next passage."""
        texts = passage.lines()
        # Strict, or a stray quote would swallow the rows that follow it.
        marked = self._marked(passage.text) if self.is_exact else texts
        reader = csv.reader(chain(marked, [""]), strict=True, **self._dialect)
        lines, records, bad_rows, taken = [], [], [], 0
        has_nul = "\0" in passage.text
        while taken < len(texts):
            try:
                record = next(reader)
            except csv.Error:
                if reader.line_num > len(texts):
                    break
                bad_rows.append(_stray_quote(passage.line + taken, passage.line + reader.line_num - 1))
            else:
                if has_nul and any("\0" in cell and cell[0] != QUOTED for cell in record):
                    raise InputError(
                        f"line {passage.line + taken} has a NUL byte. If this is text, give its --encoding."
                    )
                lines.append(passage.line + taken)
                records.append(record)
            taken = reader.line_num
        unfinished = Passage(passage.line + taken, "".join(texts[taken:]))
        is_even = not bad_rows and set(map(len, records)) == {len(self.headings)}
        chunk = self._plain_chunk(lines, list(zip(*records, strict=True))) if is_even else None
        chunk = chunk or self._sift(lines, records, bad_rows)
        return chunk._replace(characters=len(passage.text) - len(unfinished.text)), unfinished

    def _sift(self, lines: list[int], records: list[list[str]], bad_rows: list[BadRow]) -> Chunk:
        kept, width = {}, len(self.headings)
        for line, cells in zip(lines, records, strict=True):
            if not "".join(cells).strip():
                self.left_out["blank row"] += 1
            elif width > 1 and cells[0].strip() == self._header[0] and list(map(str.strip, cells)) == self._header:
                self.left_out["repeated header"] += 1
            elif self.is_exact and cells[0] == NULL_ROW and len(cells) == width and not any(cells[1:]):
                kept[line] = [""] * width
            elif "".join(cells[width:]).strip(string.whitespace + QUOTED) or (
                len(cells) < self._least_width and not self._options.pad
            ):
                bad_rows.append(BadRow(line, self._raggedness(cells)))
            else:
                kept[line] = cells if len(cells) == width else (cells + [""] * width)[:width]
        return Chunk(list(kept), list(zip(*kept.values(), strict=True)) or [()] * width, bad_rows)

    def _raggedness(self, cells: list[str]) -> str:
        advice = "If the last cells are empty, give --pad."
        if len(cells) > self._least_width:
            advice = f"A cell that holds {self.separator!r} needs quotes."
        found = f"{counted(len(cells), 'cell')} where the first row has {self._least_width}"
        return f"{found}: {shown(self.separator.join(cells).replace(QUOTED, ''))}. {advice}"


def _stray_quote(line: int, last_line: int) -> BadRow:
    extent = f", which takes in everything up to line {last_line}" if last_line > line else ""
    return BadRow(
        line,
        f"text follows the closing quote of a cell{extent}. "
        "Double each quote inside a cell. If quotes are ordinary text, give --quote none.",
    )
