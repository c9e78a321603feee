"""A farm's own certificate authority, and its servers' certificate."""

import ipaddress
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from slotwise.common.errors import InputError, quoted
from slotwise.common.home import write_private
from slotwise.common.outfiles import write_whole

MAX_HOSTS = 100

_AUTHORITY_LIFETIME = timedelta(days=20 * 365)
# The longest that Apple's systems accept.
_SERVER_LIFETIME = timedelta(days=825)
# A machine whose clock is behind should not find the certificate not yet valid.
_BACKDATING = timedelta(days=1)

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DNS_NAME = re.compile(r"(?=.{1,253}$)(\*\.)?([\w-]{1,63}\.)*(?!\d+$)[\w-]{1,63}", re.ASCII)

_PEM = serialization.Encoding.PEM
Key = ec.EllipticCurvePrivateKey


def clean_host(text: str) -> str:
    host = text.strip().lower().removesuffix(".")
    try:
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        if _DNS_NAME.fullmatch(host):
            return host
    else:
        if not address.is_unspecified:
            return str(address)
    raise InputError(
        f"{quoted(text)} is not a host; give the name or address that other machines use, "
        "without a port"
    )


def issue(folder: Path, hosts: Sequence[str]) -> datetime:
    """Writes `server.pem` and `server-key.pem`, and returns when they expire.

    The authority in `ca.pem` and `ca-key.pem` is made once, so that what trusts it goes on working.
    """
    if len(hosts) > MAX_HOSTS:
        raise InputError(f"a certificate can have at most {MAX_HOSTS} hosts")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    authority, authority_key = _authority(folder)
    key = ec.generate_private_key(ec.SECP256R1())
    names = [_alternative_name(host) for host in dict.fromkeys([*hosts, *_LOOPBACK])]
    certificate = (
        _builder(_name("Slotwise server"), key, _SERVER_LIFETIME)
        .issuer_name(authority.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            critical=False,
        )
        .sign(authority_key, hashes.SHA256())
    )
    _write(folder, "server", certificate, key)
    return certificate.not_valid_after_utc


def _authority(folder: Path) -> tuple[x509.Certificate, Key]:
    if (folder / "ca.pem").exists():
        return _load_authority(folder)
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("Slotwise farm authority")
    only_signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _builder(name, key, _AUTHORITY_LIFETIME)
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(only_signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )
    _write(folder, "ca", certificate, key)
    return certificate, key


def _load_authority(folder: Path) -> tuple[x509.Certificate, Key]:
    try:
        certificate = x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes())
        key = serialization.load_pem_private_key((folder / "ca-key.pem").read_bytes(), None)
        if isinstance(key, Key) and key.public_key() == certificate.public_key():
            return certificate, key
    except (FileNotFoundError, TypeError, ValueError):
        pass
    raise InputError(
        f"ca.pem and ca-key.pem in {folder} are not an authority that this command made; "
        "restore them, or use another folder"
    )


def _builder(subject: x509.Name, key: Key, lifetime: timedelta) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - _BACKDATING
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write(folder: Path, stem: str, certificate: x509.Certificate, key: Key) -> None:
    secret = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_private(folder / f"{stem}-key.pem", secret)
    with write_whole(folder / f"{stem}.pem") as file:
        file.write(certificate.public_bytes(_PEM))
