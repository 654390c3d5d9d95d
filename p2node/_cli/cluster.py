import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import click

from elements.errors import Error
from p2node._addresses import split_address
from p2node._cli.options import compile_options, data_options, http_options, insecure_option, rules_option, watch_option
from p2node._cli.signals import interrupt_once
from p2node._client.sockets import connect
from p2node._local_cluster import LocalCluster, NodeProcess

_POLL_S = 0.25
_say = partial(click.echo, err=True)


@click.command()
@click.option(
    "-n", "--nodes", "count", metavar="N", type=click.IntRange(1, 256), default=3, show_default=True, help="How many."
)
@click.option(
    "--port",
    metavar="PORT",
    type=click.IntRange(0, 65535 - 256),
    default=10000,
    show_default=True,
    help="The first node's port; the others follow it. 0 picks free ones.",
)
@data_options("Keep data in DIR/node1, DIR/node2 and so on.  [default: ./p2node-data/HOST-PORT for each node]")
@rules_option
@http_options
@insecure_option
@compile_options
@watch_option
def cluster(
    count: int,
    port: int,
    data: Path | None,
    is_temporary: bool,
    rules: tuple[str, ...],
    http: str | None,
    libsql: str | None,
    libsql_cert: Path | None,
    libsql_key: Path | None,
    allowed_hosts: tuple[str, ...],
    insecure: bool,
    defines: dict[str, str],
    plugins: tuple[str, ...],
    watches: tuple[str, ...],
) -> None:
    """Run a ring of processes on this machine, until Ctrl-C.

    --http and --libsql give the first node's ports, and the others follow them.
    """
    macros = [f"{name}={value}" for name, value in defines.items()]
    passed_on = {"--rules": rules, "-D": macros, "--plugin": plugins, "--watch": watches, "--allow-host": allowed_hosts}
    arguments = [word for option, values in passed_on.items() for value in values for word in (option, value)]
    files = {"--libsql-cert": libsql_cert, "--libsql-key": libsql_key}
    arguments += [f"{option}={file}" for option, file in files.items() if file]
    arguments += [flag for flag, is_set in (("--temporary", is_temporary), ("--insecure", insecure)) if is_set]
    ports = {option: address for option, address in (("--http", http), ("--libsql", libsql)) if address}
    _check_ports({"--port": port} | {option: split_address(first)[1] for option, first in ports.items()}, count)
    interrupt_once()
    with (
        suppress(KeyboardInterrupt),
        LocalCluster(arguments, data=data, first_port=port, ports=ports, on_log=_say) as local,
    ):
        try:
            local.start(count)
        except Error as error:
            raise Error(str(error).partition(";")[0]) from None  # Its log has been shown already.
        for number, node in enumerate(local.nodes, 1):
            _say(f"node{number} is process {node.process.pid}")
            click.echo(f"ready {node.address}")
        _say("Ctrl-C stops every node.")
        _warn_of_absent_members(local.nodes)
        _report_ends(local.nodes)


def _check_ports(firsts: dict[str, int], count: int) -> None:
    starts = sorted((first, option) for option, first in firsts.items() if first)
    for (first, option), (following, other) in pairwise([*starts, (65536, "the end of the range of ports")]):
        if first + count > following:
            raise click.UsageError(f"{option} needs the ports {first} to {first + count - 1}, which run into {other}")


def _warn_of_absent_members(nodes: list[NodeProcess]) -> None:
    with suppress(Error), connect(nodes[0].address) as db:  # The nodes may run no database.
        ((members,),) = db.execute("SELECT count(*) FROM p2_nodes")
        if members > len(nodes):
            _say(
                f"warning: the stored cluster has {members} members, and this starts only {len(nodes)}, so tables may "
                f"be unavailable. Start it with -n {members}; p2node leave then makes it smaller."
            )


def _report_ends(nodes: list[NodeProcess]) -> None:
    """The others go on when one node ends: killing one is how to watch a ring repair itself."""
    running = dict(enumerate(nodes, 1))
    while running:
        time.sleep(_POLL_S)
        for number, node in list(running.items()):
            if (status := node.process.poll()) is not None:
                del running[number]
                _say(f"node{number} ended with {f'signal {-status}' if status < 0 else f'status {status}'}")
    raise Error("every node has ended")
