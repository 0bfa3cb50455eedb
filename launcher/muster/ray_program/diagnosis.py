"""Finds the first death in a program's Ray job, which Ray's retries tend to bury under a later error."""

import re
import textwrap
from typing import Any

from muster.backends.ray import tables
from muster.job.spec import JobSpec
from muster.protocol.endings import Failure
from muster.ray_program import worker_logs
from muster.words import indent

MARK = "muster_job_id"  # in the metadata of the program's Ray jobs

_CLASH = re.compile(r"placement group '\w+' because name '(.*)' already exists")
_GUESSES = re.compile(r"\s*(?:Some common causes|There are some potential root causes).*", re.DOTALL)


def jobs_of(spec: JobSpec) -> list[Any]:
    return [job for job in tables.jobs().values() if job.config.metadata.get(MARK) == spec.job_id]


def account(spec: JobSpec, failure: Failure | None) -> list[str]:
    """The lines to put after the verdict on the program itself."""
    from ray.core.generated import common_pb2 as kinds

    if not (jobs := jobs_of(spec)):
        return []
    job = max(jobs, key=lambda job: job.start_time)
    attempts = [each for each in tables.task_attempts() if each.job_id == job.job_id]
    failed = [each for each in attempts if each.state_updates.HasField("error_info")]
    nodes = tables.nodes()
    ran_a_task = {each.state_updates.worker_id for each in attempts}  # in Ray 2.57 a worker's row lacks its job
    deaths: list[tuple[int, Any, Any]] = [
        (worker.end_time_ms, nodes[worker.worker_address.node_id], worker)
        for worker in tables.workers()
        if getattr(worker, "job_id", None) == job.job_id or worker.worker_address.worker_id in ran_a_task
        if worker.worker_type == kinds.WORKER and not worker.is_alive
        if worker.exit_type in (kinds.SYSTEM_ERROR, kinds.NODE_OUT_OF_MEMORY)
    ]
    used = {each.state_updates.node_id for each in attempts}
    deaths += [(node.end_time_ms, node, None) for node in nodes.values() if node.node_id in used and node.end_time_ms]
    # A task's owner knows of its node's death well before the head does.
    deaths += [
        (_end(each) // 10**6, nodes[each.state_updates.node_id], None)
        for each in failed
        if each.state_updates.error_info.error_type == kinds.NODE_DIED and each.state_updates.node_id in nodes
    ]
    # Workers also die of the job's end.
    deaths = [death for death in deaths if not job.end_time or death[0] < job.end_time]
    if not deaths:
        return []
    _, node, worker = min(deaths, key=lambda death: death[0])
    lines = _worker_died(worker, node, failed) if worker else _node_died(node, failed)
    retries = [each.state_updates.error_info.error_message for each in failed if each.attempt_number]
    if failure and any(actor.job_id == job.job_id and actor.num_restarts for actor in tables.actors()):
        retries += [
            failure.summary,
            failure.traceback,
            failure.stderr_tail,
        ]  # a restarted actor's error is raised there
    if clash := _CLASH.search("\n".join(retries)):
        lines.append(
            f'"name {clash[1]!r} already exists" is a consequence of the retry: the dead attempt had made that '
            "placement group. Cure the death; with --clean-group for that name, a retry takes the group back."
        )
    return lines


def _worker_died(worker: Any, node: Any, failed: list[Any]) -> list[str]:
    from ray.core.generated import common_pb2 as kinds

    identity = worker.worker_address.worker_id
    task = _last_task([each for each in failed if each.state_updates.worker_id == identity])
    found = worker_logs.examine(node.node_id.hex(), identity.hex(), worker.pid)
    is_oom = found.killed_for_memory or worker.exit_type == kinds.NODE_OUT_OF_MEMORY
    detail = textwrap.shorten(_GUESSES.sub("", worker.exit_detail), 400, placeholder=" ...")
    lines = [f"Ray's exit detail: {detail}"]
    if found.last_words:
        lines.append(f"Its last words:\n{indent(found.last_words)}")
    if found.kills_for_memory and not is_oom:
        lines.append(f"It may have run out of memory: the kernel counts {found.kills_for_memory} such kills there.")
    return [
        f"The first death: {task or 'a Ray worker'} {'ran out of memory' if is_oom else 'died'} "
        f"on {node.node_manager_hostname} (pid {worker.pid}).",
        *map(indent, lines),
    ]


def _node_died(node: Any, failed: list[Any]) -> list[str]:
    task = _last_task([each for each in failed if each.state_updates.node_id == node.node_id])
    return [
        f"The first death: Ray lost {node.node_manager_hostname}{f', and {task} with it' if task else ''}.",
        indent(f"Ray's exit detail: {node.death_info.reason_message or 'its raylet does not answer'}"),
    ]


def _last_task(attempts: list[Any]) -> str:
    return f"the task {max(attempts, key=_end).task_info.name}" if attempts else ""


def _end(attempt: Any) -> int:
    return int(max(attempt.state_updates.state_ts_ns.values(), default=0))
