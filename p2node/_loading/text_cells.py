"""Delimited text as the reader sees it: every cell is a text, whose type must be inferred."""

from collections.abc import Iterator, Mapping, Sequence

from p2node._loading.conversion import Column, Converter, Type
from p2node._loading.decoding import Passage
from p2node._loading.delimited import Delimited
from p2node._loading.format import Convert, Format
from p2node._loading.inference import TextEvidence, decimal_mark, evidence_of_numbers
from p2node._loading.layout import shows_layout
from p2node._loading.oddities import explain_text, warn_of_totals
from p2node._loading.records import Chunk, Note, Options

_REMEMBERED_CELLS = 200_000


def open_delimited(head: Passage, rest: Iterator[Passage], can_pause: bool, options: Options, note: Note) -> Format:
    while can_pause and not shows_layout(head.lines(), options) and (more := next(rest, None)):
        head = head._replace(text=head.text + more.text)
    parser = Delimited(head, rest, options, note)
    return Format(parser, TextCells(parser.separator, options, note))


class TextCells:
    def __init__(self, separator: str, options: Options, note: Note) -> None:
        self._separator, self._nulls, self._mark, self._note = separator, options.nulls, options.decimal, note
        self._evidence: list[TextEvidence] = []

    def see(self, chunk: Chunk) -> None:
        while len(self._evidence) < len(chunk.columns):
            self._evidence.append(TextEvidence(self._nulls))
        for evidence, cells in zip(self._evidence, chunk.columns, strict=False):
            evidence.see(cells, chunk.lines)

    def decide(self, wanted: Mapping[int, Column], chunks: Sequence[Chunk]) -> None:
        """Raises if the decimal mark is ambiguous."""
        if self._mark:
            return
        witnesses = {}
        for place, column in wanted.items():
            if column.type is not Type.TEXT:
                evidence = self._evidence[place]
                has_stray_text = column.type is not Type.UNKNOWN and evidence.has_text
                witnesses[column.name] = evidence_of_numbers(chunks, place) if has_stray_text else evidence
        self._mark = decimal_mark(witnesses, self._separator)
        if self._mark == "," and self._separator != ";":
            self._note("read commas in numbers as decimal commas. If they are not, give --decimal .")

    def type(self, place: int) -> Type:
        return self._evidence[place].type(self._mark)

    def explain(self, inferred: Mapping[int, Column], first: Chunk) -> None:
        for place, column in inferred.items():
            if column.type is Type.TEXT:
                explain_text(column.name, first, place, self._mark, self._nulls, self._note)

    def converters(self, columns: Mapping[int, Column]) -> dict[int, Convert]:
        share = _REMEMBERED_CELLS // len(columns)
        return {place: Converter(each, self._mark, self._nulls, share).from_texts for place, each in columns.items()}

    def finish(self, last: Chunk) -> None:
        warn_of_totals(last, self._note)
