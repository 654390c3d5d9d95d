"""Carries out the directives, and joins a program's files into one stream of tokens."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from overlog import sources
from overlog.errors import File, Position, RuleError, did_you_mean
from overlog.macros import Macros
from overlog.sources import Source
from overlog.tokens import Token, tokenize

_DIRECTIVES = ("define", "ifdef", "ifndef", "else", "endif", "include")
_MAX_INCLUDE_DEPTH = 50


def _file(name: str, text: str) -> File:
    return File(name, text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff"))


def _lines(file: File) -> Iterator[list[Token]]:
    line: list[Token] = []
    for token in tokenize(file):
        if token.kind != "NEWLINE":
            line.append(token)
        elif line:
            yield line
            line = []
    if line:
        yield line


def _beside(including: str, name: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(including), name))


def _included_name(line: Sequence[Token]) -> str:
    if len(line) != 2 or not isinstance(line[1].value, str) or line[1].kind != "LITERAL" or "\0" in line[1].value:
        raise RuleError(line[0].position, "#include needs a file name in double quotes")
    return line[1].value


class Preprocessor:
    def __init__(self, defines: Mapping[str, object], bundled: Sequence[Path]) -> None:
        self.tokens: list[Token] = []
        self.includes: dict[File, list[File]] = {}
        self.macros = Macros(defines)
        self._bundled = bundled
        self._files: dict[str, File] = {}
        self._open: list[File] = []

    def add(self, source: str | os.PathLike[str] | Source) -> None:
        if isinstance(source, Source):
            self._process(source.name, source.name, source.text, dict(source.includes), None)
        else:
            self._include(os.fspath(source), os.fspath(source), None, None)

    def _include(self, name: str, beside: str, texts: dict[str, str] | None, position: Position | None) -> File:
        """`texts` stands in for the disk, if the including file came as text."""
        if texts is not None and beside in texts:
            return self._process(beside, beside, texts[beside], texts, position)
        if texts is None and os.path.exists(beside):
            path = Path(beside)
        elif found := sources.find_bundled(name, self._bundled):
            path = found
        else:
            raise sources.not_found(name, self._bundled, position)
        return self._process(os.path.realpath(path), str(path), sources.read(path, position), None, position)

    def _process(
        self, identity: str, name: str, text: str, texts: dict[str, str] | None, position: Position | None
    ) -> File:
        if file := self._files.get(identity):
            if file in self._open:
                chain = " -> ".join(Path(each.name).name for each in [*self._open[self._open.index(file) :], file])
                raise RuleError(position, f"the includes form a cycle: {chain}")
            return file
        if len(self._open) >= _MAX_INCLUDE_DEPTH:
            raise RuleError(position, f"includes are nested over the limit of {_MAX_INCLUDE_DEPTH} deep")
        file = self._files[identity] = _file(name, text)
        self.includes[file] = []
        self._open.append(file)
        self._scan(file, texts)
        self._open.pop()
        return file

    def _scan(self, file: File, texts: dict[str, str] | None) -> None:
        conditions: list[tuple[Token, bool]] = []  # Each open #ifdef or #else, and whether its part is kept.
        left_out = 0
        plain: list[Token] = []
        for line in _lines(file):
            first = line[0]
            if first.kind != "DIRECTIVE":
                plain += () if left_out else line
                continue
            self.tokens += self.macros.expand(plain)
            plain = []
            if first.value in ("ifdef", "ifndef"):
                if len(line) != 2:
                    raise RuleError(first.position, f"#{first.value} needs one name")
                conditions.append((first, (line[1].text in self.macros) == (first.value == "ifdef")))
                left_out += not conditions[-1][1]
            elif first.value in ("else", "endif"):
                if not conditions or first.value == conditions[-1][0].value:
                    raise RuleError(first.position, f"#{first.value} has no #ifdef or #ifndef before it")
                left_out -= not (kept := conditions.pop()[1])
                if first.value == "else":
                    conditions.append((first, not kept))
                    left_out += kept
            elif left_out:
                continue
            elif first.value == "define":
                self.macros.define(first, line[1:])
            elif first.value == "include":
                name = _included_name(line)
                self.includes[file].append(self._include(name, _beside(file.name, name), texts, line[1].position))
            else:
                hint = did_you_mean(first.value, _DIRECTIVES) or "Comments start with //, %% or /*."
                raise RuleError(first.position, f"unknown directive #{first.value}", hint)
        if conditions:
            raise RuleError(conditions[-1][0].position, f"#{conditions[-1][0].value} has no #endif")
        self.tokens += self.macros.expand(plain)
        if self.tokens and self.tokens[-1].kind != ".":
            last = self.tokens[-1]
            if last.position.file is file and last.kind != "BAD":
                self.tokens.append(
                    Token("END", "", last.position._replace(column=last.position.column + len(last.text)))
                )


def bundle(path: str | os.PathLike[str], bundled: Sequence[Path]) -> Source:
    """A file with all that it may include from disk, for compiling later or on another machine."""
    name = os.fspath(path)
    if not os.path.exists(name):
        if not sources.find_bundled(name, bundled):
            raise sources.not_found(name, bundled, None)
        return Source(f"<{name}>", f'#include "{name}"')
    folders = [folder.resolve() for folder in bundled]
    name = os.path.realpath(name) if any(Path(name).resolve().is_relative_to(each) for each in folders) else name
    texts: dict[str, str] = {}
    unread = [os.path.normpath(name)]
    while unread:
        current = unread.pop()
        if current not in texts and os.path.isfile(current):
            texts[current] = sources.read(Path(current), None)
            lines = _lines(_file(current, texts[current]))
            includes = [line for line in lines if (line[0].kind, line[0].value) == ("DIRECTIVE", "include")]
            unread += [_beside(current, _included_name(line)) for line in includes]
    first = os.path.normpath(name)
    return Source(first, texts[first] if first in texts else sources.read(Path(first), None), tuple(texts.items()))
