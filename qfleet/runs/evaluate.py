"""Evaluates a saved policy in its run's environment."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from qfleet.actors.acting import Forward, greedy_forward
from qfleet.actors.evaluator import greedy_returns
from qfleet.actors.variable_client import on_cpu
from qfleet.envs.source import EnvSource
from qfleet.messages import Params
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from qfleet.runs.roles import Task
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.settings.layers import override


class Trial(NamedTuple):
    """A saved policy, and an environment that it is known to fit."""

    task: Task
    forward: Forward
    params: Params

    @classmethod
    def of_run(cls, directory: RunDirectory, changes: Mapping[str, Any], last: bool) -> "Trial":
        config = Config(**override(directory.read_config(), changes))
        saved = SavedPolicy.read(directory.path, last)
        source = EnvSource(config.env, config.env_kwargs)
        spec, _ = source.inspect()
        saved.require_spec(spec)
        algorithm = saved.algorithm(config.torso)
        params = on_cpu(saved.params(algorithm))
        return cls(Task(config, source, spec), greedy_forward(algorithm), params)

    def returns(self) -> list[float]:
        config = self.task.config
        seed = derive_seed(config.seed, "trial")
        with contextlib.closing(self.task.evaluation_envs()) as envs:
            return greedy_returns(self.forward, self.params, envs, config, seed)
