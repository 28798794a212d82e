"""What a saved policy holds: parameters, the spec, and the settings that shape the network."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import make_algorithm
from qfleet.agents.novelty import NOVELTY_NETWORKS
from qfleet.agents.registry import AGENTS, GENERAL, OF_AGENTS, make_config
from qfleet.config.declare import declarations
from qfleet.config.games import is_atari
from qfleet.config.learning import LearningSettings, NetworkSettings
from qfleet.config.settings import TORSOS, Config
from qfleet.config.stored import stored_form
from qfleet.envs.adapting import in_environment
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.messages import Params
from qfleet.runs.checkpoints import newest_checkpoint
from qfleet.runs.directory import RunDirectory
from qfleet.system.tensors import TensorFile, read_tensors

_OF_THE_NETWORK = (
    *declarations(NetworkSettings),
    *("agent", "memory", "memory_size"),
    "frame_stack",
    "normalize_observations",
    "normalize_images",
    "normalize_rewards",
    "reward_scale",
    "discounts",
    "action_bins",
    "value_rescale",
    "rescale_eps",
)
_FOR_ATARI = ("frame_skip", "max_pool", "screen_size", "full_action_space")
# Nothing tells which settings a user's agent reads, so all that hold only numbers are kept.
_FOR_USERS = tuple(
    name for name in declarations(LearningSettings) if name not in ("replay", "seed")
)


def policy_settings(config: Config) -> tuple[str, ...]:
    """The settings on which acting is known to depend."""
    own = (name for name in config.own if name not in OF_AGENTS or OF_AGENTS[name].in_policy)
    clip = ("reward_clip",) * (config.memory != "none")  # The last reward is an input.
    return (*_OF_THE_NETWORK, *clip, *own)


def describe_policy(config: Config, spec: Spec) -> dict[str, Any]:
    stored = stored_form(config)
    own = (
        ()
        if config.agent in AGENTS
        else (*_FOR_USERS, *sorted(config.own.keys() - {"demonstrations"}))
    )
    torso = ("torso",) if config.torso in TORSOS else ()
    game = _FOR_ATARI if is_atari(config.env) else ()
    return {
        "spec": dataclasses.asdict(spec),
        "settings": {name: stored[name] for name in policy_settings(config) + own + torso + game},
        "own_torso": config.has_own_torso,
    }


class SavedPolicy(NamedTuple):
    """A policy file, or a checkpoint: both keep the parameters under `params/`."""

    file: TensorFile

    @classmethod
    def read(cls, path: str | os.PathLike[str], last: bool = False) -> "SavedPolicy":
        """`path` is a run directory or a file."""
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
        """Less any that could import code or read a file, which a file could have slipped in."""
        stored = self.file.about["settings"]
        torso = ("torso",) if stored.get("torso") in TORSOS else ()
        unsafe = {*GENERAL, "demonstrations"} - {
            *_OF_THE_NETWORK,
            *_FOR_USERS,
            *_FOR_ATARI,
            *torso,
            "reward_clip",
        }
        return {name: value for name, value in stored.items() if name not in unsafe}

    @property
    def network_settings(self) -> dict[str, Any]:
        """What a new run takes over: nothing of how this policy was trained."""
        training = declarations(LearningSettings).keys() - set(_OF_THE_NETWORK)
        settings = {name: GENERAL[name].default for name in _OF_THE_NETWORK} | self.settings
        if not self.file.about["own_torso"]:  # Or a preset's would replace the automatic one.
            settings.setdefault("torso", None)
        if not self.spec.mask_source:  # A mask that it was trained without is not looked for.
            settings["action_mask"] = MASK
        return {name: x for name, x in settings.items() if name not in training}

    def algorithm(self, torso: str | Callable[..., Any] | None, agent: Any = None) -> Algorithm:
        if self.file.about["own_torso"] and torso is None:
            raise InputError(
                "This policy was trained with a torso of your own, and loading never runs code "
                "that a file names. Pass it in: torso=my_torso, or --torso module:callable."
            )
        settings: dict[str, Any] = self.settings | ({"torso": torso} if torso else {})
        if settings["agent"] in AGENTS:
            if agent not in (None, settings["agent"]):
                raise InputError(f"This is a {settings['agent']} policy. Leave agent out.")
        elif agent is None or agent in AGENTS:
            raise InputError(
                "This policy was trained with a head of your own, and loading never runs code "
                "that a file names. Pass it in: agent=MyHead, or --agent module:class."
            )
        else:
            settings["agent"] = agent
        algorithm = make_algorithm(make_config({"env": "unused", **settings}), self.spec)
        return dataclasses.replace(algorithm, is_greedy=True)

    def params(self, algorithm: Algorithm) -> Params:
        """Less those of a novelty bonus, which only training uses."""
        shapes = {n: x for n, x in algorithm.param_shapes().items() if n not in NOVELTY_NETWORKS}
        unused = tuple(f"params/{name}/" for name in NOVELTY_NETWORKS)
        arrays = {name: x for name, x in self.file.arrays.items() if not name.startswith(unused)}
        if self.settings["agent"] == "bcq" != algorithm.agent.settings.agent:  # Its values remain.
            arrays = {n: x for n, x in arrays.items() if not n.startswith("params/head/cloning_")}
        return self.file._replace(arrays=arrays).as_nest(shapes, "params/")

    def playing_in(self, spec: Spec) -> "SavedPolicy":
        """Made to take that environment's observations. Refuses one in which it cannot act."""
        if not self.spec.columns:
            if difference := spec.difference_from(self.spec):
                path = self.file.path
                raise InputError(f"The environment is not the one of {path}: {difference}.")
            return self
        fitted = dataclasses.asdict(in_environment(self.spec, spec))
        return SavedPolicy(self.file._replace(about=self.file.about | {"spec": fitted}))
