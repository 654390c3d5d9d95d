"""Prints tuples, as a rule file would write them or as JSON."""

import json
import math

import click

from elements.values import Fact, Value, show

# as_json: bool
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on each line.")


def _to_json(value: Value) -> object:
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, Fact):
        return {"name": value.name, "fields": _to_json(value.fields)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers.
        return {"float": repr(value)}
    return value


def print_tuple(fact: Fact, as_json: bool) -> None:
    try:
        click.echo(json.dumps(_to_json(fact)) if as_json else show(fact))
    except RecursionError:
        raise click.ClickException("a tuple is nested too deeply to print") from None
