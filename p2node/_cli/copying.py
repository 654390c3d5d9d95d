"""What `backup`, `restore` and `batch` share: telling the user how it goes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from p2node._terminal import counted, printable


def note(text: str) -> None:
    print(printable(f"note: {text}"), file=sys.stderr)  # Rich puts it above the progress.


@contextmanager
def progress_display() -> Iterator[Callable[[str, int], None]]:
    """Yields a function that takes a label and a number of rows. Only a terminal shows them."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("starting", refresh_per_second=4) as status:
        yield lambda label, rows: status.update(Text(printable(f"{label}: {counted(rows, 'row')}")))


def load_any(plugins: tuple[str, ...]) -> None:
    """For the functions that a table's expressions call."""
    if plugins:
        from p2node._programs import load_plugins  # It needs the compiler, which is slow to import.

        load_plugins(plugins)
