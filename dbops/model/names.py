"""Names, as SQLite compares and quotes them."""

_FOLD = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


def fold(name: str) -> str:
    """SQLite ignores the case of ASCII letters only."""
    return name.translate(_FOLD)


def quote(name: str) -> str:
    """Backticks, because SQLite takes an unknown name in double quotes for a string."""
    return "`" + name.replace("`", "``") + "`"


def unquote(name: str) -> str:
    if name[0] == "[":
        return name[1:-1]
    return name[1:-1].replace(name[0] * 2, name[0]) if name[0] in "'\"`" else name
