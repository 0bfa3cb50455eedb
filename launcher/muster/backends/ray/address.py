"""Which Ray cluster is meant, and whether anything answers there. None of this can start one."""

import os
import socket
from urllib.parse import urlsplit

from muster.errors import MusterError
from muster.job.spec import RayOptions
from muster.schedulers.ray import job_config

PRIVATE_FOLDER = "muster-ray-"  # of a cluster that muster has brought up for one program

_PREFACE, _SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"


def given(options: RayOptions) -> str | None:
    # A profile's address of the dashboard is shipped with a submitted job, and has served its purpose.
    is_spent = job_config(os.environ) and "://" in (options.address or "")
    address = None if is_spent else options.address
    if not address and (address := os.environ.get("RAY_ADDRESS", "")).startswith("http") and running():
        return None  # that dashboard's address is for submitting
    return None if address in ("", "auto") else address


def running() -> str | None:
    """The cluster that this host is a node of."""
    import psutil

    found = {
        word.partition("=")[2]
        for process in psutil.process_iter(["cmdline"])
        for argv in [process.info["cmdline"] or [""]]
        if argv[0].endswith("/raylet") and not any(PRIVATE_FOLDER in word for word in argv)
        for word in argv
        if word.startswith("--gcs-address=")
    }
    if len(found) > 1:
        raise MusterError(f"several Ray clusters run here: {', '.join(sorted(found))}. Give --ray-address.")
    return next(iter(found), None)


def find(options: RayOptions) -> str:
    if address := given(options) or running():
        return address
    raise MusterError(
        "no Ray cluster is running on this host, and none was named. Give --ray-address, or start one with `ray start`."
    )


def knock(address: str) -> bool:
    """Fail at once where Ray would try for minutes. Returns whether it may be a head, which speaks HTTP/2."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port or {"http": 80, "https": 443}.get(url.scheme)
    except ValueError:
        host = port = None
    if not (host and port):
        raise MusterError(
            f"{address!r} is no Ray address. Give HOST:PORT, as in head:6379, or for `muster submit` "
            "the dashboard's, as in http://head:8265."
        )
    try:
        with socket.create_connection((host, port), timeout=15) as link:
            if url.scheme or os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return not url.scheme
            link.sendall(_PREFACE)
            return link.recv(9)[3:4] == _SETTINGS_FRAME
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise MusterError(
            f"no Ray cluster answers at {address}: {why}. Check the address, and that the cluster is up."
        ) from None
