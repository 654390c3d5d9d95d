"""Carries out the directives, and joins a program's files into one stream of tokens."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from elements.suggestions import did_you_mean
from overlog import sources
from overlog.errors import File, Position, RuleError
from overlog.macros import Macros
from overlog.sources import Source
from overlog.syntax_errors import LINK_HINT
from overlog.tokens import Token, tokenize

_DIRECTIVES = ("define", "ifdef", "ifndef", "else", "endif", "include")
_MAX_INCLUDE_DEPTH = 50
_ALWAYS_USED = {"MAX_DERIVATIONS", "HOLDS_REPLICAS"}  # The compiler reads one, and --no-replicas defines the other.


def _file(name: str, text: str, is_bundled: bool = False) -> File:
    return File(name, text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff"), is_bundled)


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


def _unknown_directive(line: Sequence[Token]) -> RuleError:
    first = line[0]
    hint = did_you_mean(first.value, _DIRECTIVES)
    if first.value in ("if", "elif"):
        hint = "Only whether a macro is defined can be tested: #ifdef NAME or #ifndef NAME."
    elif not hint and any(token.kind == "(" for token in line[1:3]):
        hint = LINK_HINT
    return RuleError(first.position, f"unknown directive #{first.value}", hint or "Comments start with //, %% or /*.")


class Preprocessor:
    def __init__(self, defines: Mapping[str, object], bundled: Sequence[Path]) -> None:
        self.tokens: list[Token] = []
        self.includes: dict[File, list[File]] = {}
        self.macros = Macros(defines)
        self._bundled = bundled
        self._files: dict[str, File] = {}
        self._open: list[File] = []
        self._unused = set(defines) - _ALWAYS_USED
        self._ignored: list[str] = []

    def warnings(self) -> Iterator[str]:
        yield from self._ignored
        for name in sorted(self._unused):
            hint = did_you_mean(name, [other for other in self.macros if other not in self._unused])
            yield f"warning: -D {name} is used nowhere in the rules" + (f". {hint}" if hint else "")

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
            raise sources.not_found(name, beside, self._bundled, position)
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
        is_bundled = any(Path(identity).is_relative_to(folder.resolve()) for folder in self._bundled)
        file = self._files[identity] = _file(name, text, is_bundled)
        self.includes[file] = []
        self._open.append(file)
        self._scan(file, texts)
        self._open.pop()
        return file

    def _define(self, file: File, line: Sequence[Token]) -> None:
        winner = self.macros.define(line[0], line[1:])
        if winner is None or file.is_bundled:
            return
        included = list(self.includes[file])
        for each in included:  # The list grows as it is read.
            included += [other for other in self.includes[each] if other not in included]
        if winner.file.is_bundled or winner.file in included:  # Otherwise the winner is there to override a default.
            message = f"this #define is ignored: {line[1].text} was defined first at {winner}"
            hint = "To override that one, define it before the file is included. Otherwise use another name."
            self._ignored.append(line[1].position.annotate("warning", message, hint))

    def _scan(self, file: File, texts: dict[str, str] | None) -> None:
        conditions: list[tuple[Token, bool]] = []  # Each open #ifdef or #else, and whether its part is kept.
        left_out = 0
        plain: list[Token] = []
        for line in _lines(file):
            first = line[0]
            if self._unused:
                self._unused.difference_update(token.text for token in line)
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
                self._define(file, line)
            elif first.value == "include":
                name = _included_name(line)
                self.includes[file].append(self._include(name, _beside(file.name, name), texts, line[1].position))
            else:
                raise _unknown_directive(line)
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
            raise sources.not_found(name, name, bundled, None)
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
