"""The job's placement group: one bundle on each node."""

import os
import time
from collections.abc import Callable

from muster.backends.ray import bundles, groups, tables
from muster.backends.ray.bundles import Resources, describe, fit
from muster.errors import MusterError
from muster.job.hosts import Host
from muster.job.spec import JobSpec
from muster.schedulers.ray import SCHEDULER

_REMINDER = 30


class Reservation:
    """Making one asks Ray for the group; `wait` returns when it is granted."""

    def __init__(self, spec: JobSpec, tell: Callable[[str], None]) -> None:
        import ray

        self.spec = spec
        self.most = spec.resources.all_nodes.max if spec.resources.all_nodes else 1
        self.told_at = -float("inf")
        while True:
            groups.free_names(spec, spec.name, tell)
            present, free, to_come = self._look()
            self.bundles = bundles.plan(spec, present, free, to_come or [])
            self._refuse_the_impossible(present, free, to_come)
            self._refuse_to_wait_for_ourselves(to_come)
            try:
                self.group = ray.util.placement_group(self.bundles, "STRICT_SPREAD", spec.name)
                return
            except ray.exceptions.RaySystemError as error:
                if "already exists" not in str(error):  # else another launch was quicker
                    raise

    def wait(self, tell: Callable[[str], None]) -> None:
        started = time.monotonic()
        while not self.group.wait(1):
            self.account(tell, started)

    def account(self, tell: Callable[[str], None], since: float) -> None:
        """While there is a wait: say what for, or refuse to go on with it."""
        present, free, to_come = self._look()
        self._refuse_the_impossible(present, free, to_come)
        row = next((row for row in tables.groups() if row.placement_group_id == self.group.id.binary()), None)
        if row is None:
            raise MusterError(f"something removed the placement group {self.spec.name!r}.", code=1)
        now, limit = time.monotonic(), self.spec.rendezvous.join_timeout
        if row.state == row.CREATED:
            awaited, quiet_for = "start a worker on each node.", _REMINDER / 3
        else:
            awaited, quiet_for = f"grant {describe(self.bundles)}. Free now: {describe(free)}.", 0
            if not fit(self.bundles, present):
                awaited += " It may add nodes."
            awaited += f"\n{stale}" if (stale := groups.leftovers()) else ""
        if limit and now - since > limit:
            text = f"gave up after {limit:g} s of waiting for Ray to {awaited}\n--join-timeout allows more time."
            raise MusterError(text, code=1)
        if now - since > quiet_for and now - self.told_at > _REMINDER:
            self.told_at = now
            tell(f"waiting for Ray to {awaited}")

    def hosts(self) -> list[Host]:
        import ray

        nodes, places = tables.nodes(), ray.util.placement_group_table(self.group)["bundles_to_node_id"]
        return [
            Host(nodes[bytes.fromhex(places[at])].node_manager_hostname, bundles.ranks(self.spec, bundle))
            for at, bundle in enumerate(self.bundles)
        ]

    def release(self) -> None:
        groups.remove([self.group.id.binary()])

    def _look(self) -> tuple[list[Resources], list[Resources], list[Resources] | None]:
        nodes, free, to_come = tables.live_nodes(), tables.free_resources(), tables.nodes_to_come(self.most)
        present = [dict(node.resources_total) for node in nodes]
        return present, [free.get(node.node_id, {}) for node in nodes], to_come

    def _refuse_the_impossible(
        self, present: list[Resources], free: list[Resources], to_come: list[Resources] | None
    ) -> None:
        if to_come is not None and not fit(self.bundles, present + to_come):
            rows = {"asked": self.bundles, "in all": present, "free now": free, "may be added": to_come}
            on_cpus = "\nFor ranks without GPUs, add --env CUDA_VISIBLE_DEVICES=" if "GPU" in self.bundles[0] else ""
            raise MusterError(
                "the job can never fit on this Ray cluster.\n"
                + "".join(f"  {title:<14}{describe(nodes)}\n" for title, nodes in rows.items() if nodes)
                + f"Lower --nnodes, --nproc-per-node or --cpus-per-node, or add nodes.{on_cpus}"
            )

    def _refuse_to_wait_for_ourselves(self, to_come: list[Resources] | None) -> None:
        job = SCHEDULER.job_id(os.environ)
        node_id, held = (job and tables.held_by_entrypoint(job)) or (b"", {})
        options = [f"--entrypoint-num-{kind.lower()}s" for kind in ("GPU", "CPU") if held.get(kind)]
        if not options:
            return
        left = [
            {
                name: amount - (held.get(name, 0) if node.node_id == node_id else 0)
                for name, amount in node.resources_total.items()
            }
            for node in tables.live_nodes()
        ]
        if not fit(self.bundles, left + (to_come or [])):
            raise MusterError(
                f"this job's entrypoint holds resources that its ranks would wait for in vain. "
                f"Leave out {' and '.join(options)}: muster reserves what the ranks need."
            )
