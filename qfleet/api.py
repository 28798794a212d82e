"""The public functions behind the commands. Each command's flags are its function's keywords.

Here arguments are checked, and a run that is named by a path, a `Result` or a `Policy` is brought
to one form. Each function imports its work when it is called, so that this module loads no JAX.
"""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import json as json_module
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from qfleet.agents.registry import SETTINGS, checked_settings, is_users
from qfleet.config import trust
from qfleet.config.declare import Declaration, checked
from qfleet.config.settings import SCORE_SETTINGS
from qfleet.errors import (
    InputError,
    by_caller,
    concealing_errors,
    display_name,
    display_value,
    notify,
    spell_command,
    spell_setting,
    unknown_name,
)
from qfleet.result import Readout, Report, Result, config_behind, network_code
from qfleet.runs.directory import RunDirectory
from qfleet.system.files import PICTURE_SUFFIXES, prepare_output, write_atomically

if TYPE_CHECKING:
    from qfleet.policy.evaluation import GivenRun
    from qfleet.policy.loading import Policy
    from qfleet.reporting.comparison import Entrant

AnyPath: TypeAlias = str | os.PathLike[str]  # A Result is one too.
Rule: TypeAlias = Callable[..., Any]

_PLAY_SETTINGS = tuple(dict.fromkeys([*SCORE_SETTINGS, *trust.OF_PLAY, "measures", "limits"]))
# The settings that each function takes in place of a run's own.
EVALUATE_SETTINGS = ("seed", *_PLAY_SETTINGS, "action_bins", "columns", "one_decision")
COMPARE_SETTINGS = (*_PLAY_SETTINGS, "action_bins")
REPORT_SETTINGS = ("rule", *COMPARE_SETTINGS)
_MOST_REPORTED = 50
_SWITCH = Declaration((bool,), None, "")


@overload
def train(preset: AnyPath | None = None, *, dry_run: Literal[True], **settings: Any) -> Readout: ...
@overload
def train(  # type: ignore[overload-overlap]
    preset: AnyPath | None = None, *, seeds: Iterable[int], **settings: Any
) -> list[Result]: ...
@overload
def train(preset: AnyPath | None = None, **settings: Any) -> Result: ...
def train(
    preset: AnyPath | None = None,
    *,
    seeds: Iterable[int] | None = None,
    resume: bool = False,
    dry_run: bool = False,
    **settings: Any,
) -> Result | list[Result] | Readout:
    """Trains to the budget, from a preset's name or a TOML file, with any setting as a keyword.

    With `data`, it learns from that log and takes no step in any environment but to judge.
    With `seeds`, it makes a run for each in `run_dir/seed-N`, and gives a list of results.
    With `resume`, it goes on if `run_dir` holds the run, so that a scheduler can repeat the call.
    With `dry_run`, it trains and writes nothing, and gives the resolved settings, which print as
    TOML with the origin of each.

    Raises `InputError` for bad input and `RunError` for a failed run. On SIGINT, SIGTERM, SIGHUP,
    SIGUSR1 or SIGUSR2 it takes a checkpoint and raises `KeyboardInterrupt`.
    """
    _check_preset(preset)
    _refuse_mistyped_keywords(train, settings)
    numbers = [] if seeds is None else _checked_seeds(seeds, settings)
    resume = _checked_switch("resume", resume)
    if _checked_switch("dry_run", dry_run):
        return _dry_run(preset, settings, numbers, resume)
    from qfleet.training import train_all

    results = train_all(preset, settings, numbers, resume)
    return results if numbers else results[0]


@overload
def resume(run_dir: Result, **settings: Any) -> Result: ...
@overload
def resume(run_dir: list[Result], **settings: Any) -> list[Result]: ...
@overload
def resume(run_dir: AnyPath, **settings: Any) -> Any: ...
def resume(run_dir: AnyPath | list[Result], **settings: Any) -> Result | list[Result]:
    """Goes on from a run's last checkpoint, to its budget or to a larger `steps`.

    For a list of runs, or a folder that `seeds` made, it goes on with each, and gives a list.
    """
    runs = _flattened([run_dir])
    if not runs:
        raise InputError("run_dir is an empty list. Name at least one run.")
    directories = [RunDirectory(_checked_path("run_dir", run)) for run in runs]
    if not isinstance(run_dir, list | tuple):
        seeds = directories[0].seeds()
        results = _resume_together(seeds or directories, run_dir, settings)
        return results if seeds else results[0]
    if _are_seeds_of_one_run(runs):
        return _resume_together(directories, runs[0], settings)
    results = []
    for run, directory in zip(runs, directories, strict=True):
        results += _resume_together(directory.seeds() or [directory], run, settings)
    return results


