"""The cluster's own tables, as Ray's protobuf rows.

Ray's public functions need the dashboard, stop at 100 rows, or leave out a group's creator and namespace.
"""

import json
import re
from typing import Any

# On a cluster that was started by hand, the autoscaler only watches, and makes up a type for each node.
_MADE_UP_TYPE = re.compile(r"node_[0-9a-f]{56}")


def groups() -> list[Any]:
    """Those that hold a name or resources."""
    rows = _rows("PlacementGroupTableData", _accessor().get_placement_group_table())
    return [row for row in rows if row.state != row.REMOVED]


def jobs() -> dict[bytes, Any]:
    table = _accessor().get_job_table(skip_submission_job_info_field=True, skip_is_running_tasks_field=True)
    return {row.job_id: row for row in _rows("JobTableData", table)}


def nodes() -> dict[bytes, Any]:
    """The dead ones too."""
    return {row.node_id: row for row in _gcs().get_all_node_info(timeout=30).values()}


def live_nodes() -> list[Any]:
    return [row for row in nodes().values() if row.state == row.ALIVE]


def workers() -> list[Any]:
    return _rows("WorkerTableData", _accessor().get_worker_table())


def actors() -> list[Any]:
    return _rows("ActorTableData", _accessor().get_actor_table(None, None))


def task_attempts() -> list[Any]:
    return _rows("TaskEvents", _accessor().get_task_events())


def held_by_entrypoint(job: str) -> tuple[bytes, dict[str, float]] | None:
    """The node of a submitted job's entrypoint, and what --entrypoint-num-gpus and its like have reserved there."""
    for actor in actors():
        if actor.name == f"_ray_internal_job_actor_{job}" and actor.state == actor.ALIVE:
            return actor.address.node_id, dict(actor.required_resources)
    return None


def free_resources() -> dict[bytes, dict[str, float]]:
    rows = _rows("AvailableResources", _accessor().get_all_available_resources())
    return {row.node_id: dict(row.resources_available) for row in rows}


def nodes_to_come(most: int) -> list[dict[str, float]] | None:
    """The resources of up to `most` nodes of each type that an autoscaler may add. None if it does not say."""
    from ray._private.state import state

    if not (config := state.get_cluster_config()):  # few autoscalers publish their limits
        status = json.loads(_gcs().internal_kv_get(b"__autoscaling_status", None) or "{}")
        # The first autoscaler reports its types of node there. The second leaves them only on the nodes themselves.
        types = [*(status.get("autoscaler_report") or {}).get("active_nodes", ())]
        types += filter(None, (node.node_type_name or node.instance_id for node in live_nodes()))
        return [] if all(map(_MADE_UP_TYPE.fullmatch, types)) else None
    present = [node.node_type_name for node in live_nodes()]
    return [
        dict(kind.resources)
        for kind in config.node_group_configs
        if not _MADE_UP_TYPE.fullmatch(kind.name)
        for _ in range(most if kind.max_count < 0 else min(most, kind.max_count - present.count(kind.name)))
    ]


def _rows(kind: str, table: list[bytes]) -> list[Any]:
    from ray.core.generated import gcs_pb2

    return list(map(getattr(gcs_pb2, kind).FromString, table))


def _accessor() -> Any:
    from ray._private.state import state

    return state._connect_and_get_accessor()


def _gcs() -> Any:
    from ray._private.worker import global_worker

    return global_worker.gcs_client
