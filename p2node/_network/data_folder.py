"""Where a node keeps its store, which it also tells its user."""

from itertools import count
from pathlib import Path

from elements.errors import Error
from p2node._addresses import split_address
from p2node._network import log
from p2node._network.settings import Settings
from p2node._syncing import make_folder

DEFAULT_PARENT = "p2node-data"


def choose_folder(settings: Settings, address: str, *, has_database: bool) -> Path | None:
    """None stands for a temporary folder."""
    if settings.data:
        return settings.data
    if settings.is_temporary or not has_database:
        cause = "--temporary" if settings.is_temporary else "no --data directory"
        log.say(f"{cause}: nothing is kept when this node stops")
        return None
    host, port = split_address(address)
    name = f"{host.lower().replace(':', '_')}-{port}"  # Tools such as scp and tar read a colon as the end of a host.
    folder, advice = Path(DEFAULT_PARENT, name), "--data chooses another folder, and --temporary keeps nothing"
    try:
        if not split_address(settings.advertise or settings.listen)[1] and not split_address(settings.listen)[1]:
            numbers = count(2)
            while folder.exists():  # Another node's, which had this port by chance.
                folder = Path(DEFAULT_PARENT, f"{name}-{next(numbers)}")
            advice = "the next start picks another port, so pass this folder as --data then"
        make_folder(folder)
    except OSError as error:
        raise Error(
            f"cannot keep data in ./{folder}: {error.strerror}; choose a folder with --data, or say --temporary"
        ) from None
    log.say(f"keeping data in {folder.absolute()}; {advice}")
    return folder
