"""A run's secret: its file, and the TLS by which two nodes prove it to each other.

Python's TLS takes a shared key only from 3.13 on. So every node derives the same key pair from the
secret, shows the same certificate, and trusts no other.
"""

import codecs
import datetime
import functools
import hashlib
import os
import secrets
import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple

from qfleet.errors import InputError, notify
from qfleet.launch.launchpad.extra import require_installed

_SHORTEST, _LONGEST = 16, 4096  # Bytes. Whoever overhears a handshake can guess at leisure.


def make_secret_file(path: Path) -> None:
    """Writes a random secret that only its owner can read, and that is never seen half written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            print(secrets.token_hex(32), file=draft)
        os.replace(draft.name, path)
    except OSError as error:
        raise InputError(f"Cannot write --secret-file {path}: {error.strerror}.") from None
    notify(f"Made a secret in {path}. Every node needs it, as its --secret-file.")


def read_secret(path: Path) -> bytes:
    """The secret in a file, less the byte-order mark and white space that editors add."""
    try:
        with path.open("rb") as file:
            secret = file.read(2 * _LONGEST).removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        raise InputError(f"Cannot read --secret-file {path}: {error.strerror}.") from None
    if not _SHORTEST <= len(secret) <= _LONGEST:
        raise InputError(
            f"--secret-file {path} must hold {_SHORTEST} to {_LONGEST} characters. "
            "The learner makes such a file if there is none."
        )
    return secret


class Tls(NamedTuple):
    """Both sides of TLS 1.3 among those who know one secret."""

    server: ssl.SSLContext
    client: ssl.SSLContext
    # A server answers only to this, so that a stranger gets no certificate to guess against.
    server_name: str


@functools.cache
def tls_for(secret: bytes) -> Tls:
    derived = hashlib.scrypt(secret, salt=b"qfleet node", n=2**14, r=8, p=1, dklen=48)
    name = f"run-{derived[32:].hex()}"
    server, client = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads a key from nothing else.
        file.write(_key_and_certificate(derived[:32], name))
        for context in (server, client):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(file.name)
            context.load_verify_locations(file.name)

    def check_name(_: object, asked: str | None, __: object) -> int | None:
        is_ours = secrets.compare_digest((asked or "").encode(), name.encode())
        return None if is_ours else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME

    server.sni_callback = check_name
    server.num_tickets = 0
    return Tls(server, client, name)


def _key_and_certificate(seed: bytes, name: str) -> bytes:
    """In PEM. The certificate is valid at any date, so a host's clock does not matter."""
    require_installed("cryptography")
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(seed)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, None)
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.public_bytes(Encoding.PEM)
