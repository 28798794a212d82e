"""`qfleet report`: one HTML page that says whether a policy beats the rule, and what it does.

The scores are those of the run's summary, so the page agrees with the run's closing lines. Only an
unfinished run, or one that is given another rule or other measures, is scored anew.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from qfleet.config.config_file import ConfigFile
from qfleet.config.references import GIVEN_IN_PYTHON
from qfleet.envs.rules import rule_of
from qfleet.errors import InputError, concealed, notify
from qfleet.messages import MEASURE
from qfleet.policy.evaluation import GivenRun, SavedRun
from qfleet.reporting.comparison import RANDOM, Entrant, run_comparison
from qfleet.reporting.curves import group_runs, read_histories
from qfleet.reporting.pages import render
from qfleet.reporting.report import standing
from qfleet.reporting.report.charts import Picture, curve_picture, episode_pictures, map_pictures
from qfleet.reporting.report.decisions import DecisionSample, decisions_in_play, decisions_on_log
from qfleet.reporting.report.explanation import Explanation, explain

_SEEDS = range(10_000, 10_100)  # As `compare` plays by default.


class Chapter(NamedTuple):
    """One run's part of the page."""

    name: str
    answer: standing.Answer
    summary: Mapping[str, Any]
    scores: list[list[str]]
    basis: list[str]
    advice: list[str]
    settings: dict[str, list[str]]
    command: str
    explanation: Explanation | None = None
    maps: Sequence[Picture] = ()
    episode: Sequence[Picture] = ()
    left_out: str = ""  # Why there is no explanation, or none beside the rule.


def report_page(runs: Mapping[str, GivenRun], changes: Mapping[str, Any]) -> tuple[str, str]:
    """The HTML, and its opening sentence. `changes` replace the runs' settings."""
    chapters = [_chapter(name, run, changes) for name, run in runs.items()]
    answer = chapters[0].answer if len(chapters) == 1 else _answer_for_all(chapters)
    page = render("report.html", answer=answer, chapters=chapters, curves=_curves(runs))
    return page, answer.sentence


def _chapter(name: str, run: GivenRun, changes: Mapping[str, Any]) -> Chapter:
    stored, summary = cast(ConfigFile, run.directory.read_config()), run.directory.read_summary()
    advice = list((summary or {}).get("advice") or (summary or {}).get("diagnoses", ()))
    left_out, plays = "", stored["env"] is not None or "env" in changes
    if stored["rule"] == GIVEN_IN_PYTHON and "rule" not in {**run.objects, **changes}:
        run = run._replace(objects={**run.objects, "rule": None})
        left_out = "The rule was a Python function. To see it here too, give the report that rule."
    if summary is None:
        advice.append("The run has not finished. This is its best policy so far.")
    if summary is None or changes:
        if not plays:
            raise InputError(
                f"{name} has no environment, so it must have finished, and stay as it is."
            )
        summary = _scored_anew(name, run, changes)
    chapter = Chapter(
        name,
        standing.answer_of(summary),
        summary,
        standing.score_table(summary),
        standing.basis_of(summary),
        advice,
        {x: standing.setting_words(value) for x, value in standing.given_settings(stored).items()},
        standing.repeating_command(stored),
    )
    sample: DecisionSample
    try:
        if plays:
            sample = decisions_in_play(SavedRun.of(run, changes, with_rule=True))
        else:
            sample = decisions_on_log(run)
    except InputError as error:  # The scores still stand where the simulator or the log is absent.
        notify(f"What the policy of {name} does is left out. {error}")
        return chapter._replace(left_out=f"This could not be found out. {concealed(str(error))}")
    explanation = explain(sample)
    return chapter._replace(
        explanation=explanation,
        maps=map_pictures(explanation.choice_map) if explanation.choice_map else (),
        episode=episode_pictures(sample.episodes, sample.spec),
        left_out=left_out,
    )


def _scored_anew(name: str, run: GivenRun, changes: Mapping[str, Any]) -> dict[str, Any]:
    rule = rule_of(run.policy_and_task(changes, with_rule=True)[1].config)
    players: dict[str, Entrant] = {
        "eval": run,
        **({"rule": rule} if rule else {}),
        "random": RANDOM,
    }
    settings = {key: value for key, value in changes.items() if key != "rule"}
    names = [name, *list(players)[1:]]
    comparison = run_comparison(names, list(players.values()), settings, _SEEDS)
    return standing.as_summary(comparison, list(players))


def _answer_for_all(chapters: Sequence[Chapter]) -> standing.Answer:
    kinds, count = [chapter.answer.kind for chapter in chapters], len(chapters)
    compared = sum(x.summary.get("lead_over_rule") is not None for x in chapters)
    better, breaches = kinds.count("better"), kinds.count("breach")
    sentence = f"None of these {count} runs has a score beside a rule."
    if compared:
        sentence = f"Of {count} runs, {better} beat the rule and {kinds.count('worse')} did worse, "
        sentence += "by their 95% intervals."
    support = [f"{breaches} of them did not keep the limits."] if breaches else []
    return standing.Answer(kinds[0] if len(set(kinds)) == 1 else "unsure", sentence, support)


def _curves(runs: Mapping[str, GivenRun]) -> list[Picture]:
    """The score in evaluation through training, and each measure."""
    paths = [run.directory.path for run in runs.values()]
    known = {name for history in read_histories(paths, ()) for name in history.metrics}
    first = next((x for x in ("eval_return", "episode_return", "loss") if x in known), None)
    metrics = [*filter(None, [first]), *sorted(x for x in known if x.startswith(MEASURE))]
    histories, pictures = read_histories(paths, metrics), []
    for metric in metrics:
        groups = group_runs([history for history in histories if metric in history.metrics])
        name = metric.removeprefix(MEASURE) if metric != first else "The score"
        pictures.append(curve_picture(groups, metric, f"{name} through training"))
    return pictures
