"""Text for a terminal. What comes from files and from the network must be harmless there."""


def printable(text: str) -> str:
    """Escape every control character but newline and tab."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
