"""Searches the few settings that matter, and confirms the winner on new seeds."""

import dataclasses
import json
import math
import os
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qfleet.actors.scores import shown
from qfleet.agents.registry import recipe_of
from qfleet.config.files import config_text
from qfleet.config.layers import chosen_by_user, new_config
from qfleet.config.references import resolve
from qfleet.config.settings import Config
from qfleet.config.stored import shown_setting, stored_form
from qfleet.errors import Diverged, InputError, RunError, StopTraining, import_extra, notify
from qfleet.runs.diagnosis import require_learning
from qfleet.runs.directory import RunDirectory, write_config
from qfleet.runs.plan import plan_new
from qfleet.seeds import derive_seed
from qfleet.system.backends import cpu_only, start_without_async_dispatch
from qfleet.system.files import writing
from qfleet.training import resume, train

_FINALISTS, _NEW_SEEDS = 2, 3
_TRIALS_BEFORE_PRUNING = 4
_STAGES = 5  # Of the budget. A trial may be pruned at the end of each.


def tune(preset: str | None, settings: Mapping[str, Any], trials: int) -> Path:
    """Gives the winner's config. Called again with the same `run_dir`, it goes on."""
    import_extra("optuna", "tune")
    if (config := new_config(preset, settings)).data is not None:
        raise InputError(
            "tune confirms its winner on new episodes, and a log has none. Train with other "
            "values of cql_weight, and compare them by `qfleet eval --data`."
        )
    folder = RunDirectory.of_config(config)
    settings = {name: x for name, x in settings.items() if name != "run_dir"}
    with folder.held():
        search = _Search(preset, settings, folder.path)
        notify(f"Tuning {', '.join(search.space)} in {folder.path}")
        try:
            while len(search.finished()) < trials:
                search.run_trial(trials)
            return search.confirm()
        except KeyboardInterrupt:
            notify(f"To go on with the search, repeat the command with --run-dir {folder.path}")
            raise


def search_space(usual: Config) -> dict[str, list[Any]]:
    """Each setting's usual value, and others around it."""
    steps, ratio = usual.steps, usual.samples_per_insert
    is_soft = recipe_of(usual.agent).acts_softly  # Its returns must be of one step.
    space: dict[str, list[Any]] = {
        "learning_rate": [usual.learning_rate * x for x in (0.1, 0.3, 3)],
        "discount": [0.8, 0.9, 0.97, 0.99, 0.997] * (not usual.discounts),
        "n_step": [1, 3, 5, 10] * (not is_soft),
        "target_update_period": [max(1, round(usual.target_update_period * x)) for x in (0.3, 3)],
        "samples_per_insert": [ratio * x for x in (0.5, 2)] if ratio else [],
    }
    if not recipe_of(usual.agent).has_replay:
        space |= {"n_step": [], "target_update_period": []}
    if usual.epsilon is None and usual.exploration == "schedule":
        space["epsilon_decay_steps"] = [max(1, int(steps * x)) for x in (0.05, 0.2, 0.6)]
        space["exploration_hold"] = [1, 8]
    rounded = {name: {type(x)(float(f"{x:.3g}")) for x in values} for name, values in space.items()}
    return {name: sorted({getattr(usual, name), *x}) for name, x in rounded.items() if x}