@concealing_errors()
def evaluate(
    run: "AnyPath | Policy | Rule",
    *,
    episodes: int | None = None,
    last: bool = False,
    video: AnyPath | None = None,
    record: AnyPath | None = None,
    data: Any = None,
    json: bool = False,
    **settings: Any,
) -> Readout:
    """Plays greedy episodes with a run's policy or, with `data`, estimates its worth from a log.

    In place of a run it plays a rule, as `compare` takes one, in the `env` that is given.
    The result has the entries of `qfleet eval --json`, such as `mean_return`, and prints as that
    command's lines, or with `json` as JSON. `settings`, such as `env` and `seed`, take the place
    of the run's own.
    """
    _require_known_keywords(evaluate, settings, EVALUATE_SETTINGS)
    last, json = _checked_switch("last", last), _checked_switch("json", json)
    film = None if video is None else _checked_path("video", video)
    recording = None if record is None else _checked_path("record", record)
    if data is not None and (episodes is not None or film or recording):
        names = by_caller(
            command="--episodes, --video and --record are for play. Leave out --data.",
            python="episodes, video and record are for play. Leave out data.",
        )
        raise InputError(names)
    changes = _checked_changes(settings)
    if episodes is not None:
        declared = {"episodes": SETTINGS["eval_episodes"]}
        changes["eval_episodes"] = checked(declared, {"episodes": episodes})["episodes"]
    given = _as_rule(run) or _given_run(run, last)
    if callable(given):
        if data is not None or film or last:
            names = by_caller(command="--data, --video and --last", python="data, video and last")
            raise InputError(f"{names} are for a run's policy, and not for a rule.")
    elif given.discount is not None:
        raise InputError(
            "evaluate plays the largest of a run's discounts. Load the policy with no discount, "
            'or score this one by qfleet.compare(policy, "random").'
        )
    from qfleet.system.backends import cpu_only

    with cpu_only():
        if data is None or callable(given):
            entries, text = _play(given, changes, film, recording)
        else:
            entries, text = _estimate(given, changes | {"data": data})
    return Readout(entries, json_module.dumps(entries) if json else text)


@concealing_errors()
def compare(
    *contenders: "AnyPath | Policy | Rule | list[Result]",
    episodes: int = 100,
    seed: int = 10_000,
    last: bool = False,
    plot: AnyPath | None = None,
    json: bool = False,
    **settings: Any,
) -> Readout:
    """Plays runs, rules and random play on the same seeds, and compares the first with each other.

    A contender is a run, a loaded policy, "random", or a rule: a function of the observation, a
    class of such objects, or its `module:name`. The result has the entries of
    `qfleet compare --json`, and prints as that command's table, or with `json` as JSON.
    `settings`, such as `env`, take the place of the runs' own.
    """
    _require_known_keywords(compare, settings, COMPARE_SETTINGS)
    players = _flattened(contenders)
    if len(players) < 2:
        example = spell_command("compare", "RUN_DIR", "random")
        raise InputError(f"Name at least two contenders, as in `{example}`.")
    count = _checked_whole("episodes", episodes, 2, 10**7)
    first_seed = _checked_whole("seed", seed, 0, 2**30)
    last, json = _checked_switch("last", last), _checked_switch("json", json)
    changes = _checked_changes(settings)
    picture = None if plot is None else _checked_path("plot", plot)
    if picture:
        prepare_output(picture, PICTURE_SUFFIXES)
    from qfleet.reporting.comparison import run_comparison
    from qfleet.system.backends import cpu_only

    entrants = [_entrant(player, last) for player in players]
    with cpu_only():
        comparison = run_comparison(
            _labels(players), entrants, changes, range(first_seed, first_seed + count)
        )
    if picture:
        from qfleet.reporting.figures import plot_intervals

        scores, leads = comparison.scores, comparison.differences
        plot_intervals(comparison.names, scores, leads, picture, comparison.measure_name)
        notify(f"Wrote {picture}")
    entries = comparison.as_json()
    if json:
        return Readout(entries, json_module.dumps(entries))
    return Readout(entries, comparison.as_text(), comparison.tables_and_notes())


