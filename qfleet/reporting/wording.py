"""Puts scores, and estimates from a log, into words.

A score is usually the mean return of whole, different episodes. Where it is not, these say what
it is instead.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from qfleet.actors.scores import Score, shown, shown_with_interval, warm_up_steps
from qfleet.errors import display_value, printable
from qfleet.logs.estimators.methods import FEWEST_EPISODES
from qfleet.logs.estimators.policy_value import PolicyValue
from qfleet.messages import PER_TIME, Measure

NO_END = (
    "No episode has ended, so the task is taken to have no end. If its episodes are only longer "
    "than there were steps to wait for, set eval_max_steps above their length."
)
_ESTIMATORS = {
    "fitted_q": "Fitted Q evaluation",
    "doubly_robust": "Doubly robust",
    "per_decision": "Weighted per-decision",
}


def scored(score: str, episodes: int, measure: Measure) -> str:
    """The predicate of a sentence whose subject is the player, such as "scores 9 over ..."."""
    if measure.is_per_step:
        text = f"earns a {measure.name} of {score}, over {window_of(measure)}"
    elif measure.cut:
        text = f"has a partial return of {score}"
    else:
        text = f"scores {score}"
    if measure.are_identical:
        text += ", and every episode played was the same"
    elif measure.are_repeats:
        text += f" over the {episodes:,} episodes that the copies repeat"
    elif measure.is_per_step:
        text += f" from {episodes:,} {'start' if episodes == 1 else 'starts'}"
    else:
        text += f" over {episodes:,} fresh {'episode' if episodes == 1 else 'episodes'}"
    if measure.cut and not measure.is_per_step:
        text += f": {cut_of(episodes, measure)}"
    return f"{text}."


def evaluation_lines(score: Score, returns: Sequence[float]) -> str:
    """The lines that `qfleet eval` prints after play."""
    measure, mean = score.measure, f"Mean {score.measure.name} {score.mean:.4g}"
    if measure.are_identical:
        lines = [f"{mean}: all {len(returns)} episodes were the same"]
    else:
        extremes = f"lowest {min(returns):.4g}, highest {max(returns):.4g}"
        lines = [f"{mean} over {score.episodes} episodes ({extremes})"]
    if score.interval:
        lines.append(f"95% interval of the mean: {' to '.join(map(shown, score.interval))}")
    if measure.are_repeats:
        lines.append("Each copy repeats an episode of its own, so there are no others.")
    if measure.is_per_step:
        lines += [f"Each was scored over {window_of(measure)}.", NO_END]
    elif measure.cut:
        lines.append(f"{cut_of(score.episodes, measure).capitalize()}.")
    return "\n".join(lines)


def watched_lines(entries: Mapping[str, Any], measure: Measure, prefix: str = "") -> list[str]:
    """An indented line for each measure and limit in one player's JSON."""
    lines = []
    for name, entry in entries.get(f"{prefix}measures", {}).items():
        value = "none, for lack of episodes or of anything to divide by"
        if entry["mean"] is not None:
            value = shown_with_interval(entry["mean"], entry["interval"])
        lines.append(f"  {with_unit(name, measure)}: {value}")
    for name, verdict in entries.get(f"{prefix}limits", {}).items():
        lines.append(f"  The limit {name} is {limit_words(verdict)}.")
    return list(map(printable, lines))


def with_unit(name: str, measure: Measure) -> str:
    """A measure's name and, unless it is a ratio, what it is counted over."""
    if "/" in name:
        return name
    if measure.is_per_step:
        return f"{name} per unit of time" if measure.name == PER_TIME else f"{name} per step"
    return f"{name} per episode"


def limit_words(verdict: Mapping[str, Any]) -> str:
    if verdict["miss"] is None:
        return "not checked"
    words = "kept" if verdict["is_kept"] else f"missed by {shown(verdict['miss'])}"
    return words if verdict["is_sure"] else f"{words}, though the interval spans the bound"


def against_rule(summary: Mapping[str, Any]) -> tuple[str, str]:
    """How a run's policy stands against its rule, as a word and as a sentence.

    The word is one of better, worse, same, unsure and breach.
    """
    lead, interval = summary["lead_over_rule"], summary["lead_interval"]
    if not summary.get("keeps_limits", True):
        return "breach", "It does not keep the limits, so its lead is no success."
    if summary.get("eval_are_identical") and summary.get("rule_are_identical"):
        interval = [lead, lead]
    if not summary.get("rule_keeps_limits", True) and not (interval and interval[0] > 0):
        return "unsure", "It keeps the limits and the rule does not, so the two are not alike."
    if interval is None:
        return "unsure", "One pair is too few to say whether it beats the rule."
    if interval[0] > 0:
        return "better", "It beats the rule."
    if interval[1] < 0:
        return "worse", "It does not beat the rule: it is worse."
    if interval[1] == 0:
        return "same", "It does not beat the rule: the two earned the same."
    return "unsure", "It does not beat the rule, as far as these episodes can tell."


