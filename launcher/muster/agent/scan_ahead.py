"""The fork server's scan of the script, made ahead of the job, on the driver's machine."""

import os
import subprocess
import sys
from collections.abc import Mapping

from muster.agent.preload_denylist import PreloadDenylist, Read
from muster.errors import MusterError
from muster.forkserver.rank import first_path_entry
from muster.forkserver.scan import Scan, read_source
from muster.frozen import earlier, pack
from muster.frozen.inside.view import read_file
from muster.job.spec import JobSpec


def scan_ahead(spec: JobSpec, environ: Mapping[str, str]) -> Scan:
    program = spec.program
    path = first_path_entry(program.kind, program.target) + _search_path(spec, environ)
    # A job that comes out of the queue is to be judged by the code that it will run.
    digest = None if spec.environment.live_code else earlier.find(program, environ).digest
    texts = dict(pack.files_in(packed)) if digest and (packed := earlier.pack_of(digest)) else {}

    def read(file: str) -> bytes | None:
        return bytes(texts[real]) if texts and (real := os.path.realpath(file)) in texts else read_source(file)

    scan = Scan(path, denylist_of(spec).reasons, read)
    return scan.read(program.kind, program.target, list(spec.warm_start.preload))


def denylist_of(spec: JobSpec, read: Read = read_file) -> PreloadDenylist:
    program = spec.program
    return PreloadDenylist(
        program.python, spec.dialect.name, program.call_name or os.path.join(program.cwd, program.target), read
    )


def _search_path(spec: JobSpec, environ: Mapping[str, str]) -> list[str]:
    """The job's `sys.path`, without the entry that Python puts first for the script."""
    python, env = spec.program.python, spec.environment.env
    if python == sys.executable and "PYTHONPATH" not in env:
        # Our own such entry is still there under the `muster` command, and gone where we were started in another way.
        is_there = os.path.isfile(sys.argv[0]) and sys.path[0] == os.path.dirname(os.path.realpath(sys.argv[0]))
        return sys.path[1:] if is_there else list(sys.path)
    ask = [python, "-c", "import sys; print(*filter(None, sys.path), sep='\\n')"]
    try:
        return subprocess.check_output(ask, env={**environ, **env}, text=True).splitlines()
    except (OSError, subprocess.CalledProcessError):
        raise MusterError(f"{python} does not run on this host") from None