@concealing_errors()
def report(*runs: AnyPath | list[Result], output: AnyPath | None = None, **settings: Any) -> Report:
    """Writes one HTML page on runs, or on folders of runs, which needs no network.

    `output` is by default report.html in the first folder. With `settings`, such as a `rule` or
    `measures` that a run lacked, each is scored anew.
    """
    _require_known_keywords(report, settings, REPORT_SETTINGS)
    given = _flattened(runs)
    if not given:
        raise InputError(f"Name at least one run, as in `{spell_command('report', 'RUN_DIR')}`.")
    first, changes = _checked_path("A run", given[0]), _checked_changes(settings)
    path = first / "report.html" if output is None else _checked_path("output", output)
    from qfleet.reporting.curves import find_runs

    found: dict[str, Any] = {}
    for run in given:
        if isinstance(run, Result):
            found[_label(run)] = run
        else:
            found |= {_from_here(x.path): x.path for x in find_runs([_checked_path("A run", run)])}
    if len(found) > _MOST_REPORTED:
        raise InputError(f"A report takes up to {_MOST_REPORTED} runs, and these are {len(found)}.")
    prepare_output(path, [".html"])
    from qfleet.reporting.report import report_page
    from qfleet.system.backends import cpu_only

    with cpu_only():
        page, answer = report_page({x: _given_run(run, False) for x, run in found.items()}, changes)
    write_atomically(path, page.encode())
    return Report(path, answer)


def plot(
    *runs: AnyPath | list[Result],
    x: Literal["steps", "time"] = "steps",
    metric: str = "episode_return",
    output: AnyPath | None = None,
    **unknown: Any,
) -> Path:
    """Draws the learning curves of runs, or of folders of runs, and gives the picture's path.

    Runs that differ only in their seed share a band. `output` ends in .png, .svg or .pdf, and is
    by default curve.png in the first folder.
    """
    _require_known_keywords(plot, unknown, ())
    given = _flattened(runs)
    directories = [_checked_path("A run", run) for run in given]
    if not directories:
        raise InputError(f"Name at least one run, as in `{spell_command('plot', 'RUN_DIR')}`.")
    for directory in directories:
        if directory.suffix.lower() in PICTURE_SUFFIXES and not directory.is_dir():
            remedy = spell_setting("output", directory)
            raise InputError(f"{directory} is no run. To name the picture, give {remedy}.")
    if x not in ("steps", "time"):
        raise InputError(f"x must be steps or time, not {display_value(x)}.")
    if not isinstance(metric, str):
        raise InputError(f"metric must be the name of one metric, not {display_value(metric)}.")
    path = directories[0] / "curve.png" if output is None else _checked_path("output", output)
    from qfleet.reporting.figures import plot_runs

    names = {run.run_dir: _names_of_objects(run) for run in given if isinstance(run, Result)}
    plot_runs(directories, x, metric, path, names)
    return path


def export(
    run: "AnyPath | Policy",
    *,
    output: AnyPath | None = None,
    last: bool = False,
    torso: str | Callable[..., Any] | None = None,
    agent: str | type | None = None,
    **unknown: Any,
) -> Path:
    """Writes a run's policy as ONNX, and gives the file's path: by default policy.onnx in the run.

    A path to a run with its own `torso` or `agent` needs them again, as `load` does.
    """
    _require_known_keywords(export, unknown, ())
    path = None if output is None else _checked_path("output", output)
    given = _given_run(run, _checked_switch("last", last))
    if given.discount is not None:
        raise InputError(
            "export writes the largest of a run's discounts. Load the policy with no discount."
        )
    if path is None:
        named = given.directory.path if _is_policy(run) else _checked_path("run", run)
        path = (named.parent if named.is_file() else named) / "policy.onnx"
    code = network_code(run.config) if isinstance(run, Result) else given.objects
    named_code = {name: x for name, x in (("torso", torso), ("agent", agent)) if x is not None}
    code = {**code, **checked_settings(named_code)}
    from qfleet.policy.export import export_policy

    export_policy(given.read_policy(), path, code.get("torso"), code.get("agent"))
    return path


@concealing_errors()
def tune(preset: AnyPath | None = None, *, trials: int = 20, **settings: Any) -> Path:
    """Searches for better settings than the defaults, and gives the path of a config with the best.

    It takes the settings of `train`, and searches none that is given. Called again with the same
    `run_dir`, it goes on with that search.
    """
    _check_preset(preset)
    _refuse_mistyped_keywords(tune, settings)
    count = _checked_whole("trials", trials, 1, 10**4)
    from qfleet.tuning import search

    return search(preset, settings, count)


