"""What is installed for another interpreter, found without running it."""

import os
from collections.abc import Iterator, Mapping, Sequence

from muster.system.files import listing, read, which


def prefix_of(python: str, environ: Mapping[str, str]) -> str:
    return os.path.dirname(os.path.dirname(which(python, environ) or python))


def site_folders(prefix: str, environ: Mapping[str, str]) -> Iterator[str]:
    yield from filter(os.path.isabs, environ.get("PYTHONPATH", "").split(os.pathsep))
    lines = (line.partition("=") for line in read(f"{prefix}/pyvenv.cfg").splitlines())
    venv = {key.strip(): value.strip() for key, _, value in lines}
    versions = [os.path.basename(path) for path in listing(f"{prefix}/lib") if "/lib/python3." in path]
    prefixes = [prefix]
    if venv.get("include-system-site-packages", "true") == "true":
        base = os.path.dirname(venv.get("home", f"{prefix}/bin"))
        prefixes += [f"{environ.get('HOME')}/.local", f"{base}/local", base]
    folders = (
        f"{root}/lib/{version}/{kind}-packages"
        for root in prefixes
        for version in versions
        for kind in ("site", "dist")
    )
    yield from dict.fromkeys(map(os.path.realpath, filter(os.path.isdir, folders)))


def torch_source(sites: Sequence[str], name: str) -> str:
    """The start of one of torch's files."""
    return next(filter(None, (read(f"{site}/torch/{name}") for site in sites)), "")
