"""Keeps web pages from using a node through their visitor's browser.

A page may send a request to any address, and the browser then names the page's origin. Or the page's site may point its
own name at the node, so that the origin looks right, and that name is then the request's `Host`.
"""

import ipaddress
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

from p2node._http.asgi import Refusal, Scope, header


class Hosts:
    """The names by which a port may be asked for."""

    def __init__(self, names: Iterable[str], *, is_loopback: bool) -> None:
        self._names, self._is_loopback = {"localhost", *(name.lower().removesuffix(".") for name in names)}, is_loopback
        self._is_known = lru_cache(maxsize=64)(self._look_up)

    def _look_up(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            return name in self._names or ipaddress.ip_address(name).is_loopback or not self._is_loopback
        except ValueError:
            return False

    def check(self, scope: Scope) -> None:
        if not self._is_known(header(scope, b"host") or "localhost"):  # Browsers always send one.
            raise Refusal(
                421, "this node does not go by that Host; use its address, or start it with --allow-host NAME"
            )


def check_origin(scope: Scope, *, allows_links: bool = False) -> None:
    """An image, a frame or a link has no `Origin`, but `Sec-Fetch-Site` tells where it is."""
    origin, host = header(scope, b"origin"), header(scope, b"host")
    is_link = allows_links and header(scope, b"sec-fetch-mode") == "navigate"
    if origin not in (None, f"http://{host}", f"https://{host}") or (
        header(scope, b"sec-fetch-site") not in (None, "none", "same-origin") and not is_link
    ):
        raise Refusal(403, "this node refuses requests from web pages of another origin")