def _dry_run(
    preset: AnyPath | None, settings: dict[str, Any], seeds: list[int], resume: bool
) -> Readout:
    from qfleet.config.config_file import dry_run_text
    from qfleet.training import resolved_config

    # An environment may print as it is made, and the command's output is to be only TOML.
    with contextlib.redirect_stdout(sys.stderr):
        config = resolved_config(preset, settings, seeds, resume)
    return Readout(config.flat(), dry_run_text(config).rstrip("\n"))


def _are_seeds_of_one_run(runs: Sequence[object]) -> bool:
    """Whether they are results of one call with `seeds`, and so share an engine and objects."""
    if not all(isinstance(run, Result) for run in runs):
        return False
    paths = [_checked_path("run_dir", run) for run in runs]
    return set(paths) <= {seed.path for seed in RunDirectory(paths[0].parent).seeds()}


def _resume_together(
    directories: Sequence[RunDirectory], given: object, settings: Mapping[str, Any]
) -> list[Result]:
    """Resumes runs that differ only in their seed. If `given` is a `Result`, its objects serve."""
    from qfleet.envs.make import borrow_vector
    from qfleet.policy.evaluation import over_objects, unstored_objects
    from qfleet.training import resume_all

    objects = unstored_objects(given.config) if isinstance(given, Result) else {}
    results = resume_all(directories, over_objects(objects, borrow_vector(settings)))
    order = [directory.path for directory in directories]
    return sorted(results, key=lambda result: order.index(result.run_dir))


def _play(
    run: "GivenRun | Rule", changes: dict[str, Any], video: Path | None, record: Path | None
) -> tuple[dict[str, Any], str]:
    """The JSON and the text of an evaluation by play."""
    from qfleet.actors.measuring import measured, watched_entries
    from qfleet.actors.scores import Score
    from qfleet.policy.evaluation import SavedRun
    from qfleet.reporting.wording import evaluation_lines, watched_lines

    saved_run = SavedRun.of_rule(run, changes) if callable(run) else SavedRun.of(run, changes)
    if video:
        from qfleet.reporting.video import film_episode

        film_episode(saved_run, video)
    sample = saved_run.sample(record)
    score = Score.of(sample.returns, sample.measure)
    entries = {"mean_return": score.mean, "interval": score.interval, "returns": sample.returns}
    watched = saved_run.task.config.watched
    entries |= score.measure.as_json()
    entries |= watched_entries(watched, measured(watched, sample.amounts, sample.measure))
    lines = [evaluation_lines(score, sample.returns), *watched_lines(entries, sample.measure)]
    return entries, "\n".join(lines)


