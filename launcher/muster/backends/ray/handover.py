"""Takes the values of --env from `muster submit` to the job.

`ray job list` prints a job's runtime environment, and Ray puts it among its workers' arguments. So the values are
uploaded as a package of their own, which only the cluster's head keeps, and only its name goes with the job.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from muster.backends.ray import address
from muster.backends.ray.connection import connected
from muster.errors import MusterError
from muster.job.spec import RayOptions


def upload(request: Any, env: Mapping[str, str]) -> str:
    """`request` is that of a JobSubmissionClient. Returns the package's name."""
    name = f"_ray_pkg_{os.urandom(16).hex()}.zip"
    request("PUT", f"/api/packages/gcs/{name}", data=json.dumps(env).encode()).raise_for_status()
    return f"gcs://{name}"


def fetch(package: str) -> dict[str, str]:
    with connected(address.find(RayOptions())):
        from ray.experimental.internal_kv import _internal_kv_get

        if not (data := _internal_kv_get(package)):
            raise MusterError(
                "Ray no longer has the values of --env that this job was submitted with. Submit it again."
            )
    return dict(json.loads(data))
