"""What each command does: it calls the public function of its name, and prints the result.

A command's docstring is its line in `qfleet --help`.
"""

import statistics
from typing import Any

from qfleet import api
from qfleet.agents.registry import AGENTS
from qfleet.cli.compilation_cache import keep_compilations
from qfleet.config.layers import Layers
from qfleet.config.presets import PRESETS
from qfleet.errors import InputError, printable
from qfleet.launch.engine import ENGINES
from qfleet.result import Result


def train(preset: str | None, **keywords: Any) -> None:
    """Train an agent."""
    _refuse_bad_settings(preset, keywords, "seeds", "resume", "dry_run")
    if keywords.get("dry_run"):
        print(api.train(preset, **keywords))
    else:
        keep_compilations()
        _conclude(api.train(preset, **keywords))


def resume(directory: str, **settings: Any) -> None:
    """Go on with a run, or with each in a folder made by --seeds, from its last checkpoint."""
    if "run_dir" in settings:
        raise InputError("A run resumes where it is. To move it, move its directory first.")
    keep_compilations()
    _conclude(api.resume(directory, **settings))


def evaluate(directory: str, **keywords: Any) -> None:
    """Play greedy episodes with a run's policy or, with --data, estimate its worth from a log."""
    keep_compilations()
    print(api.evaluate(directory, **keywords))


def compare(contenders: list[str], **keywords: Any) -> None:
    """Play runs, rules and random play on the same seeds, and compare the first with each other."""
    keep_compilations()
    print(api.compare(*contenders, **keywords))


def tune(preset: str | None, **keywords: Any) -> None:
    """Search for better settings than the defaults, and write a config with the best."""
    _refuse_bad_settings(preset, keywords, "trials")
    keep_compilations()
    api.tune(preset, **keywords)


def plot(directories: list[str], **keywords: Any) -> None:
    """Draw learning curves. Runs that differ only in their seed share a band."""
    print(f"Wrote {printable(api.plot(*directories, **keywords))}")


def report(directories: list[str], **keywords: Any) -> None:
    """Write one HTML page on whether runs beat their rule, and on what their policies do."""
    keep_compilations()
    written = api.report(*directories, **keywords)
    print(f"{printable(written.answer)}\nWrote {printable(written.path)}")


def export(directory: str, **keywords: Any) -> None:
    """Write a run's policy as ONNX."""
    print(f"Wrote {printable(api.export(directory, **keywords))}")


def list_names() -> None:
    """Show the agents, presets and engines."""
    print("Agents (--agent NAME)")
    for name, agent in AGENTS.items():
        print(f"  {name:14}{agent.about}")
    print("\nPresets (qfleet train NAME)")
    for name, preset in PRESETS.items():
        print(f"  {name:14}{preset.settings['env']}, {preset.settings['steps']:,} steps")
    print("\nEngines (--launch NAME)")
    for name, engine in ENGINES.items():
        print(f"  {name:14}{engine.about}")


def doctor() -> None:
    """Report devices and extras, and what to install for what is missing."""
    from qfleet.cli.doctor import report as findings

    print(findings())


def _refuse_bad_settings(preset: str | None, keywords: dict[str, Any], *others: str) -> None:
    """Refuses a typo at once, before the slow import of JAX. `others` name what is no setting."""
    Layers.of(preset, {name: x for name, x in keywords.items() if name not in others})


def _conclude(outcome: Result | list[Result]) -> None:
    """Prints the mean of several seeds, and fails if any run made no update or missed a limit."""
    from qfleet.runs.diagnosis import require_learning, require_limits

    if isinstance(outcome, list):
        print(_mean_over_seeds(outcome))
    for result in outcome if isinstance(outcome, list) else [outcome]:
        require_learning(result.summary)
        require_limits(result.summary)


def _mean_over_seeds(results: list[Result]) -> str:
    scores = [result.summary["eval_return"] for result in results]
    where = f"The runs are in {printable(results[0].run_dir.parent)}"
    measures = {result.summary.get("eval_measure", "return") for result in results}
    if None in scores or len(measures) > 1:  # A log that cannot tell, or scores of unlike kinds.
        return where
    each, measure = ", ".join(f"{score:.4g}" for score in scores), measures.pop()
    title = "Mean" if measure == "return" else f"Mean {measure}"
    return f"{title} over seeds: {statistics.fmean(scores):.4g} ({each}). {where}"
