"""Evaluates a saved policy in its run's environment."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.actors.evaluator import greedy_returns
from qfleet.actors.forward import Forward
from qfleet.agents.registry import make_config
from qfleet.agents.task import Task
from qfleet.configs.layers import override
from qfleet.data.episodes import write_episodes
from qfleet.data.recording import Recorder
from qfleet.errors import InputError, notify
from qfleet.messages import Params
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from qfleet.seeds import derive_seed
from qfleet.system.files import prepare_output

_SHARE_OF_STEPS = 0.05


def saved_with_task(
    directory: RunDirectory, changes: Mapping[str, Any], last: bool
) -> tuple[SavedPolicy, Task]:
    """Refuses `changes` that give an environment in which the policy cannot act."""
    task = Task.of(make_config(override(directory.read_config(), changes)))
    return SavedPolicy.read(directory.path, last).playing_in(task.spec), task


class SavedRun(NamedTuple):
    """A saved policy, and an environment that it is known to fit."""

    task: Task
    forward: Forward
    params: Params

    @classmethod
    def of_run(cls, directory: RunDirectory, changes: Mapping[str, Any], last: bool) -> "SavedRun":
        saved, task = saved_with_task(directory, changes, last)
        task = task.reading_as(saved.spec)
        algorithm = saved.algorithm(task.config.torso, task.config.agent)
        forward = Forward(algorithm)
        return cls(task, forward, forward.place(saved.params(algorithm)))

    def returns(self, record: Path | None = None) -> list[float]:
        """With `record`, the same episodes are written there as demonstrations."""
        config, spec = self.task.config, self.task.spec
        seed = derive_seed(config.seed, "trial")
        if record and spec.players:
            raise InputError("--record writes one player's episodes. Name that player by --seat.")
        if record:
            _prepare_recording(record)
        with contextlib.closing(self.task.evaluation_envs()) as envs:
            recorder = Recorder(spec, envs.count) if record else None
            spare = 0 if config.eval_episodes or record else _SHARE_OF_STEPS * config.steps
            returns, _ = greedy_returns(
                self.forward, self.params, envs, config, seed, recorder, spare, self.task.match
            )
        if record and recorder:
            write_episodes(record, recorder.episodes(len(returns)), spec)
            notify(f"Wrote {record}")
        return returns


def _prepare_recording(path: Path) -> None:
    prepare_output(path, [".safetensors"])
    if path.exists():  # It might be a policy, which has the same suffix.
        raise InputError(f"{path} exists already. Delete it, or name another file.")
