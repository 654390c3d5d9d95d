"""Delimited text as the reader sees it: every cell is a text, whose type must be inferred."""

from collections.abc import Iterator, Mapping, Sequence

from p2node._loading.conversion import Column, Notation, Type
from p2node._loading.decoding import Passage
from p2node._loading.delimited import Delimited
from p2node._loading.format import Convert, Format
from p2node._loading.inference import TextEvidence, Usage, evidence_of_numbers
from p2node._loading.layout import shows_layout
from p2node._loading.oddities import explain_text, warn_of_totals
from p2node._loading.records import Chunk, Note, Options
from p2node._loading.spellings import MEMORY_CELLS, Ledger
from p2node._loading.text_converter import TextConverter


def open_delimited(
    head: Passage, rest: Iterator[Passage], can_pause: bool, options: Options, note: Note, ledger: Ledger
) -> Format:
    while can_pause and not shows_layout(head.lines(), options) and (more := next(rest, None)):
        head = head._replace(text=head.text + more.text)
    parser = Delimited(head, rest, options, note)
    return Format(parser, TextCells(parser, options, note, ledger))


class TextCells:
    def __init__(self, parser: Delimited, options: Options, note: Note, ledger: Ledger) -> None:
        self._separator, self._is_exact = parser.separator, parser.is_exact
        self._options, self._note, self._said = options, note, set[str]()
        self._share = MEMORY_CELLS // len(parser.headings)
        self._evidence = [TextEvidence(options.nulls, each) for each in ledger.spellings(parser.headings)]
        self._notations = [Notation(options.decimal, is_grouped=bool(options.decimal))] * len(parser.headings)
        self._wanted: Mapping[int, Column] = {}

    def see(self, chunk: Chunk) -> None:
        for evidence, cells in zip(self._evidence, chunk.columns, strict=False):
            evidence.see(cells, chunk.lines)

    def decide(self, wanted: Mapping[int, Column], chunks: Sequence[Chunk]) -> None:
        """Raises if a decimal mark is ambiguous."""
        self._wanted = self._wanted or wanted  # Later calls have the inferred types too.
        if self._options.decimal:
            return
        witnesses = {}
        for place, column in self._wanted.items():
            if column.type in (Type.ANY, Type.NUMERIC) and self._is_exact and self._separator != ";":
                self._notations[place] = Notation(".")
            elif column.type is not Type.TEXT:
                evidence = self._evidence[place]
                has_stray_text = column.type not in (Type.UNKNOWN, Type.ANY) and evidence.has_text
                witnesses[place] = evidence_of_numbers(chunks, place) if has_stray_text else evidence
        usage = Usage(witnesses.values(), self._separator)
        for place, evidence in witnesses.items():
            mark, is_grouped = self._notations[place]
            if mark is None:
                self._notations[place] = usage.notation(wanted[place].name, evidence)
            elif not is_grouped and mark in evidence.marks:  # The mark stays, because rows may be stored already.
                self._notations[place] = evidence.notation(mark)
        if self._separator != ";" and any(notation.mark == "," for notation in self._notations):
            self._note_once("read commas in numbers as decimal commas. If they are not, give --decimal .")

    def type(self, place: int) -> Type:
        evidence = self._evidence[place]
        kind = evidence.type(self._notations[place])
        return Type.BLOB if kind is Type.TEXT and evidence.has_only_blobs and self._is_exact else kind

    def explain(self, inferred: Mapping[int, Column], first: Chunk) -> None:
        for place, column in inferred.items():
            if column.type is Type.TEXT:
                evidence, mark = self._evidence[place], self._notations[place].mark
                explain_text(column, evidence, mark, first, place, self._options.nulls, self._note)

    def converters(self, columns: Mapping[int, Column]) -> dict[int, Convert]:
        return {
            place: TextConverter(
                column,
                self._notations[place],
                self._evidence[place].readings[self._notations[place].mark or "."].spellings,
                self._options,
                self._note_once,
                is_declared=self._wanted[place].type is not Type.UNKNOWN,
                is_exact=self._is_exact,
                has_only_numbers=self.type(place) in (Type.INTEGER, Type.REAL),
                memory_cells=self._share,
            ).convert
            for place, column in columns.items()
        }

    def finish(self, last: Chunk) -> None:
        warn_of_totals(last, self._note)

    def _note_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._note(text)
