"""Gets what a node needs from its machine: keys, a port, a data directory and resources."""

import gc
import ipaddress
import socket
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from elements.errors import Error, Refused
from p2node._addresses import join_address, split_address
from p2node._disk import open_disk
from p2node._disk.write_ahead_log import LEAST_LIMIT_BYTES
from p2node._garbage import ALLOCATIONS_PER_COLLECTION
from p2node._network import descriptors, log, memory, tcp
from p2node._network.data_folder import choose_folder
from p2node._network.gate import Gate
from p2node._network.process import Process
from p2node._network.rulebook import Rulebook
from p2node._network.settings import Settings

if TYPE_CHECKING:
    from p2node._http.libsql import LibsqlPort

_THREAD_SWITCH_S = 0.0002  # A job's thread can keep a step waiting so long after each call. Python's default is 5 ms.
_ONLY_LOOPBACK = (
    "beyond loopback, anyone who connects has full control of the node. "
    "Pass --tls with keys from p2node keygen, or --insecure if you trust the network"
)


def launch(rulebook: Rulebook, settings: Settings) -> None:
    """Return after SIGINT or SIGTERM. Raises Error if the node cannot start, or halts."""
    for warning in rulebook.program.warnings:
        log.say(warning)
    for name in settings.watches:
        try:
            rulebook.check_name(name, is_table=False)
        except Refused as error:
            log.say(f"warning: --watch: {error}")
    if settings.wal_limit_bytes is not None and settings.wal_limit_bytes < LEAST_LIMIT_BYTES:
        raise Error(f"a node needs a --wal-limit of at least {LEAST_LIMIT_BYTES >> 20}M")
    _check_http(rulebook, settings)
    descriptors.raise_limit()
    gate = _gate(settings.tls)
    settings = replace(settings, memory_limit_bytes=memory.set_limit(settings.memory_limit_bytes))
    only_loopback = "" if settings.insecure or settings.tls else _ONLY_LOOPBACK
    with tcp.listen(settings.listen, "--listen", only_loopback=only_loopback) as listener:
        address = _advertised_address(settings, listener)
        libsql = _libsql_port(settings, gate)
        with open_disk(choose_folder(settings, address, has_database=rulebook.has_database), log.say) as disk:
            _tune_process()
            Process(rulebook, settings, address, disk, gate, libsql).run(listener)


def _check_http(rulebook: Rulebook, settings: Settings) -> None:
    if settings.libsql and not rulebook.has_database:
        raise Error("--libsql serves SQL, and these rules have no database; add --rules chord.olg, or leave it out")
    if settings.libsql_key and not settings.libsql_cert:
        raise Error("--libsql-key needs its certificate, in --libsql-cert")
    if settings.libsql_cert and not settings.libsql:
        raise Error("--libsql-cert is for the port of --libsql, which is not given")


def _libsql_port(settings: Settings, gate: Gate) -> "LibsqlPort | None":
    if settings.libsql is None:
        return None
    from p2node._http.libsql import LibsqlPort

    return LibsqlPort(settings.libsql, settings, gate)


def _gate(folder: str | None) -> Gate:
    if folder is None:
        return Gate(None)
    from p2node._keys.tls import Keys

    return Gate(Keys(folder))


def _advertised_address(settings: Settings, listener: socket.socket) -> str:
    bound_host, bound_port, *_ = listener.getsockname()
    if not settings.advertise and ipaddress.ip_address(bound_host).is_unspecified:
        raise Error(f"others cannot reach a node at {settings.listen}; say where they can with --advertise HOST:PORT")
    host, port = split_address(settings.advertise or settings.listen)
    return join_address(host, port or bound_port)


def _tune_process() -> None:
    sys.setswitchinterval(_THREAD_SWITCH_S)
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    gc.freeze()  # The modules and the program stay, so collections need not walk them.
