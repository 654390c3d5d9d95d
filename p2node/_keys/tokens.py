"""Bearer tokens: JWTs that the cluster's authority signs. Every node has its public key, and none can make one."""

import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

import jwt
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from elements.errors import Error
from p2node._keys import issuing
from p2node._keys.layout import ADMIN, AUTHORITY_FILE, CLIENT, Holder
from p2node._wire import Rejected

_ALGORITHM, _AUDIENCE = "ES256", "p2node"
_REMEMBERED = 1024  # A signature takes longer to check than a row to read.


class Token(NamedTuple):
    holder: Holder
    expires_at: int  # In Unix time.


def issue(folder: Path, name: str, lifetime_s: float) -> tuple[str, Token]:
    """The token is an admin's if the folder has an admin key of that name. Any other name needs no key."""
    issuing.check_name(name)
    _, key = issuing.read_authority(folder / issuing.AUTHORITY_FOLDER)
    role = issuing.role_of(folder / name) or CLIENT
    if role not in (ADMIN, CLIENT):
        raise Error(f"{name} is a node's key, and tokens are for clients and admins")
    token = Token(Holder(role, name), round(time.time() + lifetime_s))
    return jwt.encode({"aud": _AUDIENCE, "sub": name, "role": role, "exp": token.expires_at}, key, _ALGORITHM), token


class Verifier:
    def __init__(self, folder: Path) -> None:
        """`folder` is that of any key of the cluster."""
        authority = x509.load_pem_x509_certificate((folder / AUTHORITY_FILE).read_bytes())
        self._key = cast(ec.EllipticCurvePublicKey, authority.public_key())
        self._read = lru_cache(_REMEMBERED)(self._decode)

    def verify(self, text: str) -> Token:
        """Raises Rejected, whose message holds no part of the token."""
        if (token := self._read(text)).expires_at <= time.time():
            raise Rejected("the token has expired")
        return token

    def _decode(self, text: str) -> Token:
        try:
            claims = jwt.decode(
                text,
                self._key,
                [_ALGORITHM],
                {"require": ["sub", "role", "exp"], "verify_exp": False},
                audience=_AUDIENCE,
            )
        except jwt.InvalidSignatureError:
            raise Rejected("the token was not signed by this cluster's authority") from None
        except jwt.InvalidTokenError:
            raise Rejected("the token is not one that p2node keygen made") from None
        return Token(Holder(claims["role"], claims["sub"]), claims["exp"])
