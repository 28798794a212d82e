"""The search behind `tune`: tries values of the few settings that matter, with Optuna, and
confirms the winner on new seeds.
"""

import json
import math
import os
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.actors.scores import shown
from qfleet.agents.registry import SETTINGS, recipe_of
from qfleet.config import migrate, references, trust
from qfleet.config.config_file import settings_text
from qfleet.config.layers import Base, Layers
from qfleet.config.resolve import STORED
from qfleet.config.settings import Config
from qfleet.config.stored import shown_setting, stored_form
from qfleet.envs.make import borrow_vector
from qfleet.errors import (
    Diverged,
    InputError,
    RunError,
    StopTraining,
    by_caller,
    import_extra,
    notify,
    printable,
    spell_command,
    spell_setting,
)
from qfleet.messages import PER_STEP, PER_TIME, Listener
from qfleet.policy.evaluation import unstored_objects
from qfleet.runs.diagnosis import require_learning
from qfleet.runs.directory import RunDirectory, write_config
from qfleet.seeds import derive_seed
from qfleet.system.backends import start_without_async_dispatch
from qfleet.system.files import writing
from qfleet.training import resolved_config, resume, train

if TYPE_CHECKING:
    import optuna

_FINALISTS, _NEW_SEEDS = 2, 3
_TRIALS_BEFORE_PRUNING = 4
_STAGES = 5  # Of the budget. A trial may be pruned at the end of each.
_STUDY = "qfleet"


def search(preset: Base, settings: Mapping[str, Any], trials: int) -> Path:
    """Runs a search, or goes on with the one in `run_dir`, and gives the winner's config file."""
    settings = borrow_vector(settings)
    config = Layers.of(preset, settings).provisional
    import_extra("optuna", "tune")
    if config.data is not None:
        raise InputError(
            "tune confirms its winner on new episodes, and a log has none. Train with other values "
            f"of cql_weight, and compare them by `{spell_command('eval', 'RUN_DIR', data='FILE')}`."
        )
    folder = RunDirectory.of_config(config)
    settings.pop("run_dir", None)
    with folder.held():
        state = _Search(preset, settings, folder.path)
        notify(f"Tuning {', '.join(state.space)} in {folder.path}")
        try:
            while len(state.finished()) < trials:
                state.run_trial(trials)
            return state.write_best(state.confirm())
        except KeyboardInterrupt:
            again = by_caller(command="repeat the command", python="repeat the call")
            place = spell_setting("run_dir", folder.path)
            notify(f"To go on with the search, {again} with {place}")
            raise


def search_space(untuned: Config) -> dict[str, list[Any]]:
    """The values to try of each setting: its untuned one, and others around it."""
    recipe = recipe_of(untuned.agent)
    around: dict[str, list[Any]] = {}
    around["learning_rate"] = [untuned.learning_rate * x for x in (0.1, 0.3, 3)]
    if not untuned.discounts:
        around["discount"] = [0.8, 0.9, 0.97, 0.99, 0.997]
    if recipe.has_replay and not recipe.acts_softly:  # A soft agent's returns are of one step.
        around["n_step"] = [1, 3, 5, 10]
    if recipe.has_replay:
        period = untuned.target_update_period
        around["target_update_period"] = [max(1, round(period * x)) for x in (0.3, 3)]
    if untuned.samples_per_insert:
        around["samples_per_insert"] = [untuned.samples_per_insert * x for x in (0.5, 2)]
    if untuned.epsilon is None and untuned.exploration == "schedule":
        around["epsilon_decay_steps"] = [max(1, int(untuned.steps * x)) for x in (0.05, 0.2, 0.6)]
        around["exploration_hold"] = [1, 8]
    return {
        name: sorted({getattr(untuned, name), *map(_to_three_digits, values)})
        for name, values in around.items()
    }


def _to_three_digits(number: float) -> float:
    rounded = float(f"{number:.3g}")
    return int(rounded) if isinstance(number, int) else rounded


