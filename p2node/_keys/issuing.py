"""Makes a cluster's certificate authority, and the keys that it signs."""

import os
import re
import secrets
import shutil
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from elements.errors import Error
from p2node._keys.layout import ADMIN, AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, NODE, Holder
from p2node._syncing import make_folder, sync_file, sync_folder

AUTHORITY_FOLDER = "ca"
_NAME = re.compile(r"[a-z0-9][a-z0-9_.@-]{0,63}")
_CLOCK_LEEWAY = timedelta(days=1)
_LIFETIME = timedelta(days=30 * 365)  # An expiry would stop a cluster that nobody looks after. Revoke instead.


def found(folder: Path) -> list[Path]:
    """Make an authority, a key for the nodes and one for an admin. Returns their folders."""
    for name in AUTHORITY_FOLDER, NODE, ADMIN:
        _check_free(folder / name)
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"p2node cluster {secrets.token_hex(8)}")])
    certificate = (
        _draft(subject, key, subject, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    _write(folder / AUTHORITY_FOLDER, key, {AUTHORITY_FILE: certificate})
    return [folder / AUTHORITY_FOLDER, issue(folder, Holder(NODE, NODE)), issue(folder, Holder(ADMIN, ADMIN))]


def issue(folder: Path, holder: Holder) -> Path:
    """Add a key that the folder's authority has signed. Returns its folder."""
    check_name(holder.name)
    authority, authority_key = read_authority(folder / AUTHORITY_FOLDER)
    _check_free(folder / holder.name)
    key = ec.generate_private_key(ec.SECP256R1())
    parts = {NameOID.ORGANIZATIONAL_UNIT_NAME: holder.role, NameOID.COMMON_NAME: holder.name}
    subject = x509.Name([x509.NameAttribute(*part) for part in parts.items()])
    # Only a node's certificate is good for a server, so no client can pose as a node to others.
    purposes = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if holder.role == NODE else [])]
    certificate = (
        _draft(subject, key, authority.subject, authority_key)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    _write(folder / holder.name, key, {AUTHORITY_FILE: authority, CERTIFICATE_FILE: certificate})
    return folder / holder.name


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Error(f"{name!r} cannot be a key's name: use up to 64 small letters, digits and _ . @ -")


def role_of(folder: Path) -> str | None:
    """None if there is no such key."""
    try:
        subject = x509.load_pem_x509_certificate((folder / CERTIFICATE_FILE).read_bytes()).subject
        (role,) = subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise Error(f"cannot read the key in {folder}: {getattr(error, 'strerror', None) or error}") from None
    return str(role.value)


def _check_free(folder: Path) -> None:
    if os.path.lexists(folder):
        raise Error(f"{folder} already exists, and keys are never overwritten")


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, issuer: x509.Name, issuer_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_LEEWAY)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
    )


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def read_authority(folder: Path) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    try:
        certificate = x509.load_pem_x509_certificate((folder / AUTHORITY_FILE).read_bytes())
        key = serialization.load_pem_private_key((folder / KEY_FILE).read_bytes(), password=None)
    except FileNotFoundError as error:
        raise Error(f"there is no {error.filename}; first run p2node keygen {folder.parent}") from None
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"cannot read the authority in {folder}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
        raise Error(f"the key in {folder} does not belong to its certificate")
    return certificate, key


def _write(folder: Path, key: ec.EllipticCurvePrivateKey, certificates: dict[str, x509.Certificate]) -> None:
    """The folder appears whole, even after a loss of power, and is never open to others."""
    pem = serialization.Encoding.PEM
    try:
        make_folder(folder.parent)
        draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
        try:
            (draft / KEY_FILE).touch(mode=0o600)
            (draft / KEY_FILE).write_bytes(
                key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            )
            for name, certificate in certificates.items():
                (draft / name).write_bytes(certificate.public_bytes(pem))
            for file in draft.iterdir():
                sync_file(file)
            sync_folder(draft)
            draft.rename(folder)
            sync_folder(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from None
