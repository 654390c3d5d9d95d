"""Mutual TLS 1.3, without I/O, so that blocking and non-blocking sockets share it."""

import os
import ssl
from _thread import allocate_lock
from pathlib import Path
from typing import Any

from p2node._errors import ProgrammingError
from p2node._keys.layout import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, Holder
from p2node._wire import READ_BYTES, ProtocolError, Rejected, Tunnel

_STRANGERS = "the two ends have keys from different runs of p2node keygen"
_CAUSES = {
    "WRONG_VERSION_NUMBER": "the other end does not use TLS; leave out --tls, or start the node with it",
    "TLSV1_ALERT_UNKNOWN_CA": _STRANGERS,
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "the other end has no certificate",
}
_UNKNOWN_AUTHORITY_CODES = 19, 20
_WRONG_PURPOSE_CODE = 26


class Keys:
    """One folder that `p2node keygen` wrote."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        for name in AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE:
            if not os.access(self.folder / name, os.R_OK):
                raise ProgrammingError(
                    f"cannot read {self.folder / name}; TLS needs one key's folder, such as DIR/node or DIR/admin "
                    "from p2node keygen DIR"
                )
        self._contexts = {False: self._context(ssl.PROTOCOL_TLS_CLIENT)}

    def _context(self, protocol: Any) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # A node may restart on any address. Its certificate says that it is one.
        context.verify_mode = ssl.CERT_REQUIRED
        if protocol == ssl.PROTOCOL_TLS_SERVER:
            context.num_tickets = 0  # Every connection shows its certificate.
        try:
            context.load_verify_locations(self.folder / AUTHORITY_FILE)
            context.load_cert_chain(self.folder / CERTIFICATE_FILE, self.folder / KEY_FILE, password="")
        except OSError as error:
            cause = in_words(error) if isinstance(error, ssl.SSLError) else error.strerror
            raise ProgrammingError(f"cannot use the keys in {self.folder}: {cause}") from None
        return context

    def tunnel(self, *, is_server: bool = False) -> "TlsTunnel":
        if is_server not in self._contexts:
            self._contexts[is_server] = self._context(ssl.PROTOCOL_TLS_SERVER)
        return TlsTunnel(self._contexts[is_server], is_server)

    def holder(self) -> Holder:
        """Found by shaking hands with itself, which also shows that the keys would work."""
        client, server = self.tunnel(), self.tunnel(is_server=True)
        try:
            while not server.holder:
                server.open(client.seal(b""))
                client.open(server.seal(b""))
        except ProtocolError as error:
            raise ProgrammingError(f"a node cannot use the keys in {self.folder}: {error}") from None
        return server.holder


class TlsTunnel(Tunnel):
    def __init__(self, context: ssl.SSLContext, is_server: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        self._early = b""  # Sealed once the other end is known.
        self._lock = allocate_lock()  # A client's `interrupt` writes while another thread reads.
        self._shake_hands()

    def seal(self, data: bytes | bytearray) -> bytes:
        with self._lock:
            if not self.holder:
                self._early += data
            elif data:
                try:
                    self._tls.write(data)
                except ssl.SSLError as error:
                    raise ConnectionError(f"TLS failed: {in_words(error)}") from None
            return self._outgoing.read()

    def open(self, data: bytes) -> bytes:
        with self._lock:
            self._incoming.write(data)
            opened = b""
            try:
                if not self.holder:
                    self._shake_hands()
                while self.holder and self._incoming.pending:
                    if not (record := self._tls.read(READ_BYTES)):
                        if opened:
                            break
                        raise ProtocolError("the connection was closed")  # Whatever follows would only pile up.
                    opened += record
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                raise _explained(error) from None
            return opened

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return
        certificate: Any = self._tls.getpeercert()
        subject = dict(pair for part in certificate["subject"] for pair in part)
        self.holder = Holder(subject.get("organizationalUnitName", ""), subject.get("commonName", ""))
        if self._early:
            self._tls.write(self._early)


def in_words(error: ssl.SSLError) -> str:
    return (getattr(error, "reason", None) or "a damaged file").lower().replace("_", " ")


def _explained(error: ssl.SSLError) -> ProtocolError:
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _UNKNOWN_AUTHORITY_CODES:
            return Rejected(_STRANGERS)
        if error.verify_code == _WRONG_PURPOSE_CODE:
            return Rejected("the certificate is a client's, not a node's")
        return Rejected(f"a certificate was refused: {error.verify_message}")
    if error.reason in _CAUSES:
        return Rejected(_CAUSES[error.reason])
    return ProtocolError(f"TLS failed: {in_words(error)}")