class _Search:
    """A search in its folder.

    Optuna keeps the trials in a journal. Each run has a folder of its own, and resumes like any
    other.
    """

    def __init__(self, preset: Base, settings: dict[str, Any], folder: Path) -> None:
        self._preset, self._settings, self._folder = preset, settings, folder
        self._layers = Layers.of(preset, settings)
        self._is_per_step: bool | None = None  # What the runs so far were scored by.
        start_without_async_dispatch()
        self._untuned = resolved_config(preset, settings)
        self._find_space()
        self._storage, self._study = _open_study(folder / "study.log")
        if "settings" in self._study.user_attrs:
            self._go_on_from(self._study.user_attrs["settings"])
        self._study.set_user_attr("settings", self._description())
        for trial in self._study.trials:  # Their values become settings, which might name code.
            if not trial.params.keys() <= self.space.keys():
                raise InputError(
                    f"{folder / 'study.log'} holds trials of other settings than this search's. "
                    "Choose another run_dir."
                )

    def finished(self) -> "list[optuna.trial.FrozenTrial]":
        return [trial for trial in self._study.trials if trial.state.is_finished()]

    def run_trial(self, of: int) -> None:
        """Runs the next trial: one that was interrupted, or else a new one.

        The first of all has the untuned values.
        """
        import optuna

        study, states = self._study, optuna.trial.TrialState
        if not study.trials:
            study.enqueue_trial({name: getattr(self._untuned, name) for name in self.space})
        seed = derive_seed(self._untuned.seed, "tune", len(self.finished()))
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=seed)
        open_trials = study.get_trials(states=[states.RUNNING])
        trial = self._reopen(open_trials[0].number) if open_trials else study.ask()
        values = {name: trial.suggest_categorical(name, x) for name, x in self.space.items()}
        reported = set(study.trials[trial.number].intermediate_values)

        def prune(row: dict[str, float]) -> None:
            stage = int(_STAGES * row["env_steps"] / self._untuned.steps)
            if self._untuned.limits:  # An early return may be owed to a breach.
                return
            if "eval_return" in row and stage < _STAGES and stage not in reported:
                reported.add(stage)
                trial.report(row["eval_return"], stage)
                if trial.should_prune():
                    raise StopTraining

        summary = self._run(f"trial-{trial.number}", values, prune)
        if summary and trial.number == 0:
            require_learning(summary)
        if summary is None or summary["stopped_by"] == "on_metrics":
            outcome = "pruned" if summary else "diverged"
            study.tell(trial, state=states.PRUNED if summary else states.FAIL)
        elif not summary.get("keeps_limits", True):
            outcome = "misses a limit"
            study.tell(trial, state=states.PRUNED)
        else:
            outcome = shown(summary["eval_return"])
            study.tell(trial, summary["eval_return"])
        notify(f"Trial {trial.number + 1} of {of}: {outcome}, with {_listed(values)}")

    def confirm(self) -> dict[str, Any]:
        """The values that do best on new seeds, among the finalists and the untuned ones.

        The best trial may owe its score to its seed.
        """
        complete = [trial for trial in self.finished() if trial.state.name == "COMPLETE"]
        first = self._study.trials[0]
        others = [trial for trial in complete if trial.params != first.params]
        others.sort(key=lambda trial: trial.values[0], reverse=True)
        finalists: dict[str, optuna.trial.FrozenTrial] = {}
        for trial in others:  # Two may have had the same values.
            finalists.setdefault(_listed(trial.params), trial)
        means = {}
        for trial in [first, *list(finalists.values())[:_FINALISTS]]:
            seeds = range(self._untuned.seed + 1, self._untuned.seed + 1 + _NEW_SEEDS)
            runs = [
                self._run(f"confirm-{trial.number}/seed-{x}", trial.params | {"seed": x})
                for x in seeds
            ]
            scores = [
                run["eval_return"] if run and run.get("keeps_limits", True) else -math.inf
                for run in runs
            ]
            means[trial.number] = statistics.fmean(scores)
            label = f"Trial {trial.number + 1}" if trial.number else "Untuned"
            mean, each = shown(means[trial.number]), ", ".join(map(shown, scores))
            print(f"{label}: {mean} on new seeds ({each}), with {_listed(trial.params)}")
        winner = max(means, key=means.__getitem__)
        if means[winner] == -math.inf:
            if self._untuned.limits:
                raise RunError("None of these settings kept the limits on every seed. Loosen them.")
            raise RunError("Learning diverged with each of these settings. Lower learning_rate.")
        print(f"Trial {winner + 1} is best." if winner else "No trial beat the untuned settings.")
        return self._study.trials[winner].params

    def write_best(self, values: dict[str, Any]) -> Path:
        """Writes what the user gave and what the search changed, which together train the winner.

        Every other setting is left to its default, so that it still follows a larger budget.
        """
        winner = resolved_config(self._preset, self._settings | values)
        wanted = stored_form(winner)
        objects = winner.flat() | self._layers.given  # A config keeps no arrays of demonstrations.
        # A run's own config may hold choices that it does not mark, even the environment.
        kept = [name for name in wanted if self._untuned.origin(name) == STORED]
        changed = [name for name in values if values[name] != getattr(self._untuned, name)]
        names = [name for name in (*self._layers.given, *kept, *changed) if name in wanted]
        while True:  # A default may follow a changed value, or be another than the search had.
            given = {name: objects[name] for name in names}
            got = stored_form(resolved_config(self._layers.preset_name, given))
            missed = [x for x in wanted if x not in names and wanted[x] != got.get(x)]
            if not missed:
                break
            names += missed
        path = self._folder / "best.toml"
        text = settings_text({name: wanted[name] for name in names}, self._layers.preset_name)
        write_config(path, text)
        print(f"Train with: {printable(spell_command('train', path, **_again(winner)))}")
        return path

    def _find_space(self) -> None:
        space = search_space(self._untuned)
        self.space = {name: space[name] for name in space if name not in self._layers.given}
        if not self.space:
            raise InputError("Every setting that tune would search is given. Leave some out.")

    def _description(self) -> dict[str, Any]:
        """What the journal keeps to tell this search from another, in the form that it returns."""
        settings = stored_form(self._untuned) | {"progress": None, "searched": list(self.space)}
        return json.loads(json.dumps(settings))

    def _go_on_from(self, stored: dict[str, Any]) -> None:
        """Takes over the settings that the search began with. Refuses a given one that differs.

        A default may have changed since, and trials can only be ranked under the same settings.
        """
        filled = migrate.filled_in(stored)
        before = {name: filled.get(name, stored[name]) for name in stored}
        now = self._description()
        differing = [name for name in before if name in now and before[name] != now[name]]
        for name in differing:
            if name != "searched" and (name in self._layers.given or _may_name_code(name)):
                raise self._other_search(name, before[name], now[name])
        kept = {name: before[name] for name in differing if name != "searched"}
        if kept:
            notify(f"The search goes on with what it began with: {_listed(kept)}")
            self._settings = kept | self._settings
            self._untuned = resolved_config(self._preset, self._settings)
            self._find_space()
        if before.get("searched", list(self.space)) != list(self.space):
            raise self._other_search("searched", before["searched"], list(self.space))

    def _other_search(self, name: str, before: Any, now: Any) -> InputError:
        again = by_caller(command="command", python="call")
        return InputError(
            f"{self._folder} holds a search with {shown_setting(name, before)}, not "
            f"{shown_setting(name, now)}. Repeat its {again}, with that setting as it was, or "
            "choose another run_dir."
        )

    def _reopen(self, number: int) -> "optuna.Trial":
        import optuna

        study_id = self._storage.get_study_id_from_name(_STUDY)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(self._study, trial_id)

    def _run(
        self, name: str, values: dict[str, Any], prune: Listener | None = None
    ) -> dict[str, Any] | None:
        """Trains or finishes one run, and gives its summary, or None if learning diverged."""
        directory, own = RunDirectory(self._folder / name), self._untuned.on_metrics
        callbacks = [references.resolve(own, "on_metrics")] if own else []
        if prune:
            callbacks.append(prune)

        def call_each(row: dict[str, float]) -> None:
            for callback in callbacks:
                callback(row)

        quiet = {"progress": False, "on_metrics": call_each}
        try:
            summary = directory.read_summary()
            if summary is None and directory.config.exists():
                summary = resume(directory.path, **self._settings | values | quiet).summary
            elif summary is None:
                settings = {"checkpoint_replay": False, **self._settings, **values, **quiet}
                summary = train(self._preset, **settings, run_dir=directory.path).summary
        except Diverged:
            return None
        self._require_same_measure(summary)
        return summary

    def _require_same_measure(self, summary: dict[str, Any]) -> None:
        is_per_step = summary.get("eval_measure") in (PER_STEP, PER_TIME)
        if self._is_per_step not in (None, is_per_step):
            raise InputError(
                "Episodes ended in some trials and never in others, and a return cannot be ranked "
                "against a reward per step. Set eval_max_steps, with another run_dir."
            )
        self._is_per_step = is_per_step


