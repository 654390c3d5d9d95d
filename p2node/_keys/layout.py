"""What a key folder holds, and what a certificate says of its holder."""

from typing import NamedTuple

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "authority.pem", "certificate.pem", "key.pem"
NODE, ADMIN, CLIENT = "node", "admin", "client"


class Holder(NamedTuple):
    """A certificate's organizational unit and common name."""

    role: str
    name: str
