"""Decides how a job is launched. docs/reference.md gives the order of the choices."""

from collections.abc import Mapping
from dataclasses import replace

from muster import backends, schedulers
from muster.errors import MusterError
from muster.job import devices
from muster.job.launch import JOIN_TIMEOUT, Launch, Rendezvous, make_id
from muster.job.spec import ONE_NODE, JobSpec
from muster.schedulers import platforms, slurm
from muster.schedulers.platforms import Place
from muster.schedulers.ray import JOB_CONFIG
from muster.session import by_hand, own_processes, tasks
from muster.session.mpi_use import wants_task_per_rank
from muster.system import address, debug
from muster.system.files import which
from muster.system.limits import ShellSettings

_TASK_BACKENDS = ("slurm", "mpi")
_OVER_SSH = ("ssh", "pdsh", "mpi")


def resolve(spec: JobSpec, environ: Mapping[str, str]) -> Launch:
    """What was asked for, and the variables around us, make the Launch. Nothing is started, and nothing is changed."""
    scheduler = schedulers.current(environ)
    launch = Launch(
        spec,
        job_id=spec.job_id or make_id(),
        rendezvous=Rendezvous(master_port=spec.rendezvous.master_port),
        hosts=spec.resources.hosts,
        nproc_per_node=spec.resources.nproc_per_node,
        task_per_rank=bool(spec.ranks.task_per_rank),
        signals_everyone=bool(scheduler and scheduler.signals_everyone),
        debug=debug.is_asked_for(environ),
    )
    launch = _warn_of_own_ranks(_choose(launch, environ), environ)
    again = {
        "--max-restarts": spec.supervision.max_restarts,
        "--spares": spec.resources.spares,
        "--each": spec.runs.each,
        "--watch": spec.runs.watch,
    }
    if launch.task_per_rank and (option := next(filter(again.get, again), None)):
        raise MusterError(f"an MPI task can start MPI only once, so it cannot restart. Leave out {option}.")
    if spec.resources.spares and not launch.rendezvous.spares:  # srun or mpirun has started the nodes, if any has
        if launch.local_task:
            raise MusterError("--spares takes one task on each node, and here each task is a rank. Start fewer.")
        return replace(launch, rendezvous=launch.rendezvous.with_spares(spec.resources.spares))
    return launch


def _warn_of_own_ranks(launch: Launch, environ: Mapping[str, str]) -> Launch:
    program = launch.spec.program
    goes_by_gpus = launch.spec.dialect.takes_every_node and not launch.nproc_per_node and program.kind == "script"
    sign = goes_by_gpus and not launch.rendezvous.node_rank and own_processes.sign_in_file(program.target)
    if not sign or sign.drives_ray or len(devices.granted(environ)[1]) < 2:
        return launch
    return launch.with_warning(
        f"{sign.file} seems to start its own ranks ({sign.text}), and muster starts it once for each GPU. "
        f"To run it once, type `muster python {program.target}`, or give --nproc-per-node 1."
    )


def _choose(launch: Launch, environ: Mapping[str, str]) -> Launch:
    spec, backend = launch.spec, launch.spec.resources.backend
    allows_tasks = backend in ("auto", *_TASK_BACKENDS)
    if launch.task_per_rank and not allows_tasks:
        raise MusterError(f"the {backend} backend cannot make MPI tasks. Use --backend mpi or slurm.")
    task = schedulers.this_task(environ) if allows_tasks else None
    if backend == "auto" and (platform := _platform(spec, environ, only_certain=bool(task or slurm.hosts(environ)))):
        name, place = platform
        if joined := by_hand.on_platform(launch, name, place, environ):
            return joined
        if place.nnodes and place.nnodes.max > 1:
            launch = launch.with_warning(
                f"{name} shows {place.nnodes} nodes, but --nnodes is 1, so this node runs a job of its own."
            )
            return _on_this_host(launch, environ)
    # A single task is no job yet. It is how srun starts a container, in which muster may go on to start the nodes.
    if task and task.world_size != 1:
        if tasks.make_up_the_job(spec, task):
            return tasks.resolve(replace(launch, task_per_rank=wants_task_per_rank(spec, environ)), task, environ)
        if task.rank == 0 and spec.resources.all_nodes == ONE_NODE:
            launch = launch.with_warning(
                "--nnodes is 1, so each task runs a job of its own. For one job, give the number of nodes."
            )
    if task and task.world_size == 1 and not spec.resources.names_a_backend:
        tasks.check_gpus(spec, task, environ)
    if spec.resources.names_a_backend:
        return _driven(launch, environ, backend)
    if backend == "local":
        return _on_this_host(launch, environ)
    return _choose_unasked(launch, environ, in_task=bool(task))


def _platform(spec: JobSpec, environ: Mapping[str, str], only_certain: bool) -> tuple[str, Place] | None:
    """Unless the user has said where to run, or a rank of ours has started us."""
    has_other_hosts = spec.resources.hosts and not _names_only_this_host(spec)
    if has_other_hosts or spec.ray.address or spec.rendezvous.rdzv_endpoint or schedulers.enclosing_job(environ):
        return None
    try:
        return platforms.find(environ, only_certain)
    except MusterError:
        if spec.resources.all_nodes == ONE_NODE:  # then nothing depends on what it says
            return None
        raise


