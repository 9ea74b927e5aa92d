"""TLS for the connections to Redis."""

import ssl
from pathlib import Path
from typing import Any

from hotrow.common.errors import HotrowError
from hotrow.hps_config.stores import VolatileDb, split_addresses

# OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH.
_NAME_MISMATCHES = (62, 64)


def _tls_context(settings: VolatileDb) -> ssl.SSLContext:
    """As in HPS, only the configured authority is trusted. redis-py would add the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = settings.tls_verify_server_name
    authority, own = Path(settings.tls_ca_certificate), Path(settings.tls_client_certificate)
    try:
        if authority.is_dir():
            context.load_verify_locations(capath=authority)
        else:
            context.load_verify_locations(cafile=authority)
    except OSError as error:
        raise HotrowError(
            f"tls_ca_certificate: cannot load {authority}, expected PEM or a folder: {error}"
        ) from None
    try:
        if own.is_file():
            # Without the empty password, OpenSSL would prompt for one on the terminal.
            context.load_cert_chain(own, settings.tls_client_key, password="")
    except OSError as error:
        raise HotrowError(
            f"tls_client_certificate, tls_client_key: cannot load {own} and "
            f"{settings.tls_client_key}, expected PEM with no passphrase: {error}"
        ) from None
    return context


def _accepted_names(settings: VolatileDb, host: str) -> list[str]:
    """The names that the certificate of the node at `host` may be for."""
    name = settings.tls_server_name_identification
    if name and "tls_server_name_identification" in settings.model_fields_set:
        return [name]
    # A Cluster may announce its nodes by IP address, while they share the configured host's name.
    hosts = [host, *(configured for configured, _ in split_addresses(settings.address))]
    return list(dict.fromkeys([name, *hosts] if name else hosts))


def tls_connection_class(redis: Any, settings: VolatileDb) -> type:
    """A connection class for the module `redis` that sends and checks the server's name."""
    context = _tls_context(settings)

    class NamedConnection(redis.Connection):  # type: ignore[misc]
        def _connect(self) -> ssl.SSLSocket:
            names = _accepted_names(settings, self.host)
            for name in names:
                try:
                    return context.wrap_socket(super()._connect(), server_hostname=name)
                except ssl.SSLCertVerificationError as error:
                    if error.verify_code not in _NAME_MISMATCHES:
                        raise
            raise redis.ConnectionError(
                f"the server's certificate is not for {' or '.join(names)}; "
                "set tls_server_name_identification to the name that it is for"
            )

    return NamedConnection
