from collections.abc import Sequence

import click

from elements.program import Program
from p2node._cli.options import compile_options
from p2node._programs import RuleFile, compile_rules, load_plugins
from p2node._terminal import counted, printable


def compile_and_warn(files: Sequence[RuleFile], defines: dict[str, str], plugins: tuple[str, ...]) -> Program:
    load_plugins(plugins)
    program = compile_rules(files, defines)
    for warning in program.warnings:
        click.echo(printable(warning), err=True)
    return program


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@compile_options
def check(files: tuple[str, ...], defines: dict[str, str], plugins: tuple[str, ...]) -> None:
    """Compile rule files as one program, without running it. Errors and warnings go to stderr."""
    program = compile_and_warn(files, defines, plugins)
    rules = {strand.rule for strand in program.strands if not strand.rule.is_implied}
    tables = [name for name, relation in program.relations.items() if relation.is_table and "~" not in name]
    sizes = [counted(len(rules), "rule"), counted(len(tables), "table"), counted(len(program.warnings), "warning")]
    if program.properties:
        count = len(program.properties.checks)
        sizes.insert(2, f"{count:,} {'property' if count == 1 else 'properties'}")
    click.echo(f"ok: {', '.join(sizes)}")
