"""The files that make the server speak HTTPS. Mistakes are caught before the model loads."""

import ssl
from typing import NamedTuple, NoReturn

from pintpot.core.text import reading
from pintpot.errors import SettingsError


class Tls(NamedTuple):
    certificate: str
    key: str | None  # None: it is in the certificate's file


def tls_from(certificate: str | None, key: str | None) -> Tls | None:
    if not certificate:
        if key:
            raise SettingsError("--ssl-key-file needs its certificate. Add --ssl-cert-file.")
        return None
    for flag, path in (("--ssl-cert-file", certificate), ("--ssl-key-file", key or certificate)):
        with reading(f"{flag} {path}"):
            open(path, "rb").close()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, _no_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SettingsError(
                f"The key in {key or certificate} is not that of the certificate in {certificate}. "
                "Give the two files that were made together."
            ) from None
        raise SettingsError(
            f"Cannot use {certificate} with {key or 'no key file'}. --ssl-cert-file takes a "
            "certificate and --ssl-key-file its private key, each in PEM form."
        ) from None
    return Tls(certificate, key)


def _no_password() -> NoReturn:
    raise SettingsError(
        "The TLS key has a password. Save it without one: openssl pkey -in KEY -out NEW_KEY"
    )
