"""Evaluates a saved policy in its run's environment, or a rule in the one that is named."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.actors.following import RuleForward
from qfleet.actors.forward import Forward
from qfleet.actors.greedy import GreedyForward, greedy_sample, search_for_end
from qfleet.actors.scores import LONGEST_WAIT, EpisodeSample, needs_search
from qfleet.config import trust
from qfleet.config.layers import new_config, stored_config
from qfleet.config.references import GIVEN_IN_PYTHON
from qfleet.config.settings import TASK_SETTINGS, Config
from qfleet.config.stored import stored_form
from qfleet.errors import InputError, display_value, notify, spell_setting
from qfleet.logs.episodes import Recorder, write_episodes
from qfleet.messages import PER_STEP, PER_TIME, Horizon, Params, Quota
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from qfleet.runs.task import Task
from qfleet.seeds import derive_seed, own_global_generators
from qfleet.system.files import prepare_output

_SHARE_OF_STEPS = 0.05  # Of the run's budget, for more episodes while the score is unsure.


class GivenRun(NamedTuple):
    """A run as the caller gave it: its directory, and what only the caller holds."""

    directory: RunDirectory
    objects: Mapping[str, Any]  # Settings that no file can hold, such as a class from a notebook.
    last: bool = False
    loaded: SavedPolicy | None = None  # If it was given as a policy, which may be gone from disk.
    discount: float | None = None  # The one of its `discounts` that such a policy was loaded with.

    @property
    def is_lone_policy(self) -> bool:
        """Whether it is the path of a policy's file, or was loaded from one outside any run."""
        if self.loaded is None:
            return self.directory.path.is_file()
        return not self.directory.config.exists()

    def read_policy(self) -> SavedPolicy:
        return self.loaded or SavedPolicy.read(self.directory.path, self.last)

    def policy_and_task(
        self, changes: Mapping[str, Any], with_rule: bool = False
    ) -> tuple[SavedPolicy, Task]:
        """The policy, and the run's task under `changes`. Refuses one in which it cannot act.

        A policy stands alone, so the run's rule is read, and agreed to, only `with_rule`.
        """
        given = over_objects(self.objects, changes)
        if not self.is_lone_policy:
            stored = self.directory.agreed_config(given, trust.OF_PLAY + ("rule",) * with_rule)
        elif "env" in given:
            stored = self.read_policy().network_settings
        else:
            raise InputError(
                "A policy's file alone names no environment. "
                f"Name one by {spell_setting('env')}, or give the run's directory."
            )
        task = Task.of(stored_config(stored, given if with_rule else given | {"rule": None}))
        if changes.keys() & {"measures", "limits", "env"}:
            task.check_measures()
        return self.read_policy().adapted_to(task.spec), task


def unstored_objects(config: Config) -> dict[str, Any]:
    """The code of a run that config.toml cannot hold, such as a class from a notebook."""
    stored, values = stored_form(config), config.flat()
    return {name: values[name] for name in trust.OF_TRAINING if holds_an_object(stored[name])}


def holds_an_object(stored: object) -> bool:
    """Whether the stored form of a setting only marks the place of some Python object."""
    if isinstance(stored, dict):
        return any(map(holds_an_object, stored.values()))
    if isinstance(stored, list | tuple):
        return any(map(holds_an_object, stored))
    return stored == GIVEN_IN_PYTHON


def over_objects(objects: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The user's changes laid over the objects that a run was trained with."""
    settings = {**objects, **changes}
    if "env_kwargs" in objects and isinstance(changes.get("env_kwargs"), Mapping):
        settings["env_kwargs"] = {**objects["env_kwargs"], **changes["env_kwargs"]}
    return settings


def known_horizon(directory: RunDirectory, changes: Mapping[str, Any]) -> Horizon:
    """What a finished run has seen of its episodes' ends, unless `changes` make another task."""
    if changes.keys() & set(TASK_SETTINGS):
        return Horizon()
    summary = directory.read_summary() or {}
    if summary.get("eval_measure") in (PER_STEP, PER_TIME) and directory.step_record.exists():
        return Horizon(waited=summary["eval_cut_at"])  # Its steps are too dear for a search.
    if not summary.get("episodes"):
        return Horizon()
    return Horizon(longest=summary["env_steps"] / summary["episodes"])


class SavedRun(NamedTuple):
    """A saved policy or a rule, and an environment that it is known to fit."""

    task: Task
    forward: GreedyForward
    params: Params
    horizon: Horizon = Horizon()

    @classmethod
    def of(cls, run: GivenRun, changes: Mapping[str, Any], with_rule: bool = False) -> "SavedRun":
        saved, task = run.policy_and_task(changes, with_rule)
        task = task.with_fields_of(saved.spec)
        algorithm = saved.algorithm(task.config.torso, task.config.agent)
        forward = Forward(algorithm)
        params = forward.place(saved.params(algorithm))
        return cls(task, forward, params, known_horizon(run.directory, changes))

    @classmethod
    def of_rule(cls, rule: Callable[..., Any], settings: Mapping[str, Any]) -> "SavedRun":
        if "env" not in settings:
            raise InputError(
                f"A rule names no environment. Give a run, or a rule with {spell_setting('env')}, "
                f"and not {display_value(rule)} alone."
            )
        settings = {**settings, "rule": rule, "start_from_rule": False}
        task = Task.of(new_config(None, settings))
        if task.spec.candidates and task.inspection and task.inspection.has_table:
            task = Task.of(new_config(None, {"candidates": None, **settings}))  # So it records.
        task.check_measures()
        return cls(task, RuleForward(task.spec), None)

    def sample(self, record: Path | None = None) -> EpisodeSample:
        """Plays greedy episodes. With `record`, they are written there as demonstrations too."""
        config, spec = self.task.config, self.task.spec
        seed = derive_seed(config.seed, "trial")
        if record and spec.players:
            seat = spell_setting("seat")
            raise InputError(f"A recording holds one player's episodes. Name the player by {seat}.")
        if record and (spec.lists or spec.has_streams):
            raise InputError(
                "A recording holds arrays of fixed shapes from one decision maker. For a Box of "
                f"rows, train and record with {spell_setting('candidates', 'none')}."
            )
        if record:
            _prepare_recording(record)
        horizon = self.horizon
        if needs_search(config, horizon):
            with (
                own_global_generators(seed),
                contextlib.closing(self.task.evaluation_envs()) as envs,
            ):
                found = search_for_end(envs, spec, derive_seed(seed, "search"), LONGEST_WAIT)
            horizon = Horizon(found.longest, found.waited)
        with own_global_generators(seed), contextlib.closing(self.task.evaluation_envs()) as envs:
            recorder = Recorder(spec, envs.count) if record else None
            spare = 0 if config.eval_episodes or record else _SHARE_OF_STEPS * config.steps
            sample = greedy_sample(
                self.forward,
                self.params,
                envs,
                config,
                seed,
                horizon,
                quota=Quota(
                    config.least_eval_episodes, spare, stops_when_sure=not config.watched.keys
                ),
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
