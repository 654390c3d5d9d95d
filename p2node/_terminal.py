"""Keeps text from files and from the network harmless on a terminal."""


def printable(text: str) -> str:
    """Escape every control character but newline and tab."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
