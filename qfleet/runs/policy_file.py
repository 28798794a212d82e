"""What a saved policy holds: parameters, the spec, and the settings that shape the network."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import make_algorithm, unused_parameters
from qfleet.agents.limited import WithinLimits
from qfleet.agents.registry import AGENTS
from qfleet.config.layers import stored_config
from qfleet.config.settings import Config
from qfleet.config.stored import inherited_settings, policy_settings, read_policy_settings
from qfleet.envs.spec import Spec
from qfleet.envs.table_observations import in_environment
from qfleet.errors import InputError, by_caller
from qfleet.messages import Params
from qfleet.runs.checkpoints import newest_checkpoint
from qfleet.runs.directory import RunDirectory
from qfleet.system.tensors import TensorFile, read_tensors

BEFORE_REFIT = "before_refit"  # Where a policy file may hold earlier parameters.


def describe_policy(config: Config, spec: Spec) -> dict[str, Any]:
    """What a policy file or a checkpoint stores beside its parameters."""
    return {
        "spec": dataclasses.asdict(spec),
        "settings": policy_settings(config),
        "own_torso": config.has_own_torso,
    }


class SavedPolicy(NamedTuple):
    """A policy file, or a checkpoint: both keep the parameters under `params/`."""

    file: TensorFile

    @classmethod
    def read(cls, path: str | os.PathLike[str], last: bool = False) -> "SavedPolicy":
        """Reads a file, or a run's kept policy. With `last`, a run gives its newest checkpoint."""
        directory = RunDirectory(path)
        if directory.path.is_file():
            return cls._of_file(directory.path)
        if last and (checkpoint := newest_checkpoint(directory)):
            return cls(checkpoint)
        if not directory.policy.is_file():
            raise InputError(f"{Path(path)} holds no run: there is no policy.safetensors in it.")
        return cls._of_file(directory.policy)

    @classmethod
    def _of_file(cls, path: Path) -> "SavedPolicy":
        file = read_tensors(path)
        if not {"spec", "settings"} <= file.about.keys():
            raise InputError(f"{path} holds no policy. Name a run, or its policy.safetensors.")
        return cls(file)

    @property
    def spec(self) -> Spec:
        return Spec.from_json(self.file.about["spec"])

    @property
    def settings(self) -> dict[str, Any]:
        """The stored settings, less any that could import code or read a file."""
        return read_policy_settings(self.file.about["settings"])

    @property
    def network_settings(self) -> dict[str, Any]:
        """The settings that a new run takes over: nothing of how this policy was trained."""
        return inherited_settings(
            self.settings,
            has_own_torso=self.file.about["own_torso"],
            has_mask=bool(self.spec.mask_source),
        )

    def algorithm(self, torso: str | Callable[..., Any] | None, agent: Any = None) -> Algorithm:
        """The greedy algorithm that plays this policy. The caller gives any code of the user's."""
        if self.file.about["own_torso"] and torso is None:
            remedy = by_caller(command="--torso module:callable", python="torso=my_torso")
            raise InputError(
                "This policy was trained with a torso of your own, and loading never runs code "
                f"that a file names. Pass it in: {remedy}."
            )
        settings: dict[str, Any] = self.settings | ({"torso": torso} if torso else {})
        if settings["agent"] in AGENTS:
            if agent not in (None, settings["agent"]):
                raise InputError(f"This is a {settings['agent']} policy. Leave agent out.")
        elif agent is None or agent in AGENTS:
            remedy = by_caller(command="--agent module:class", python="agent=MyHead")
            raise InputError(
                "This policy was trained with a head of your own, and loading never runs code "
                f"that a file names. Pass it in: {remedy}."
            )
        else:
            settings["agent"] = agent
        algorithm = make_algorithm(stored_config({"env": "unused", **settings}), self.spec)
        return dataclasses.replace(algorithm, is_greedy=True)

    def params(self, algorithm: Algorithm) -> Params:
        """The parameters that the algorithm acts with, less those that only training uses.

        Those for limits are left out too, if it has other limits than this policy.
        """
        paths, shapes = (
            unused_parameters(algorithm, self.settings["agent"]),
            algorithm.policy_shapes(),
        )
        if tuple(self.settings["limits"]) != algorithm.agent.settings.limits:
            paths += tuple(f"{name}/" for name in WithinLimits.networks)
            shapes = {name: x for name, x in shapes.items() if name not in WithinLimits.networks}
        unused = tuple(f"params/{path}" for path in paths)
        arrays = {name: x for name, x in self.file.arrays.items() if not name.startswith(unused)}
        return self.file._replace(arrays=arrays).as_nest(shapes, "params/")

    def before_refit(self) -> "SavedPolicy":
        """The policy as it was before it also learned from a log's held-out rows, if it has."""
        arrays, prefix = self.file.arrays, f"{BEFORE_REFIT}/"
        earlier = {f"params/{x[len(prefix) :]}": arrays[x] for x in arrays if x.startswith(prefix)}
        return SavedPolicy(self.file._replace(arrays=earlier or arrays))

    def adapted_to(self, spec: Spec) -> "SavedPolicy":
        """This policy, reading an environment's observations. Refuses one where it cannot act."""
        if not self.spec.columns:
            if difference := spec.difference_from(self.spec):
                path = self.file.path
                raise InputError(f"The environment is not the one of {path}: {difference}.")
            return self
        fitted = dataclasses.asdict(in_environment(self.spec, spec))
        return SavedPolicy(self.file._replace(about=self.file.about | {"spec": fitted}))
