"""Evaluates a saved policy in its run's environment."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.actors.forward import Forward
from qfleet.actors.greedy import Sample, greedy_sample
from qfleet.actors.horizon import LONGEST_WAIT, needs_search
from qfleet.agents.registry import make_config
from qfleet.agents.task import Task
from qfleet.config import trust
from qfleet.config.layers import override
from qfleet.config.settings import TASK_SETTINGS
from qfleet.errors import InputError, notify
from qfleet.logs.episodes import write_episodes
from qfleet.logs.recording import Recorder
from qfleet.messages import Horizon, Params
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from qfleet.seeds import derive_seed, own_global_generators
from qfleet.system.files import prepare_output

_SHARE_OF_STEPS = 0.05


def saved_with_task(
    directory: RunDirectory, changes: Mapping[str, Any], last: bool
) -> tuple[SavedPolicy, Task]:
    """Refuses `changes` that give an environment in which the policy cannot act."""
    stored = directory.agreed_config(changes, trust.OF_PLAY)
    task = Task.of(make_config(override(stored, changes)))
    return SavedPolicy.read(directory.path, last).playing_in(task.spec), task


def known_horizon(directory: RunDirectory, changes: Mapping[str, Any]) -> Horizon:
    """What a finished run has seen of its episodes' ends, unless `changes` make another task."""
    summary = directory.read_summary() or {}
    if not summary.get("episodes") or changes.keys() & set(TASK_SETTINGS):
        return Horizon()
    return Horizon(longest=summary["env_steps"] / summary["episodes"])


class SavedRun(NamedTuple):
    """A saved policy, and an environment that it is known to fit."""

    task: Task
    forward: Forward
    params: Params
    horizon: Horizon = Horizon()

    @classmethod
    def of_run(cls, directory: RunDirectory, changes: Mapping[str, Any], last: bool) -> "SavedRun":
        saved, task = saved_with_task(directory, changes, last)
        task = task.reading_as(saved.spec)
        algorithm = saved.algorithm(task.config.torso, task.config.agent)
        forward = Forward(algorithm)
        params = forward.place(saved.params(algorithm))
        return cls(task, forward, params, known_horizon(directory, changes))

    def sample(self, record: Path | None = None) -> Sample:
        """With `record`, the same episodes are written there as demonstrations."""
        config, spec = self.task.config, self.task.spec
        seed = derive_seed(config.seed, "trial")
        if record and spec.players:
            raise InputError("--record writes one player's episodes. Name that player by --seat.")
        if record:
            _prepare_recording(record)
        with own_global_generators(seed), contextlib.closing(self.task.evaluation_envs()) as envs:
            horizon = self.horizon
            if needs_search(config, horizon):
                horizon = self.task.search_for_end(envs, derive_seed(seed, "search"), LONGEST_WAIT)
            recorder = Recorder(spec, envs.count) if record else None
            sample = greedy_sample(
                self.forward,
                self.params,
                envs,
                config,
                seed,
                horizon,
                spare_steps=0 if config.eval_episodes or record else _SHARE_OF_STEPS * config.steps,
                match=self.task.match,
                listener=recorder,
            )
        if record and recorder:
            stride = envs.count if sample.horizon.in_lockstep else 1  # Each round counts once.
            episodes = recorder.episodes(stride * len(sample.returns))[::stride]
            write_episodes(record, episodes, spec)
            notify(f"Wrote {record}")
        return sample


def _prepare_recording(path: Path) -> None:
    prepare_output(path, [".safetensors"])
    if path.exists():  # It might be a policy, which has the same suffix.
        raise InputError(f"{path} exists already. Delete it, or name another file.")
