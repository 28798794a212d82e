"""Evaluates a saved policy in its run's environment."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from qfleet.actors.acting import Forward, greedy_forward
from qfleet.actors.evaluator import greedy_returns
from qfleet.actors.variable_client import on_cpu
from qfleet.envs.source import EnvSource
from qfleet.envs.spec import Spec
from qfleet.messages import Params
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from qfleet.runs.roles import evaluation_envs
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.settings.layers import override


class Trial(NamedTuple):
    """A saved policy, and an environment that it is known to fit."""

    config: Config
    spec: Spec
    forward: Forward
    params: Params

    @classmethod
    def of_run(cls, directory: RunDirectory, changes: Mapping[str, Any], last: bool) -> "Trial":
        config = Config(**override(directory.read_config(), changes))
        saved = SavedPolicy.read(directory.path, last)
        spec, _ = EnvSource(config.env, config.env_kwargs).inspect()
        saved.require_spec(spec)
        algorithm = saved.algorithm(config.torso)
        return cls(config, spec, greedy_forward(algorithm), on_cpu(saved.params(algorithm)))

    def returns(self) -> list[float]:
        seed = derive_seed(self.config.seed, "trial")
        source = EnvSource(self.config.env, self.config.env_kwargs)
        with contextlib.closing(evaluation_envs(self.config, source, self.spec)) as envs:
            return greedy_returns(self.forward, self.params, envs, self.config, seed)