def _may_name_code(setting: str) -> bool:
    """Whether a setting may name code, a file or a host. A journal may be a stranger's."""
    if setting not in SETTINGS or setting in trust.OF_TRAINING:
        return True
    return str in SETTINGS[setting].kinds


def _again(config: Config) -> dict[str, Any]:
    """The keywords that a config file cannot stand for, as they may be shown."""
    objects = unstored_objects(config)
    if "env_kwargs" in objects:  # They may hold a token.
        objects["env_kwargs"] = ...
    return objects


def _open_study(path: Path) -> "tuple[optuna.storages.BaseStorage, optuna.Study]":
    import optuna
    from optuna.storages import journal

    with writing(path):
        path.touch(0o600)
        path.chmod(0o600)  # It holds env_kwargs, and may be an earlier release's.
        _drop_torn_line(path)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    lock: Any = _NoLock()
    try:
        storage = optuna.storages.JournalStorage(journal.JournalFileBackend(str(path), lock))
    except (ValueError, LookupError, TypeError, AssertionError):
        raise InputError(f"{path} is damaged. Restore it, or choose another run_dir.") from None
    return storage, optuna.create_study(
        study_name=_STUDY,
        storage=storage,
        load_if_exists=True,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=2),
    )


def _drop_torn_line(journal: Path) -> None:
    """Drops a last line that a kill or a full disk cut short. Optuna would append to it."""
    *earlier, last = journal.read_bytes().splitlines(keepends=True) or [b""]
    try:
        json.loads(last)
        is_whole = last.endswith(b"\n")
    except ValueError:
        is_whole = False
    if not is_whole:
        os.truncate(journal, sum(map(len, earlier)))


class _NoLock:
    """Stands in for Optuna's lock file, which a kill would leave behind. The folder is locked."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _listed(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
