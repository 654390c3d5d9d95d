"""The command line. Each command is the click command of the same name in the module of the same name."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from elements.errors import Error
from elements.version import VERSION
from p2node._cli.options import node_options
from p2node._terminal import escape_what_the_locale_lacks, printable

# A module is imported only when its command runs, so that client commands start fast.
_COMMANDS = {
    "demo": "Query real flight data on a ring of processes.",
    "cluster": "Run a ring of processes on this machine.",
    "sql": "Run SQL, or open a shell.",
    "watch": "Print a query's result, and then its changes.",
    "status": "Show the cluster's health, nodes and tables.",
    "leave": "Drain a node and stop it.",
    "forget": "Give up on a dead node.",
    "keygen": "Make keys for TLS.",
    "load": "Load CSV, JSON, Parquet or Excel files into a table.",
    "batch": "Run or resume a batch job.",
    "backup": "Copy the database to a plain SQLite file.",
    "restore": "Import a backup, or any SQLite file.",
    "send": "Send a tuple to a node, and print the replies.",
    "dump": "Print a rule table of a running node.",
    "rules": "Print the counters and time of a running node's rules.",
    "install": "Add rules to a running node, or to every member.",
    "uninstall": "Remove installed rules.",
    "check": "Compile rule files without running them.",
    "graph": "Draw the element graph or the rule graph.",
    "sim": "Run rules on simulated nodes.",
    "explore": "Search simulated runs for one that breaks a property.",
    "bench": "Run a benchmark.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        command = next((word for word in args if word in _COMMANDS), None)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            found = self.get_command(ctx, command) if command else None
            if found and any(error.option_name in option.opts for option in found.params):
                raise click.UsageError(f"put {error.option_name} after '{command}'", ctx) from None
            raise

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Click suggests only among the commands that it has loaded."""
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            from difflib import get_close_matches

            for meant in get_close_matches(args[0], [*_COMMANDS, "--help", "--version"], n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {meant!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            click.echo(printable(str(error)), err=True)
            ctx.exit(1)
        except UnicodeEncodeError as error:  # A file's name, on its way to the system or to SQLite.
            click.echo(printable(f"this locale cannot spell {error.object[:200]}; try LC_ALL=C.UTF-8"), err=True)
            ctx.exit(1)

    def main(self, *arguments: Any, **options: Any) -> Any:
        """Around `invoke` would miss --help and --version. Click has already ended quietly at a broken pipe."""
        escape_what_the_locale_lacks()
        try:
            return super().main(*arguments, **options)
        except OSError as error:  # A full disk under the output, say.
            click.echo(printable(str(error)), err=True)
            with suppress(OSError):
                sys.stdout.close()  # Or the flush at exit would fail again.
            sys.exit(1)


@click.group(
    "p2node",
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@node_options
@click.version_option(VERSION, message="p2node %(version)s")
@click.pass_context
def main(context: click.Context, /, **options: Any) -> None:
    """Run one node of a peer-to-peer database whose protocols are rule files, or run a COMMAND.

    The options here are the node's. `p2node COMMAND --help` lists a command's own.

    \b
    p2node
    p2node --listen 127.0.0.1:10001 --join 127.0.0.1:10000
    p2node sql 'SELECT * FROM p2_nodes'
    """
    if context.invoked_subcommand is None:
        from p2node._cli.node import run_node

        run_node(**options)
        return
    for option in context.command.params:
        if context.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"put {option.opts[0]} after '{context.invoked_subcommand}', or leave it out")
