"""A statement without its values. Anyone who reaches the page can read it."""

from dbops.syntax.words import Word, split_words

_MOST_CHARACTERS = 2000  # More than the page shows. A watch's text can be far longer, and reading it takes a step.
_SEPARATOR = "; "  # Between the statements of a program, in p2_queries.


def redacted(sql: str) -> str:
    """With ? for each literal, and without comments. The text may have been cut short anywhere."""
    sql, shown, end = sql[:_MOST_CHARACTERS], "", 0
    for word in split_words(sql):
        gap, end = sql[end : word.start], word.end
        # After a quote or comment that one statement leaves open, the next one's strings would pass for names.
        if _SEPARATOR in gap + word.text or word.text in ("'", '"', "`", "["):
            return f"{shown}{' ' * bool(gap)}?".strip()
        text = _shown(word)
        is_rest = not gap and shown.endswith("?") and (text == "?" or word.kind == "bare")  # As in 1_000.
        shown += "" if is_rest else " " * bool(gap) + text
    return shown.strip()


def _shown(word: Word) -> str:
    """SQLite takes a double-quoted word for a string if it names nothing, and $name(...) may hold any text."""
    is_value = word.kind == "literal" or word.text[0] in "'\"" or (word.kind == "parameter" and "(" in word.text)
    return "?" if is_value else word.text
