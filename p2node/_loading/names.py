"""Names for tables and columns."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

_SUFFIXES = re.compile(
    r"(\.(csv|tsv|tab|psv|txt|dat|json|jsonl|ndjson|parquet|pq|arrows?|feather|ipc|xls[xmb]?|ods))?"
    r"(\.(gz|zip|bz2|xz))?$",
    re.IGNORECASE,
)


def table_name(path: str) -> str:
    return re.sub(r"\W+", "_", _SUFFIXES.sub("", PurePath(path).name)).strip("_")


def column_names(headings: Iterable[str]) -> list[str]:
    """A heading stays as it is, but for odd white space. A missing one is c3, and a repeated one name_2."""
    wanted = [_tidied(heading) or f"c{place}" for place, heading in enumerate(headings, 1)]
    reserved, names = {name.lower() for name in wanted}, dict[str, str]()
    for first_choice in wanted:
        name, number = first_choice, 1
        while name.lower() in names or (number > 1 and name.lower() in reserved):
            number += 1
            name = f"{first_choice}_{number}"
        names[name.lower()] = name
    return list(names.values())


def _tidied(heading: str) -> str:
    return " ".join("".join(c for c in heading if c.isprintable() or c.isspace()).split())


def find_name(name: str, names: Sequence[str]) -> str | None:
    """The one of `names` that is meant: `Unit Price` also finds `unit_price`."""
    for form in str, str.lower, _letters:
        if len(found := [other for other in names if form(other) == form(name) != ""]) == 1:
            return found[0]
    return None


def matched(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """For each of our names, the one of theirs that is meant, or else itself. Exact names go first."""
    found = {name: name for name in ours if name in theirs}
    for name in ours:
        if name not in found:
            found[name] = find_name(name, [other for other in theirs if other not in found.values()]) or name
    return {name: found[name] for name in ours}


def _letters(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.casefold())


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
