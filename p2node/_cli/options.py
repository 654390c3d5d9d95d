"""Options that several commands share. Each decorator names the parameters that it passes."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from p2node._addresses import DEFAULT_ADDRESS, AddressError, split_address
from p2node._client.progress import DEFAULT_TIMEOUT_S

_Command = TypeVar("_Command", bound=Callable[..., Any])
_LONGEST_TIMEOUT_S = 1e9  # Sockets refuse much more.


def sql_text(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    """An argument that the locale could not decode is taken for UTF-8, as a script is."""
    try:
        return text and text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise click.BadParameter("it is not UTF-8 text") from None


def address(text: str) -> str:
    """The type of an option that takes HOST:PORT."""
    try:
        split_address(text)
    except AddressError as error:
        raise ValueError(str(error)) from None
    return text


def port_or_address(text: str) -> str:
    """The type of an option that takes HOST:PORT, or a port on loopback."""
    return address(f"127.0.0.1:{text}" if text.isdigit() else text)


def host_name(text: str) -> str:
    """The type of an option that takes a HOST alone."""
    try:
        return split_address(f"{text}:0")[0]
    except AddressError:
        raise ValueError(f"{text} is not a host's name, such as db.example.com, without a scheme or a port") from None


def seconds(text: str) -> float:
    """The type of an option that takes a length of time."""
    if math.isnan(number := float(text)) or number <= 0:
        raise ValueError(f"{text} is not a positive number of seconds")
    return min(number, _LONGEST_TIMEOUT_S)


def size(text: str) -> int:
    """The type of an option that takes a number of bytes."""
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise ValueError(f"{text} is not a size, such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def _parse_defines(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    defines: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not name.isidentifier():
            raise click.BadParameter(f"{text!r} is not of the form NAME=VALUE")
        defines.setdefault(name, value if equals else "1")  # The first definition of a macro wins.
    return defines


def combined(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _check_data(context: click.Context, option: click.Parameter, value: Any) -> Any:
    if value and context.params.get("is_temporary" if option.name == "data" else "data"):
        raise click.UsageError("--data keeps data and --temporary does not; give only one of them")
    return value


# data: Path | None, is_temporary: bool
def data_options(data_help: str) -> Callable[[_Command], _Command]:
    return combined(
        click.option("--data", metavar="DIR", type=click.Path(path_type=Path), callback=_check_data, help=data_help),
        click.option(
            "--temporary", "is_temporary", is_flag=True, callback=_check_data, help="Keep nothing after the end."
        ),
    )


# rules: tuple[str, ...]
rules_option = click.option(
    "--rules",
    metavar="FILE",
    multiple=True,
    default=["chord.olg"],
    show_default=False,
    help="A rule file, or the name of a bundled one. May repeat.  [default: chord.olg]",
)

# defines: dict[str, str]
define_option = click.option(
    "-D", "defines", metavar="NAME=VALUE", multiple=True, callback=_parse_defines, help="Define a macro. May repeat."
)

# plugins: tuple[str, ...]
plugin_option = click.option(
    "--plugin",
    "plugins",
    metavar="MODULE_OR_FILE",
    multiple=True,
    help="Python code that adds functions and elements. May repeat.",
)

# defines: dict[str, str], plugins: tuple[str, ...]
compile_options = combined(define_option, plugin_option)

# watches: tuple[str, ...]
watch_option = click.option(
    "--watch", "watches", metavar="RELATION", multiple=True, help="Log what happens to a relation. May repeat."
)


def _or_default_timeout(_context: click.Context, _option: click.Parameter, timeout_s: float | None) -> float:
    return timeout_s or DEFAULT_TIMEOUT_S


# node: str, timeout_s: float, tls: str | None
client_options = combined(
    click.option(
        "--node",
        metavar="HOST:PORT",
        type=address,
        envvar="P2NODE",
        default=DEFAULT_ADDRESS,
        help=f"The node to ask.  [default: $P2NODE, else {DEFAULT_ADDRESS}]",
    ),
    click.option(
        "--timeout",
        "timeout_s",
        metavar="SECONDS",
        type=seconds,
        callback=_or_default_timeout,
        help="How long to wait for each answer.  [default: 30, and anew whenever a statement makes progress]",
    ),
    click.option("--tls", metavar="DIR", help="A key's folder, from keygen.  [default: $P2NODE_TLS]"),
)

_pem_file = click.Path(exists=True, dir_okay=False, path_type=Path)

# http and libsql: str | None, libsql_cert and libsql_key: Path | None, allowed_hosts: tuple[str, ...]
http_options = combined(
    click.option(
        "--http",
        metavar="[HOST:]PORT",
        type=port_or_address,
        help="Serve a status page, /metrics and /health there. Without a HOST, only on loopback.",
    ),
    click.option(
        "--libsql",
        metavar="[HOST:]PORT",
        type=port_or_address,
        help="Serve SQL to libSQL's clients there, over HTTP. Without a HOST, only on loopback.",
    ),
    click.option(
        "--libsql-cert", metavar="FILE", type=_pem_file, help="A certificate chain: --libsql then uses HTTPS."
    ),
    click.option(
        "--libsql-key", metavar="FILE", type=_pem_file, help="Its private key, if that is not in the same file."
    ),
    click.option(
        "--allow-host",
        "allowed_hosts",
        metavar="NAME",
        type=host_name,
        multiple=True,
        help="Another name that --http and --libsql answer to, such as a proxy's. May repeat.",
    ),
)

# insecure: bool
insecure_option = click.option(
    "--insecure",
    is_flag=True,
    help="Listen beyond loopback without encryption. Without --tls, anyone who connects has full control.",
)

node_options = combined(
    rules_option,
    click.option(
        "--listen",
        metavar="HOST:PORT",
        type=address,
        default=DEFAULT_ADDRESS,
        show_default=True,
        help="Where peers and clients connect. Port 0 picks a free one.",
    ),
    click.option(
        "--advertise", metavar="HOST:PORT", type=address, help="How others reach this node, if not at --listen."
    ),
    click.option(
        "--join", "joins", metavar="HOST:PORT", type=address, multiple=True, help="A member to join. May repeat."
    ),
    data_options("Where to keep data.  [default: ./p2node-data/HOST-PORT, if the node runs the database]"),
    click.option(
        "--no-replicas", is_flag=True, help="Hold only LOCAL tables, as an edge machine or a query server does."
    ),
    http_options,
    compile_options,
    watch_option,
    click.option("--tls", metavar="DIR", help="A node key's folder, from keygen. Only key holders can then connect."),
    insecure_option,
    click.option(
        "--memory-limit",
        "memory_limit_bytes",
        metavar="SIZE",
        type=size,
        help="Such as 2G. Past it, statements are refused.  [default: 3/4 of the machine's or the cgroup's memory]",
    ),
    click.option(
        "--wal-limit",
        "wal_limit_bytes",
        metavar="SIZE",
        type=size,
        help="Past it, snapshots are given up to empty the write-ahead log.  [default: 512M, or twice the store]",
    ),
)
