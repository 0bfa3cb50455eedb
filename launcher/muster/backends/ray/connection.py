"""Connects to a running cluster as a Ray driver, or says why that cannot be."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.util import find_spec

from muster.backends.ray.address import knock
from muster.errors import MusterError

NAMESPACE = "muster"  # a driver that names none gets a new one, and never sees an earlier job's group

OLDEST = (2, 57)  # as in pyproject.toml. Before it, Ray's tables lack what muster reads

_SETTINGS = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call made without a connection would start a cluster
    "RAY_BACKEND_LOG_LEVEL": "fatal",
}


def require_ray() -> None:
    spec = find_spec("ray")
    if not (spec and spec.origin):  # a mere folder of that name has none
        raise MusterError(f"Ray is not installed for {sys.executable}. Run `pip install 'ray[default]'`.")


def import_ray() -> None:
    """Ctrl-C has to wait: half imported, Ray would end with a traceback."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        version = import_module("ray").__version__
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        needed = ".".join(map(str, OLDEST))
        raise MusterError(f"muster needs Ray {needed} or later, and this is {version}. Upgrade it on every node.")


def refusal(address: str) -> MusterError:
    return MusterError(
        f"the Ray cluster at {address} did not accept this host's token, or there is none. Put the one that "
        "`ray get-auth-token` prints on the head into ~/.ray/auth_token or RAY_AUTH_TOKEN. "
        "For a cluster without tokens, set RAY_AUTH_MODE=disabled."
    )


@contextmanager
def connected(address: str) -> Iterator[None]:
    require_ray()
    if "://" in address or not knock(address):
        raise MusterError(
            f"{address} is not the address of a Ray head. On a node of the cluster, give HOST:PORT, as in "
            "head:6379; from elsewhere, use `muster submit` with the dashboard's address."
        )
    with redirect_stdout(sys.stderr):  # Ray prints the cluster's troubles there, and stdout is the job's
        with _undone():
            os.environ.update(_SETTINGS)
            import_ray()
            _connect(address)
        import ray

        try:
            yield
        finally:
            ray.shutdown()  # left to the exit, this would sleep for half a second


def _connect(address: str) -> None:
    import ray
    from ray._private.services import find_node_ids
    from ray._raylet import GcsClient

    try:
        nodes = GcsClient(address=address).get_all_node_info(timeout=30)
        if find_node_ids().isdisjoint(node.hex() for node in nodes):
            raise MusterError(
                f"this host is not a node of the Ray cluster at {address}, and Ray takes drivers only on "
                "its nodes. Run this on one, or use `muster submit`."
            )
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise refusal(address) from None
    except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
        raise MusterError(
            f"cannot connect to Ray at {address}: {str(error).strip()}\n"
            "Check that the cluster is sound, and has the same versions of Ray and Python as this host."
        ) from None


@contextmanager
def _undone() -> Iterator[None]:
    """As it connects, Ray logs what it also raises, edits the environment and takes SIGTERM."""
    environ, on_term, stderr = dict(os.environ), signal.getsignal(signal.SIGTERM), os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.environ.clear()
        os.environ.update(environ)
        signal.signal(signal.SIGTERM, on_term)
