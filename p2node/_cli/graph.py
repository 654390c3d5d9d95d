from collections.abc import Callable, Sequence

import click

from elements.program import Program, Rule
from elements.suggestions import did_you_mean
from p2node._cli.check import compile_and_warn
from p2node._cli.graph_drawings import element_graph, rule_graph
from p2node._cli.graph_formats import as_dot, as_mermaid
from p2node._cli.options import compile_options
from p2node._terminal import pipe_utf8, printable


def _named(program: Program, what: str, wanted: Sequence[str], names: Callable[[Rule], set[str]]) -> set[Rule]:
    known = sorted({name for rule in program.rules for name in names(rule)})
    for name in wanted:
        if name not in known:
            message = f"there is no {what} {name}. {did_you_mean(name, known) or ''}".strip()
            raise click.BadParameter(printable(message), param_hint=f"--{what}")
    return {rule for rule in program.rules if not wanted or names(rule).intersection(wanted)}


@click.command(context_settings={"show_default": True})
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--kind", type=click.Choice(["elements", "rules"]), default="elements", help="What to draw.")
@click.option("--format", "notation", type=click.Choice(["dot", "mermaid"]), default="dot", help="How to write it.")
@click.option("--rule", "labels", metavar="LABEL", multiple=True, help="Only this rule, or FILE:LINE. May repeat.")
@click.option("--module", "modules", metavar="NAME", multiple=True, help="Only this module or file. May repeat.")
@compile_options
def graph(
    files: tuple[str, ...],
    kind: str,
    notation: str,
    labels: tuple[str, ...],
    modules: tuple[str, ...],
    defines: dict[str, str],
    plugins: tuple[str, ...],
) -> None:
    """Draw a program's element graph or rule graph.

    For a picture: p2node graph FILE | dot -Tsvg > graph.svg
    """
    program = compile_and_warn(files, defines, plugins)
    rules = _named(program, "rule", labels, lambda rule: {rule.label, f"{rule.file}:{rule.line}"})
    rules &= _named(program, "module", modules, lambda rule: {rule.module or rule.file, rule.file})
    drawing = (element_graph if kind == "elements" else rule_graph)(program, rules)
    pipe_utf8()
    click.echo("\n".join((as_dot if notation == "dot" else as_mermaid)(drawing)))
