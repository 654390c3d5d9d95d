"""The interactive SQL shell."""

import io
import os
import sys
from contextlib import suppress
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from dbops.syntax.scripts import is_complete, steps_in
from elements.errors import Error
from p2node._cli.sql_completion import SqlCompleter
from p2node._cli.sql_console import Console
from p2node._client.transaction import ROLLED_BACK
from p2node._terminal import printable


def _history() -> History:
    """Statements may hold secrets, so only their owner can read them."""
    try:
        path = Path(os.environ.get("P2NODE_HISTORY") or Path.home() / ".p2node_history")
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except (OSError, RuntimeError):
        return InMemoryHistory()
    return FileHistory(path)


def run_shell(console: Console, timeout_s: float, tls: str | None) -> None:
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding == "ascii":
        sys.stdin.reconfigure(encoding="utf-8")  # As for a script. Else only ASCII could be typed.
    completer, keys = SqlCompleter(console.db.node, timeout_s, tls), KeyBindings()
    prompt = PromptSession[str](
        lambda: "p2node*> " if console.db.in_transaction else "p2node> ",
        multiline=True,
        prompt_continuation=lambda width, *_: "...> ".rjust(width),
        history=_history(),
        completer=completer,
        complete_in_thread=True,  # It may have to ask the node.
        complete_while_typing=False,
        key_bindings=keys,
    )

    @keys.add("enter", filter=has_focus("DEFAULT_BUFFER") & Condition(lambda: is_complete(prompt.default_buffer.text)))
    def accept(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    click.echo(f"Connected to {printable(console.db.node)}. End statements with ; and type .help for more.", err=True)
    with suppress(EOFError):
        while True:
            try:
                for _, step in steps_in(prompt.prompt().splitlines(keepends=True)):
                    console.run(step)
            except Error as error:
                click.secho(f"error: {printable(str(error))}", fg="red", err=True)
            except KeyboardInterrupt:
                continue
            completer.forget()
    if console.roll_back():
        click.echo(f"warning: left without COMMIT; {ROLLED_BACK}", err=True)
