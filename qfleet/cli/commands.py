"""What each command does. Each imports what it needs when it runs, so that `--help` is quick."""

import dataclasses
import json as json_module
import shlex
import statistics
from pathlib import Path
from typing import Any

import qfleet
from qfleet.agents.registry import AGENTS, checked_settings
from qfleet.cli.compilation_cache import keep_compilations
from qfleet.config.layers import new_config
from qfleet.config.presets import PRESETS
from qfleet.errors import InputError, notify, printable
from qfleet.runs.directory import RunDirectory
from qfleet.system.files import PICTURE_SUFFIXES, prepare_output


def train(preset: str | None, seeds: list[str] | None, **settings: Any) -> None:
    """Train an agent."""
    new_config(preset, settings)  # Refuses a typo before the slow imports.
    keep_compilations()
    if seeds is None:
        results = [qfleet.train(preset, **settings)]
    else:
        from qfleet.training import train_seeds

        _print_mean(results := train_seeds(preset, seeds=seeds, **settings))
    _require_learning(results)


def resume(directory: str, **settings: Any) -> None:
    """Go on with a run, or with each in a folder made by --seeds, from its last checkpoint."""
    if "run_dir" in settings:
        raise InputError("A run resumes where it is. To move it, move its directory first.")
    keep_compilations()
    if seeds := RunDirectory(directory).seeds():
        from qfleet.training import resume_all

        _print_mean(results := resume_all(seeds, settings))
    else:
        results = [qfleet.resume(directory, **settings)]
    _require_learning(results)


def evaluate(
    directory: str,
    episodes: str | None,
    json: bool,
    last: bool,
    video: str | None,
    record: str | None,
    **changes: Any,
) -> None:
    """Play greedy episodes with a run's policy or, with --data, estimate its worth from a log."""
    if "data" in changes:
        if episodes or video or record:
            raise InputError("--episodes, --video and --record are for play. Leave out --data.")
        return _estimate(directory, json, last, changes)
    from qfleet.actors.scores import Score
    from qfleet.policy.evaluation import SavedRun
    from qfleet.report.measures import evaluation_lines
    from qfleet.system.backends import cpu_only

    if episodes is not None:
        changes["eval_episodes"] = episodes
    keep_compilations()
    with cpu_only():
        run = SavedRun.of_run(RunDirectory(directory), changes, last)
        if video:
            from qfleet.report.video import film_episode

            film_episode(run, Path(video))
        sample = run.sample(Path(record) if record else None)
    score = Score.of(sample.returns, sample.measure)
    if json:
        result = {"mean_return": score.mean, "interval": score.interval, "returns": sample.returns}
        print(json_module.dumps(result | score.measure.as_json()))
    else:
        print(evaluation_lines(score, sample.returns))


def compare(
    contenders: list[str],
    episodes: int,
    first_seed: int,
    json: bool,
    last: bool,
    plot: str | None,
    **changes: Any,
) -> None:
    """Play runs, rules and random play on the same seeds, and compare the first with each other."""
    from qfleet.report.comparison import compare
    from qfleet.system.backends import cpu_only

    if len(contenders) < 2:
        raise InputError("Name at least two contenders, as in `qfleet compare RUN_DIR random`.")
    if plot:
        prepare_output(Path(plot), PICTURE_SUFFIXES)
    keep_compilations()
    with cpu_only():
        result = compare(
            contenders, checked_settings(changes, changes.get("agent")), episodes, first_seed, last
        )
    print(json_module.dumps(result.as_json()) if json else result.as_table())
    if plot:
        from qfleet.report.plot.intervals import plot_intervals

        scores, leads = result.scores, result.differences
        plot_intervals(result.names, scores, leads, Path(plot), result.measure_name)
        notify(f"Wrote {plot}")


def tune(preset: str | None, trials: int, **settings: Any) -> None:
    """Search for better settings than the defaults, and write a config with the best."""
    new_config(preset, settings)
    keep_compilations()
    from qfleet.tuning import tune

    best = shlex.quote(str(tune(preset, settings, trials)))
    print(f"Train with: qfleet train {printable(best)}")


def plot(directories: list[str], x: str, metric: str, output: str | None) -> None:
    """Draw learning curves. Runs that differ only in their seed share a band."""
    from qfleet.report.plot import plot_runs

    path = Path(output) if output else Path(directories[0]) / "curve.png"
    plot_runs([Path(directory) for directory in directories], x, metric, path)
    print(f"Wrote {printable(path)}")


def export(
    directory: str,
    output: str | None,
    last: bool,
    torso: str | None = None,
    agent: str | None = None,
) -> None:
    """Write a run's policy as ONNX."""
    from qfleet.policy.export import export_policy

    folder = Path(directory).parent if Path(directory).is_file() else Path(directory)
    path = Path(output) if output else folder / "policy.onnx"
    export_policy(Path(directory), path, last, torso, agent)
    print(f"Wrote {printable(path)}")


def list_names() -> None:
    """Show the agents and presets."""
    print("Agents (--agent NAME)")
    for name, agent in AGENTS.items():
        print(f"  {name:14}{agent.about}")
    print("\nPresets (qfleet train NAME)")
    for name, preset in PRESETS.items():
        print(f"  {name:14}{preset.settings['env']}, {preset.settings['steps']:,} steps")


def doctor() -> None:
    """Report devices and extras, and what to install for what is missing."""
    from qfleet.cli.doctor import report

    print(report())


def _estimate(directory: str, json: bool, last: bool, changes: dict[str, Any]) -> None:
    from qfleet.policy.estimation import estimate_saved
    from qfleet.report.worth import worth_lines
    from qfleet.system.backends import cpu_only

    keep_compilations()
    with cpu_only():
        worth = estimate_saved(RunDirectory(directory), changes, last)
    print(json_module.dumps(dataclasses.asdict(worth)) if json else worth_lines(worth))


def _require_learning(results: list[Any]) -> None:
    from qfleet.runs.diagnosis import require_learning

    for result in results:
        require_learning(result.summary)


def _print_mean(results: list[Any]) -> None:
    scores = [result.summary["eval_return"] for result in results]
    group = printable(results[0].run_dir.parent)
    measures = {result.summary.get("eval_measure", "return") for result in results}
    if None in scores or len(measures) > 1:  # A log that cannot tell, or scores of unlike kinds.
        print(f"The runs are in {group}")
        return
    each, measure = ", ".join(f"{score:.4g}" for score in scores), measures.pop()
    title = "Mean" if measure == "return" else f"Mean {measure}"
    print(f"{title} over seeds: {statistics.fmean(scores):.4g} ({each}). The runs are in {group}")