class _Search:
    """Optuna keeps the trials in a journal. Each run has a folder, and resumes like any other."""

    def __init__(self, preset: str | None, settings: dict[str, Any], folder: Path) -> None:
        self._preset, self._settings, self._folder = preset, settings, folder
        self._is_per_step: bool | None = None  # What the runs so far were scored by.
        start_without_async_dispatch()
        with cpu_only():
            self._usual = plan_new(preset, settings).config
        chosen = chosen_by_user(preset, settings)
        self.space = {n: x for n, x in search_space(self._usual).items() if n not in chosen}
        if not self.space:
            raise InputError("Every setting that tune would search is given. Leave some out.")
        self._study = _open_study(folder / "study.log")
        self._require_same_search()
        for trial in self._study.trials:  # Their values become settings, which might name code.
            if not trial.params.keys() <= self.space.keys():
                raise InputError(
                    f"{folder / 'study.log'} holds trials of other settings than this search's. "
                    "Choose another run_dir."
                )

    def finished(self) -> list[Any]:
        return [trial for trial in self._study.trials if trial.state.is_finished()]

    def run_trial(self, of: int) -> None:
        """The first has the usual values. One that was interrupted comes before any new one."""
        import optuna

        study, states = self._study, optuna.trial.TrialState
        if not study.trials:
            study.enqueue_trial({name: getattr(self._usual, name) for name in self.space})
        seed = derive_seed(self._usual.seed, "tune", len(self.finished()))
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=seed)
        open_trials = study.get_trials(states=[states.RUNNING])
        trial = optuna.Trial(study, open_trials[0]._trial_id) if open_trials else study.ask()
        values = {name: trial.suggest_categorical(name, x) for name, x in self.space.items()}
        reported = set(study.trials[trial.number].intermediate_values)

        def prune(row: dict[str, float]) -> None:
            stage = int(_STAGES * row["env_steps"] / self._usual.steps)
            if "eval_return" in row and stage < _STAGES and stage not in reported:
                reported.add(stage)
                trial.report(row["eval_return"], stage)
                if trial.should_prune():
                    raise StopTraining

        summary = self._run(f"trial-{trial.number}", values, prune)
        require_learning(summary if summary and not trial.number else {})
        if summary is None or summary["stopped_by"] == "on_metrics":
            outcome = "pruned" if summary else "diverged"
            study.tell(trial, state=states.PRUNED if summary else states.FAIL)
        else:
            outcome = shown(summary["eval_return"])
            study.tell(trial, summary["eval_return"])
        notify(f"Trial {trial.number + 1} of {of}: {outcome}, with {_listed(values)}")

    def confirm(self) -> Path:
        """The best trial may owe that to its seed, so the finalists meet the usual values again."""
        complete = [trial for trial in self.finished() if trial.state.name == "COMPLETE"]
        first = self._study.trials[0]
        others = sorted((x for x in complete if x.params != first.params), key=lambda x: -x.value)
        finalists: dict[str, Any] = {}  # Two trials may have had the same values.
        for trial in others:
            finalists.setdefault(_listed(trial.params), trial)
        means = {}
        for trial in [first, *list(finalists.values())[:_FINALISTS]]:
            seeds = range(self._usual.seed + 1, self._usual.seed + 1 + _NEW_SEEDS)
            runs = [
                self._run(f"confirm-{trial.number}/seed-{x}", trial.params | {"seed": x})
                for x in seeds
            ]
            scores = [run["eval_return"] if run else -math.inf for run in runs]
            means[trial.number] = statistics.fmean(scores)
            label = f"Trial {trial.number + 1}" if trial.number else "Untuned"
            mean, each = shown(means[trial.number]), ", ".join(map(shown, scores))
            print(f"{label}: {mean} on new seeds ({each}), with {_listed(trial.params)}")
        winner = max(means, key=means.__getitem__)
        if means[winner] == -math.inf:
            raise RunError("Learning diverged with each of these settings. Lower learning_rate.")
        config = dataclasses.replace(self._usual, **self._study.trials[winner].params)
        write_config(path := self._folder / "best.toml", config_text(config))
        print(f"Trial {winner + 1} is best." if winner else "No trial beat the untuned settings.")
        return path

    def _run(self, name: str, values: dict[str, Any], prune: Any = None) -> dict[str, Any] | None:
        """The summary, or None if learning diverged."""
        directory, own = RunDirectory(self._folder / name), self._usual.on_metrics
        callbacks = [resolve(own, "on_metrics")] if own else []
        callbacks += [prune] if prune else []
        quiet = {"progress": False, "on_metrics": lambda row: [call(row) for call in callbacks]}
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
        is_per_step = summary.get("eval_measure") == "reward per step"
        if self._is_per_step not in (None, is_per_step):
            raise InputError(
                "Episodes ended in some trials and never in others, and a return cannot be ranked "
                "against a reward per step. Set eval_max_steps, with another run_dir."
            )
        self._is_per_step = is_per_step

    def _require_same_search(self) -> None:
        search = stored_form(self._usual) | {"progress": None, "searched": list(self.space)}
        now = json.loads(json.dumps(search))  # As the journal gives it back.
        before = self._study.user_attrs.get("settings", now)
        for name in (name for name in before if before[name] != now.get(name)):
            raise InputError(
                f"{self._folder} holds a search with {shown_setting(name, before[name])}, not "
                f"{shown_setting(name, now.get(name))}. Repeat its command, with that setting "
                "as it was, or choose another run_dir."
            )
        self._study.set_user_attr("settings", now)


def _open_study(path: Path) -> Any:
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
    return optuna.create_study(
        study_name="qfleet",
        storage=storage,
        load_if_exists=True,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=2),
    )


def _drop_torn_line(journal: Path) -> None:
    """A kill or a full disk may cut the last one short, and Optuna would append to it."""
    *earlier, last = journal.read_bytes().splitlines(keepends=True) or [b""]
    try:
        json.loads(last)
        is_whole = last.endswith(b"\n")
    except ValueError:
        is_whole = False
    if not is_whole:
        os.truncate(journal, sum(map(len, earlier)))


class _NoLock:
    """The folder's lock serves. Optuna's own is a file, which a kill would leave behind."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _listed(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
