"""A node's options, other than its rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    listen: str
    advertise: str | None
    joins: Sequence[str]
    data: Path | None
    is_temporary: bool
    watches: Sequence[str]
    http: str | None
    libsql: str | None
    libsql_cert: Path | None
    libsql_key: Path | None
    allowed_hosts: Sequence[str]
    insecure: bool
    tls: str | None
    memory_limit_bytes: int | None
    wal_limit_bytes: int | None
