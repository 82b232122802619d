"""A scheduler's address, and whether it is safe to use."""

import ipaddress
import os
from urllib.parse import urlsplit

from distributed import Security

from tilewright.kernels.errors import InputError

ADDRESS_VARIABLE = "TILEWRIGHT_SCHEDULER"


def scheduler_address(host: str | None, port: int | None = None, *, insecure: bool = False) -> str:
    """`tcp://HOST:PORT` or `tls://HOST:PORT`. `host` may hold the scheme and port, or be left to the environment."""
    text = (host or os.environ.get(ADDRESS_VARIABLE, "")).strip()
    if not text:
        raise InputError(f"a device needs a Dask scheduler: give its address with --scheduler or {ADDRESS_VARIABLE}")
    try:
        parts = urlsplit(text if "://" in text else f"tcp://{text}")
        scheme, name, port = parts.scheme, parts.hostname, port or parts.port
    except ValueError:
        scheme, name = "", None
    if scheme not in ("tcp", "tls") or not name or not port:
        raise InputError(f"{text!r} is not a scheduler's address: write tls://HOST:PORT or tcp://HOST:PORT")
    address = f"{scheme}://[{name}]:{port}" if ":" in name else f"{scheme}://{name}:{port}"
    if scheme == "tcp" and not insecure and not _is_loopback(name):
        raise InputError(
            f"{address} has no TLS, and whoever reaches a Dask scheduler can run code on every machine that uses it: "
            "use tls://, or pass --insecure on a network that you trust"
        )
    return address


def security_for(address: str, role: str, security: Security | None) -> Security:
    """`security`, or else what Dask's configuration says. `role` is `client` or `worker`."""
    security = security or Security()
    if address.startswith("tls://"):
        files = security.get_tls_config_for_role(role)
        if not files["ca_file"] or not files["cert"]:
            settings = ("CA_FILE", f"{role.upper()}__CERT", f"{role.upper()}__KEY")
            variables = ", ".join(f"DASK_DISTRIBUTED__COMM__TLS__{setting}" for setting in settings)
            flags = ", or pass --tls-ca-file, --tls-cert and --tls-key" if role == "worker" else ""
            raise InputError(f"{address} needs certificates: set {variables}{flags}")
        try:
            security.get_connection_args(role)
        except OSError as error:
            raise InputError(f"the TLS certificates or key cannot be read ({error}): check their paths") from None
    elif security.require_encryption:
        raise InputError(f"TLS is configured, but {address} does not use it: write the address with tls://")
    return security


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
