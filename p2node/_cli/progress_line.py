"""The line on a terminal that shows how far a long statement has got."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from p2node._client.progress import Progress
from p2node._terminal import counted, printable

_ERASE = "\r\x1b[K"


class ProgressLine:
    _is_shown = _is_hidden = False

    def show(self, progress: Progress) -> None:
        if self._is_hidden:
            return
        rows = f", {counted(progress.rows, 'row')} so far" if progress.rows else ""
        self.write(f"{printable(str(progress.phase))}{rows} (Ctrl-C cancels)")

    def write(self, text: str) -> None:
        click.echo(_ERASE + click.style(text, dim=True), nl=False, err=True)
        self._is_shown = True

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """While another display has the line."""
        self.clear()
        self._is_hidden = True
        try:
            yield
        finally:
            self._is_hidden = False

    def clear(self) -> None:
        if self._is_shown:
            click.echo(_ERASE, nl=False, err=True)
            self._is_shown = False