def _estimate(run: "GivenRun", changes: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The JSON and the text of an estimate from a log."""
    from qfleet.policy.estimation import estimate_policy
    from qfleet.reporting.wording import estimate_lines

    code = {name: run.objects[name] for name in trust.OF_A_POLICY if name in run.objects}
    saved = run.read_policy()
    place = RunDirectory(saved.file.path) if run.is_lone_policy else run.directory
    value = estimate_policy(place, code | changes, saved)
    return dataclasses.asdict(value), estimate_lines(value)


def _is_policy(thing: object) -> bool:
    from qfleet.policy.loading import Policy

    return isinstance(thing, Policy)


def _given_run(run: Any, last: bool) -> "GivenRun":
    """The one form of a path, a `Result` or a `Policy`."""
    from qfleet.policy.evaluation import GivenRun, unstored_objects
    from qfleet.policy.loading import loaded_from

    if isinstance(run, Result):
        return GivenRun(RunDirectory(run), unstored_objects(run.config), last)
    if isinstance(run, str | os.PathLike):
        return GivenRun(RunDirectory(_checked_path("run", run)), {}, last)
    if not _is_policy(run):
        raise InputError(
            f"run must be a path, a Result or a loaded Policy, not {display_value(run)}."
        )
    if last:
        raise InputError("A Policy is already loaded. For the last one, give last=True to load.")
    loaded, config = loaded_from(run), config_behind(run)
    objects = unstored_objects(config) if config else {}
    if loaded.torso is not None:
        objects["torso"] = loaded.torso
    if is_users(loaded.agent):
        objects["agent"] = loaded.agent
    folder = RunDirectory(loaded.saved.file.path.resolve().parent)  # The file may be gone by now.
    is_checkpoint = folder.path.name == folder.checkpoints.name
    directory = RunDirectory(folder.path.parent) if is_checkpoint else folder
    return GivenRun(directory, objects, last, loaded.saved, loaded.discount)


def _as_rule(thing: Any) -> Rule | None:
    """The rule that an argument is or names, if it is no run."""
    from qfleet.config import references

    if isinstance(thing, str) and ":" in thing and not os.path.exists(thing):
        return references.resolve(thing, "A rule")
    return thing if callable(thing) and not _is_policy(thing) else None


def _entrant(contender: Any, last: bool) -> "Entrant":
    from qfleet.reporting.comparison import RANDOM

    if _is_policy(contender):
        return _given_run(contender, last=False)  # `last` is for the runs beside it.
    if isinstance(contender, str) and contender == RANDOM:
        return RANDOM
    if rule := _as_rule(contender):
        return rule
    if not isinstance(contender, str | os.PathLike):
        raise InputError(
            'A contender must be a run, a loaded Policy, "random" or a rule to call, not '
            f"{display_value(contender)}."
        )
    return _given_run(contender, last)


def _labels(contenders: Sequence[Any]) -> list[str]:
    """A name for each contender. Objects that would share one are numbered."""
    names = [_label(contender) for contender in contenders]
    labels = []
    for place, name in enumerate(names):
        is_typed = isinstance(contenders[place], str)
        if is_typed or names.count(name) == 1:
            labels.append(name)
        else:
            labels.append(f"{name} {names[: place + 1].count(name)}")
    return labels


def _from_here(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if here in path.parents else path)


def _label(contender: Any) -> str:
    if isinstance(contender, Result):
        return _from_here(contender.run_dir)
    if isinstance(contender, functools.partial):
        # Numbers tell the variants of a rule apart. Any other argument may be long, or a token.
        numbers = [f"{x:g}" for x in contender.args if isinstance(x, int | float)]
        for name, value in contender.keywords.items():
            if isinstance(value, int | float):
                numbers.append(f"{name}={value:g}")
        if numbers:
            return f"{display_name(contender)}({', '.join(numbers)})"
    return display_name(contender)


def _names_of_objects(result: Result) -> dict[str, Any]:
    """Labels for the classes and functions of a run, which its files do not tell apart."""
    from qfleet.policy.evaluation import unstored_objects

    names: dict[str, Any] = {}
    for name, value in unstored_objects(result.config).items():
        if callable(value):
            names[name] = _label(value)
        elif isinstance(value, tuple):
            names[name] = tuple(map(_label, value))
    return names


def _flattened(arguments: Iterable[Any]) -> list[Any]:
    """The arguments, with each list, such as the results of several seeds, opened up."""
    flat: list[Any] = []
    for argument in arguments:
        flat += argument if isinstance(argument, list | tuple) else [argument]
    return flat


def _own_keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def _require_known_keywords(
    function: Callable[..., Any], given: Iterable[str], settings: Collection[str]
) -> None:
    for name in given:
        if name not in settings:
            known = [*_own_keywords(function), *settings]
            raise unknown_name(f"keyword of {function.__name__}:", name, known)


def _refuse_mistyped_keywords(function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
    """Offers `trials` for `trails`. The check of settings, which comes later, knows only those."""
    if is_users(settings.get("agent")):  # It may declare any name.
        return
    keywords = _own_keywords(function)
    for name in settings.keys() - SETTINGS.keys():
        nearest = difflib.get_close_matches(name, [*keywords, *SETTINGS], n=1, cutoff=0.8)
        if nearest and nearest[0] in keywords:
            raise unknown_name("setting", name, keywords)


def _check_preset(preset: object) -> None:
    if not isinstance(preset, str | os.PathLike | None):
        raise InputError(
            f"The first argument is a preset's name or a config file, not {display_value(preset)}. "
            f"Give an environment as {spell_setting('env', ...)}"
        )


def _checked_seeds(seeds: object, settings: Mapping[str, Any]) -> list[int]:
    if "seed" in settings:
        both = by_caller(command="--seed or --seeds", python="seed or seeds")
        raise InputError(f"Give {both}, not both.")
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        raise InputError(
            f"seeds must be several whole numbers, such as range(3), not {display_value(seeds)}."
        )
    numbers = [checked_settings({"seed": seed})["seed"] for seed in seeds]
    if not numbers:
        raise InputError("seeds is empty. Give at least one.")
    return numbers


def _checked_changes(settings: Mapping[str, Any]) -> dict[str, Any]:
    from qfleet.envs.make import borrow_vector

    return checked_settings(borrow_vector(settings))


def _checked_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not {display_value(value)}.")
    return Path(value).expanduser()


def _checked_switch(name: str, value: object) -> bool:
    return checked({name: _SWITCH}, {name: value})[name]


def _checked_whole(name: str, value: object, least: int, most: int) -> int:
    declared = Declaration((int,), None, "", at_least=least, at_most=most)
    return checked({name: declared}, {name: value})[name]
