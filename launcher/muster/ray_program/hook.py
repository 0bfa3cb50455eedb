"""Takes --env and --clean-group to the workers of a program's Ray job. The program's `ray.init()` calls `hook`.

Under --clean-group, a retried task or a restarted actor takes back the named group that its dead attempt left.
"""

import functools
import glob
import importlib
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from muster.backends.ray import groups
from muster.errors import say
from muster.job.spec import JobSpec, RayOptions
from muster.system.secrets import is_secret

_SETTINGS, _ENV_HOOK = "MUSTER_RAY_HOOK", "RAY_RUNTIME_ENV_HOOK"


def variables(spec: JobSpec, environ: Mapping[str, str], entry: str) -> dict[str, str]:
    return {
        _SETTINGS: json.dumps(
            [vars(spec.ray), [*spec.environment.env_templates, *spec.environment.env], environ.get(_ENV_HOOK)]
        ),
        _ENV_HOOK: "muster_ray.hook",
        "PYTHONPATH": ":".join(filter(None, [environ.get("PYTHONPATH"), os.path.dirname(entry)])),
    }


def hook(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    import ray
    from ray._common.utils import load_class
    from ray._private import ray_constants, worker

    settings, names, their_hook = json.loads(os.environ[_SETTINGS])
    options = RayOptions(**settings)
    runtime_env = dict((load_class(their_hook)(runtime_env) if their_hook else runtime_env) or {})
    theirs = dict(runtime_env.get("env_vars") or {})
    ours = {name: os.environ[name] for name in names if name in os.environ and name not in theirs}
    # Ray would expand each $, and shows a runtime environment in `ps` and in `ray job list`.
    verbatim = {name: ours.pop(name) for name, value in list(ours.items()) if "$" in value or is_secret(name, value)}
    runtime_env["env_vars"] = ours | theirs
    if options.clean_groups or verbatim:
        # A submitted job's own set-up hook is already in place there. Ours calls it.
        runtime_env["env_vars"].pop(ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR, None)
        their_set_up = runtime_env.get("worker_process_setup_hook")
        runtime_env["worker_process_setup_hook"] = _set_up(options.clean_groups, verbatim, their_set_up)

    def sweep() -> None:
        """Only now is the namespace known in which the program's names could clash."""
        namespace = options.namespace or glob.escape(ray.get_runtime_context().namespace)
        groups.sweep(replace(options, namespace=namespace), None, say)

    if options.clean_groups:
        worker._post_init_hooks.append(sweep)
    return runtime_env


def _set_up(
    globs: Sequence[str], verbatim: dict[str, str], theirs: str | Callable[[], object] | None
) -> Callable[[], None]:
    """A closure travels by value, and this one names nothing of muster's, which a worker may lack."""

    def set_up_worker() -> None:
        import ray
        from ray._common.utils import load_class
        from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

        os.environ.update(verbatim)
        module: Any = importlib.import_module("ray.util.placement_group")
        create = module.placement_group

        @functools.wraps(create)
        def placement_group(*arguments: Any, **settings: Any) -> Any:
            name = inspect.signature(create).bind(*arguments, **settings).arguments.get("name")
            if not name or not any(name == each or fnmatchcase(name, each) for each in globs):
                return create(*arguments, **settings)
            # A retry has the id of the attempt before it, in another worker.
            context = ray.get_runtime_context()
            key, worker = (f"muster/{context.get_actor_id() or context.get_task_id()}/{name}", context.get_worker_id())
            maker, _, left = (_internal_kv_get(key) or b"").decode().partition(" ")
            if left and maker != worker:
                module.remove_placement_group(module.PlacementGroup(ray.PlacementGroupID.from_hex(left)))
                say(f"reclaimed the placement group {name!r} from a dead attempt")
            group = create(*arguments, **settings)
            _internal_kv_put(key, f"{worker} {group.id.hex()}")
            return group

        module.placement_group = ray.util.placement_group = placement_group
        if theirs:
            (load_class(theirs) if isinstance(theirs, str) else theirs)()

    return set_up_worker
