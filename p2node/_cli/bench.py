from importlib import import_module

import click

from p2node._bench import BENCHMARKS


class _Benchmarks(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(BENCHMARKS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in BENCHMARKS:
            ctx.fail(f"there is no benchmark {cmd_name!r}; there are {', '.join(BENCHMARKS)}")
        command: click.Command = import_module(f"p2node._bench.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Benchmarks"):
            formatter.write_dl(list(BENCHMARKS.items()))


@click.group(cls=_Benchmarks, subcommand_metavar="NAME [--json] [--plot FILE] [OPTIONS]")
def bench() -> None:
    """Run a benchmark. `p2node bench NAME --help` lists its own options."""
