"""What a scheduler has granted, as its variables tell it. Containers lack scontrol, so nothing is asked."""

import json
import re
from collections.abc import Mapping

from muster.job.hosts import Host, expand, merge, read_hostfile

RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def scheduler_ids(environ: Mapping[str, str]) -> list[str]:
    """What Slurm, PBS, LSF or Ray call the job that we run in."""
    ids = [environ.get(name) for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")]
    ids.append((json.loads(environ.get(RAY_JOB) or "{}").get("metadata") or {}).get("job_submission_id"))
    return list(filter(None, ids))


def slurm_groups(environ: Mapping[str, str]) -> list[list[str]]:
    """The nodes of each component of the job; only a heterogeneous job has several."""
    components = range(int(environ.get("SLURM_HET_SIZE", 0)))
    lists = [environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{index}") for index in components]
    if not lists or not all(lists):
        lists = [environ.get("SLURM_JOB_NODELIST")]
    return [expand(text) for text in lists if text]


def slurm_counts(text: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def granted_hosts(environ: Mapping[str, str]) -> tuple[list[Host], str]:
    """The hosts, with the tasks that were asked for on each as its slots, and who granted them."""
    if names := [name for group in slurm_groups(environ) for name in group]:
        counts = slurm_counts(environ.get("SLURM_TASKS_PER_NODE", "")) if "SLURM_NTASKS" in environ else []
        counts = counts if len(counts) == len(names) else [1] * len(names)
        return merge(map(Host, names, counts)), "the Slurm job"
    if words := environ.get("LSB_MCPU_HOSTS", "").split():
        return merge(map(Host, words[::2], map(int, words[1::2]))), "the LSF job"
    if words := environ.get("LSB_HOSTS", "").split():
        return merge(map(Host, words)), "the LSF job"
    for variable, scheduler in (("PBS_NODEFILE", "PBS"), ("LSB_DJOB_HOSTFILE", "LSF")):
        if environ.get(variable):
            return read_hostfile(environ[variable]), f"the {scheduler} job"
    return [], ""
