"""The memory that Linux's control groups allow this process, as in a container or a systemd unit."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}


def memory_limits(process: Path = Path("/proc/self")) -> Iterator[int]:
    """Those of its own group and of every ancestor that it can see. They all apply."""
    for file in _limit_files(process):
        with suppress(OSError, ValueError):  # A group without a limit has no such file, or says "max".
            yield int(file.read_text())


def _limit_files(process: Path) -> Iterator[Path]:
    try:
        groups, mounts = ((process / name).read_text(errors="replace").splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    # Version 2 has one hierarchy, which names no controller.
    own = {name: Path(path) for _, names, path in (line.split(":", 2) for line in groups) for name in names.split(",")}
    for mount in mounts:
        fields = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in mount.split(" ")]
        root, place, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        group = own.get("" if kind == "cgroup2" else "memory")
        if kind in _LIMIT_FILES and group and group.is_relative_to(root) and ".." not in group.parts:
            inner = group.relative_to(root)  # A container's mount may start at its own group.
            yield from (place / each / name for each in (inner, *inner.parents) for name in _LIMIT_FILES[kind])
