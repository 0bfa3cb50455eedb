"""Whether a program starts its workers itself, with Ray or with torch's spawn, and so is no rank's script."""

import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from muster import schedulers
from muster.errors import MusterError
from muster.job.spec import JobSpec
from muster.system import files

_CALL = r"(?m)^[^#\n]*?\b(ray\.init|(?:mp|multiprocessing)\.(?:spawn|start_processes))\("


class Sign(NamedTuple):
    file: str
    text: str

    @property
    def drives_ray(self) -> bool:
        return self.text == "ray.init"


def sign_in(spec: JobSpec, environ: Mapping[str, str]) -> Sign | None:
    """None, too, where the user has said how many ranks there are, with an option or by starting tasks."""
    program, resources = spec.program, spec.resources
    is_decided = resources.nproc_per_node or any(host.slots for host in resources.hosts) or spec.ray.driver
    if is_decided or program.kind == "program" or not (sign := _first_sign(spec, environ)):
        return None
    task = schedulers.this_task(environ)
    # With one task on each node, a script that spawns takes the task's number for its node's.
    is_rank = task and task.world_size != 1 and (task.shares_node or sign.drives_ray)
    return None if is_rank else sign


def sign_in_file(path: str) -> Sign | None:
    text = files.read(path, 1 << 20) if os.path.isfile(path) else ""  # reading a pipe would take the script
    call = any(word in text for word in ("ray.init", "spawn(", "start_processes(")) and re.search(_CALL, text)
    return Sign(os.path.basename(path), call[1]) if call else None


def _first_sign(spec: JobSpec, environ: Mapping[str, str]) -> Sign | None:
    """In the main file. Where Ray seems to be up, in the modules that it imports too, which takes longer."""
    program = spec.program
    has_ray = "RAY_ADDRESS" in environ or os.path.exists(f"{environ.get('RAY_TMPDIR', '/tmp')}/ray/ray_current_cluster")
    stem = program.target.replace(".", "/")
    mains = [program.target] if program.kind == "script" else [f"{stem}.py", f"{stem}/__main__.py"]
    folders = ["", *sys.path] if program.python == sys.executable else [""]
    main = next(filter(os.path.isfile, (os.path.join(folder, each) for folder in folders for each in mains)), None)
    if main and ((sign := sign_in_file(main)) or not has_ray):
        return sign
    from muster.agent.scan_ahead import scan_ahead

    try:
        sources = list(scan_ahead(spec, environ).files)
    except (OSError, MusterError):  # the nodes will say what is wrong with the script or the interpreter
        return None
    for path in sources:
        is_main = path.endswith(tuple(f"/{each}" for each in mains))
        if (sign := sign_in_file(path)) and (is_main or (has_ray and sign.drives_ray)):
            return sign
    return None