def _choose_unasked(launch: Launch, environ: Mapping[str, str], in_task: bool) -> Launch:
    spec, asked, hosts = launch.spec, launch.spec.rendezvous, launch.spec.resources.hosts
    most, takes_every_node = (spec.resources.all_nodes or ONE_NODE).max, spec.dialect.takes_every_node
    # torchrun's or deepspeed's command for one node stays on it. So does a command that a rank of ours has started.
    spreads, in_rank = takes_every_node or most > 1, bool(schedulers.enclosing_job(environ))
    slurm_nodes = {host.name for host in slurm.hosts(environ)}
    may_srun = bool(slurm_nodes) and spreads and not in_task and not in_rank
    if asked.node_rank is not None:
        launch = _on_this_host(launch, environ)
        return _alone_in_allocation(launch) if may_srun and asked.node_rank == 0 and most > 1 else launch
    if may_srun and not (asked.rdzv_endpoint and takes_every_node) and not spec.ray.address:
        # Without srun, as in a container, a job that is to use this node alone needs none.
        is_on_its_node = bool(slurm.node_name(environ)) and (
            len(slurm_nodes) == 1 or spec.resources.all_nodes == ONE_NODE
        )
        can_do_without = is_on_its_node or bool(hosts) or bool(asked.rdzv_endpoint)
        if slurm_nodes.issuperset(host.name for host in hosts) and (which("srun", environ) or not can_do_without):
            return _driven(launch, environ, "slurm", f"this is Slurm job {slurm.job_id(environ)}")
    if asked.rdzv_endpoint:
        return _on_this_host(launch, environ)
    if spreads and not hosts and (spec.ray.address or JOB_CONFIG in environ):
        return _driven(launch, environ, "ray", "--ray-address was given" if spec.ray.address else "this is a Ray job")
    if takes_every_node and not in_task:
        launch = replace(launch, task_per_rank=wants_task_per_rank(spec, environ, thorough=False))
        if spec.ranks.task_per_rank or (launch.task_per_rank and which("mpirun", environ)):
            return _driven(launch, environ, "mpi", "each rank is to be an MPI task")
        granted, source = ([], "") if hosts or slurm_nodes else schedulers.granted_hosts(environ)
        if (len(granted) > 1 or (granted and schedulers.remarks(environ))) and not in_rank:
            return _driven(launch, environ, "mpi", f"{source} has several nodes")
    if hosts and (spec.launcher.ssh_args or not _names_only_this_host(spec)):
        return _driven(launch, environ, "ssh", "hosts were named")
    return _on_this_host(launch, environ)


def _alone_in_allocation(launch: Launch) -> Launch:
    """The other nodes are most likely never started, and the allocation costs money meanwhile."""
    timeout = launch.spec.rendezvous.join_timeout or JOIN_TIMEOUT
    return replace(launch, rendezvous=replace(launch.rendezvous, join_timeout=timeout)).with_warning(
        f"this starts node 0 of {launch.rendezvous.nnodes.max} only. Unless something else starts the others, "
        "leave out the node rank, and muster starts them all; or put srun in front."
    )


def _on_this_host(launch: Launch, environ: Mapping[str, str]) -> Launch:
    spec, asked = launch.spec, launch.spec.rendezvous
    least, is_auto = (spec.resources.all_nodes or ONE_NODE).min, spec.resources.backend == "auto"
    if asked.node_rank is not None or asked.rdzv_endpoint or (least > 1 and is_auto and spec.dialect.waits_as_node_0):
        return by_hand.resolve(launch, asked, spec.resources.nnodes, environ)
    if spec.resources.hosts and not _names_only_this_host(spec):
        raise MusterError("the local backend runs on this host only. Leave out the hosts, or the backend.")
    if least > 1:
        raise MusterError(
            f"{spec.resources.size_options} is {least}, but only this host is known. Give --hosts or --hostfile, "
            "or start muster on each node with --node-rank and --master-addr."
        )
    if spec.program.call and spec.environment.wrapper:  # a command would start itself again in there
        return _driven(launch, environ, "local")
    return replace(launch, reason="no other host was named or granted" if is_auto else None)


def _driven(launch: Launch, environ: Mapping[str, str], backend: str, reason: str | None = None) -> Launch:
    task_per_rank = launch.task_per_rank or (backend in _TASK_BACKENDS and wants_task_per_rank(launch.spec, environ))
    launch = replace(launch, backend=backend, reason=reason, task_per_rank=task_per_rank)
    launch = backends.named(backend).resolve(launch, environ)
    if launch.driven and backend in _OVER_SSH:
        launch = replace(launch, driven=replace(launch.driven, shell=ShellSettings.of_this_process()))
    return launch


def _names_only_this_host(spec: JobSpec) -> bool:
    hosts = spec.resources.hosts
    return len(hosts) == 1 and address.is_own_name(hosts[0].target)