def window_of(measure: Measure) -> str:
    """The steps over which a reward per step was taken."""
    assert measure.cut_at
    return f"steps {warm_up_steps(measure.cut_at) + 1:,} to {measure.cut_at:,}"


def cut_of(episodes: int, measure: Measure) -> str:
    """A clause that says how many episodes were cut off, and where."""
    which = "each episode" if measure.are_identical else f"{measure.cut:,} of {episodes:,} episodes"
    return f"{which} had not ended when cut off at {measure.cut_at:,} steps"


def estimate_lines(value: PolicyValue) -> str:
    """The lines that `qfleet eval --data` prints."""
    if value.estimate is None:
        lines = [f"The data cannot tell what the policy is worth: {value.cannot_tell}."]
    else:
        estimate = shown_with_interval(value.estimate, value.interval)
        lines = [f"Estimated return of an episode: {estimate}, from {value.episodes:,} episodes"]
    if value.logged_return is not None:
        logged = shown_with_interval(value.logged_return, value.logged_interval)
        lines.append(f"The log's own: {logged}")
    if value.interval and value.logged_interval:
        lines.append(_verdict(value.interval, value.logged_interval))
    lines += best_action_lines(dataclasses.asdict(value))
    for name, each in value.estimators.items():
        few = f"none, with an effective sample size below {FEWEST_EPISODES}"
        text = shown_with_interval(each.mean, each.interval) if each else few
        lines.append(f"  {_ESTIMATORS[name]}: {text}")
    if value.agreement is not None:
        chances = "logged" if value.has_logged_probabilities else "fitted"
        lines += [
            f"Effective sample size: {value.effective_sample_size:,.1f} of {value.episodes:,} "
            f"episodes, by {chances} action probabilities",
            f"The policy takes the logged action at {value.agreement:.0%} of the steps, and leaves "
            f"what the log supports at {value.unsupported:.1%}.",
        ]
    return "\n".join(lines)


def best_action_lines(entries: Mapping[str, Any]) -> list[str]:
    """How a policy stands beside the best single action, by a summary or by `eval`'s JSON."""
    if entries.get("best_action") is None:
        return []
    action, worth = display_value(entries["best_action"]), "the log cannot tell what it is worth"
    if entries["best_action_return"] is not None:
        score = shown_with_interval(entries["best_action_return"], entries["best_action_interval"])
        worth = f"always taking it scores {score}"
    lines = [f"The best single action in training was {action}, and {worth}."]
    if entries.get("keeps_best_action"):
        lines.append("The saved policy is that action: the log shows no gain from choosing by row.")
    elif entries["lead_over_best_action"] is not None:
        lead = entries["lead_over_best_action"], entries["best_action_lead_interval"]
        lines.append(_lead_over("it", *lead))
    return lines


def logged_rule_lines(summary: Mapping[str, Any]) -> list[str]:
    """How a policy from a log stands beside the run's rule, if that has one."""
    if "rule_return" not in summary or "cannot_tell" not in summary:
        return []
    if summary["rule_return"] is None:
        return ["The log cannot tell what the rule is worth."]
    score = shown_with_interval(summary["rule_return"], summary["rule_interval"])
    lines = [f"The rule's estimated return is {score}."]
    if summary["lead_over_rule"] is not None:
        lines.append(_lead_over("the rule", summary["lead_over_rule"], summary["lead_interval"]))
    return lines


def _lead_over(rival: str, lead: float, interval: Sequence[float]) -> str:
    if not any(interval):
        return f"The policy acts as {rival} does in all of these episodes."
    verdict = "The data cannot tell whether the policy beats"
    if interval[0] > 0:
        verdict = "The policy beats"
    elif interval[1] < 0:
        verdict = "The policy is worse than"
    return f"{verdict} {rival}: its lead is {shown_with_interval(lead, interval)}."


def _verdict(interval: list[float], logged: list[float]) -> str:
    if interval[0] > logged[1]:
        return "The policy is better than the logger."
    if interval[1] < logged[0]:
        return "The policy is worse than the logger."
    return "The data cannot tell whether the policy is better than the logger."
