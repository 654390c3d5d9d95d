"""Tells the database how much room its temporary files leave for the store."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from dbops.storage.room import Room
from p2node._network.ticks import tick


async def watch_room(folder: Path) -> None:
    """Unless they are on another disk than this folder."""
    with suppress(OSError):
        is_shared = _temporary_folder().stat().st_dev == folder.stat().st_dev
        while is_shared:
            Room.free_bytes = shutil.disk_usage(folder).free
            await tick()


def _temporary_folder() -> Path:
    """As SQLite chooses it."""
    names = os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp"
    return Path(next((each for each in names if each and os.access(each, os.W_OK | os.X_OK)), "."))
