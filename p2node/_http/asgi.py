"""What the server and the sites on it have in common."""

import json
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

Scope = dict[str, Any]
Application = Callable[[Scope, Any, Any], Awaitable[None]]
Admit = Callable[[Scope], Application]  # Sees a request before its body is read, and may raise Refusal.

_ADVICE = {
    HTTPStatus.UNAUTHORIZED: "WWW-Authenticate: Bearer\r\n",
    HTTPStatus.SERVICE_UNAVAILABLE: "Retry-After: 1\r\n",
}


class Refusal(Exception):
    """The last answer on a connection. Its body has the form of libSQL's errors, so clients show the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)

    def response(self) -> bytes:
        body = json.dumps({"message": str(self), "code": self.status.phrase.upper().replace(" ", "_")}) + "\n"
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\nConnection: close\r\n{_ADVICE.get(self.status, '')}"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()


def header(scope: Scope, name: bytes) -> str | None:
    """The values of a repeated header are joined, so that none can hide behind another."""
    values = [value for key, value in scope["headers"] if key == name]
    return b", ".join(values).decode("latin-1") if values else None
