"""Words nested by their parentheses, and cut at keywords. SQLite has accepted them, so they are well formed."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from dbops.model.schema import fold
from dbops.planner.expressions import Unplannable
from dbops.syntax.words import Word


class Parentheses(NamedTuple):
    inner: "Phrase"
    end: int
    key: str = "("
    kind: str = "parentheses"

    @property
    def is_query(self) -> bool:
        return key_at(self.inner, 0) in ("select", "with", "values")


Item: TypeAlias = Word | Parentheses
Phrase: TypeAlias = Sequence[Item]


def nested(words: Sequence[Word]) -> Phrase:
    levels: list[list[Item]] = [[]]
    for word in words:
        if word.key == "(":
            levels.append([])
        else:
            item = Parentheses(levels.pop(), word.end) if word.key == ")" else word
            levels[-1].append(item)
    return levels[0]


def key_at(phrase: Phrase, at: int) -> str:
    return phrase[at].key if 0 <= at < len(phrase) else ""


def name_of(item: Item) -> str:
    if not isinstance(item, Word) or item.kind not in ("bare", "quoted"):
        raise Unplannable("its syntax")
    return fold(item.name)


def inside(item: Item) -> Phrase:
    if not isinstance(item, Parentheses):
        raise Unplannable("its syntax")
    return item.inner


def listed(phrase: Phrase) -> list[Phrase]:
    return [part for _, part in clauses(phrase, ",")]


def clauses(phrase: Phrase, *keywords: str) -> list[tuple[str, Phrase]]:
    """Each keyword with what follows it. What comes before the first has the keyword ""."""
    found: list[tuple[str, list[Item]]] = [("", [])]
    for at, item in enumerate(phrase):
        is_operator = item.key == "from" and key_at(phrase, at - 1) == "distinct"
        is_name = item.key == "window" and (key_at(phrase, at + 2), key_at(phrase, at + 3)) != ("as", "(")
        if item.key in keywords and not (is_operator or is_name):
            found.append((item.key, []))
        else:
            found[-1][1].append(item)
    return list(found)
