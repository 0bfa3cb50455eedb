"""Starts Ray's own processes on this node, on free ports. `ray start` cannot be kept from calling out."""

import logging
import os
import site
from typing import Any
from unittest import mock

from muster.backends.ray.connection import import_ray
from muster.job import devices
from muster.schedulers import slurm

# Without a place to go, not even the report that reporting is off is sent.
_SILENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}


def start(head: tuple[str, int], own_address: str | None, folder: str, cpus: int | None) -> dict[str, int]:
    """Returns the pids of those that the node cannot do without. The head has no `own_address`."""
    os.environ.update(_SILENT)
    import_ray()
    from ray._common.network_utils import build_address
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.utils import get_num_cpus

    logging.disable(logging.INFO)
    settings: dict[str, Any] = {"gcs_server_port": head[1], "dashboard_host": head[0], "dashboard_port": 0}
    if own_address:
        settings = {"gcs_address": build_address(*head)}
    # Ray counts the whole machine, whatever share of it Slurm has granted.
    granted = slurm.cpus_on_node(os.environ) or min(len(os.sched_getaffinity(0)), get_num_cpus())
    parameters = RayParams(
        node_ip_address=own_address or head[0],
        num_cpus=cpus or granted,
        num_gpus=len(devices.granted(os.environ)[1]),
        temp_dir=folder,
        dashboard_agent_listen_port=0,
        no_monitor=True,
        **settings,
    )
    with mock.patch.object(Node, "start_api_server", _at_home_in(folder, Node.start_api_server)):
        node = Node(parameters, head=not own_address, shutdown_at_exit=False, spawn_reaper=False)
    vital = node.all_processes.keys() & {"gcs_server", "raylet"}
    return {name: node.all_processes[name][0].process.pid for name in vital}


def _at_home_in(folder: str, start_dashboard: Any) -> Any:
    """The dashboard probes cloud metadata addresses unless its home holds this file. Workers keep their own."""
    with open(os.path.join(folder, "ray_bootstrap_config.yaml"), "w") as file:
        file.write("{}")
    return mock.patch.dict(os.environ, HOME=folder, PYTHONUSERBASE=site.getuserbase())(start_dashboard)
