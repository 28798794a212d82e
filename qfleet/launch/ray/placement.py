"""Chooses what the learner reserves in a Ray cluster, and says so while it cannot have it."""

import re
import time
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.config.settings import Config
from qfleet.errors import InputError, notify

Resources = dict[str, float]

_APPLE = re.compile(r"accelerator_type:M\d(-|$)")  # Ray counts its GPU, which JAX cannot use.
_SECONDS_BETWEEN_REMINDERS = 60


class Placement:
    """An accelerator if the cluster has one. Otherwise this node, which has the run directory."""

    def __init__(self, config: Config, is_cluster: bool) -> None:
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._needs = accelerators_for(config, list(nodes.values()))
        self._node = None if self._needs else ray.get_runtime_context().get_node_id()
        # It takes a CPU only where that keeps out no actor, and never waits for one at the start.
        spare = ray.available_resources().get("CPU", 0) - config.actors * config.cpus_per_actor
        self.takes_cpu = is_cluster and spare >= 1 and self._has_room(self._needs | {"CPU": 1})
        self._needs |= {"CPU": 1} if self.takes_cpu else {}
        self._next_reminder = time.monotonic()
        if self._has_room(self._needs):
            self.mark_placed()

    @property
    def options(self) -> dict[str, Any]:
        """For `ray.remote`."""
        needs = dict(self._needs)
        options = {"num_cpus": needs.pop("CPU", 0), "num_gpus": needs.pop("GPU", 0)}
        strategy = self._node and NodeAffinitySchedulingStrategy(self._node, soft=False)
        return options | {"resources": needs, "scheduling_strategy": strategy}

    def mark_placed(self) -> None:
        self._next_reminder = time.monotonic() + _SECONDS_BETWEEN_REMINDERS

    def explain_wait(self) -> None:
        if time.monotonic() < self._next_reminder:
            return
        self.mark_placed()
        if not self._has_room(self._needs):
            needs = " and ".join(f"{count:g} {name}" for name, count in self._needs.items())
            notify(
                f"The learner is waiting for {needs} on one node, and none has that free. See "
                "`ray status`. With learner_device=cpu it needs no accelerator."
            )

    def _has_room(self, needs: Resources) -> bool:
        return any(
            all(free.get(name, 0) >= count for name, count in needs.items())
            for node, free in available_resources_per_node().items()
            if self._node in (None, node)
        )


def accelerators_for(config: Config, nodes: list[Resources]) -> Resources:
    wanted = config.learner_device
    usable = [node for node in nodes if not any(map(_APPLE.match, node))]
    gpus, chips = (max((x.get(kind, 0) for x in usable), default=0) for kind in ("GPU", "TPU"))
    if gpus and wanted in ("auto", "gpu"):
        return {"GPU": min(gpus, config.learner_devices)}  # If those are too few, it says so.
    if chips and wanted in ("auto", "tpu"):
        return {"TPU": chips}  # One process takes all the chips of a host.
    if wanted in ("gpu", "tpu"):
        raise InputError(
            f"learner_device is {wanted}, but no node of Ray has one that JAX can use. "
            "Add such a node first, or set learner_device=cpu."
        )
    return {}
