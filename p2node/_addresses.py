"""Addresses on a real network: HOST:PORT for a node, and HOST:PORT/NAME for one of its clients."""

import re

from elements.errors import Error
from elements.values import Value, brief

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 10000
DEFAULT_ADDRESS = f"{DEFAULT_HOST}:{DEFAULT_PORT}"
_HOST_AND_PORT = re.compile(
    r"(?:\[([0-9A-Fa-f:.]{2,45}(?:%\w{1,16})?)\]|((?:[\w-]{1,63}\.){0,16}[\w-]{1,63}\.?)):(\d{1,5})", re.ASCII
)


class AddressError(Error):
    """Text that is no address."""


def split_address(address: Value) -> tuple[str, int]:
    match = _HOST_AND_PORT.fullmatch(address) if isinstance(address, str) else None
    if not match or int(match[3]) > 65535:
        raise AddressError(f"{brief(address)} is not an address of the form HOST:PORT")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
