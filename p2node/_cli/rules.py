import json
from contextlib import closing
from pathlib import PurePath

import click

from p2node._cli.options import client_options
from p2node._cli.tuples import json_option
from p2node._client.sockets import SocketChannel, keys_in
from p2node._terminal import printable

_FIELDS = "rule", "file", "line", "runs", "derived", "failed", "seconds"


@click.command()
@click.option("--all", "with_idle", is_flag=True, help="Include the rules that have never run.")
@json_option
@client_options
def rules(with_idle: bool, as_json: bool, node: str, timeout_s: float, tls: str | None) -> None:
    """Print the counters and time of a running node's rules, the costliest first."""
    with closing(SocketChannel(node, timeout_s, keys_in(tls))) as channel:
        counters = [dict(zip(_FIELDS, item, strict=True)) for item in channel.request("rules")]
    counters = [each for each in counters if with_idle or each["runs"] or each["derived"] or each["failed"]]
    counters.sort(key=lambda each: -each["seconds"])
    if not as_json:
        click.echo(f"{'ms':>10} {'runs':>11} {'derived':>11} {'failed':>7}  rule")
    for each in counters:
        numbers = f"{each['seconds'] * 1000:10,.2f} {each['runs']:11,} {each['derived']:11,} {each['failed']:7,}"
        name = printable(f"{each['rule']} ({PurePath(each['file']).name}:{each['line']})")
        click.echo(json.dumps(each) if as_json else f"{numbers}  {name}")
