"""Tells a file's format from its content."""

from collections import Counter
from itertools import chain

from p2node._exporting.arrow import pyarrow_for
from p2node._loading.decoding import between, passages
from p2node._loading.format import Format
from p2node._loading.json_array import JsonArray, is_json_array
from p2node._loading.json_lines import JsonLines, is_json_lines
from p2node._loading.records import InputError, NoRecords, Note, Options
from p2node._loading.source import Source
from p2node._loading.spellings import Ledger
from p2node._loading.text_cells import open_delimited
from p2node._loading.typed_cells import TypedCells


def open_format(source: Source, options: Options, note: Note, left_out: Counter[str], ledger: Ledger) -> Format:
    """`left_out` gets the lines that never reach the parser."""
    if source.kind == "workbook":
        from p2node._loading.workbook import open_workbook

        return open_workbook(source, options, note)
    if source.kind:
        pyarrow_for(f"reading this {source.kind}")
        from p2node._loading.columnar import open_columnar

        return open_columnar(source, options, note)
    blocks = source.blocks()
    start = next(filter(None, blocks), b"")
    if options.format == "json" or (options.format is None and not options.skip and is_json_array(start, options)):
        return Format(JsonArray(start, blocks, options, note), TypedCells(options, note), "record")
    whole = passages(chain([start] if start else [], blocks), options.encoding, note)
    rest = between(whole, (options.skip or 0) + 1, options.to_line, left_out, drains=not source.can_pause)
    for head in rest:
        if head.text.strip(",; \t\r\n"):
            if options.format == "jsonl" or (options.format is None and is_json_lines(head.text)):
                return Format(JsonLines(head, rest, note), TypedCells(options, note))
            return open_delimited(head, rest, source.can_pause, options, note, ledger)
    # Any other empty file is more likely the remains of a failure.
    is_jsonl = options.format == "jsonl" or bool({".jsonl", ".ndjson"} & {*source.suffixes})
    raise (NoRecords if is_jsonl else InputError)("there is nothing to load")
