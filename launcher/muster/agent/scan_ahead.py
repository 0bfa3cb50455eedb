"""The fork server's scan of the script, made ahead of the job, on the driver's machine."""

import os
import subprocess
import sys

from muster.agent.preload_denylist import PreloadDenylist
from muster.errors import MusterError
from muster.forkserver.rank import first_path_entry
from muster.forkserver.scan import Scan
from muster.job.spec import JobSpec


def scan_ahead(spec: JobSpec) -> Scan:
    path = sys.path[1:]
    if spec.python != sys.executable or "PYTHONPATH" in spec.env:
        ask = [spec.python, "-c", "import sys; print(*sys.path[1:], sep='\\n')"]
        try:
            path = subprocess.check_output(ask, env=os.environ | spec.env, text=True).splitlines()
        except (OSError, subprocess.CalledProcessError):
            raise MusterError(f"{spec.python} does not run on this host") from None
    scan = Scan(
        first_path_entry(spec.kind, spec.command[0]) + path,
        PreloadDenylist(spec.python, spec.dialect, os.path.join(spec.cwd, spec.command[0])).reasons,
    )
    return scan.read(spec.kind, spec.command[0], spec.preload)
