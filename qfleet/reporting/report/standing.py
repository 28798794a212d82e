"""How a run stands, in a report's words: its answer, its table of scores, and how to repeat it."""

import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

import tomli_w

from qfleet.actors.scores import shown, shown_with_interval
from qfleet.config.config_file import ConfigFile
from qfleet.config.references import GIVEN_IN_PYTHON
from qfleet.config.stored import with_secrets_hidden
from qfleet.errors import printable
from qfleet.messages import Measure
from qfleet.reporting.comparison import Comparison, watched_rows
from qfleet.reporting.wording import against_rule, best_action_lines, cut_of, limit_words, window_of

_PLAYERS = {"eval": "Policy", "rule": "Rule", "random": "Random play", "logged": "The log's own"}


class Answer(NamedTuple):
    """The sentence with which a report opens, and what supports it."""

    kind: str  # As `against_rule` gives.
    sentence: str
    support: list[str]


def as_summary(comparison: Comparison, players: list[str]) -> dict[str, Any]:
    """A comparison under the names of a run's summary. `players` are the prefixes of those."""
    summary: dict[str, Any] = {}
    for player, score, watched in zip(players, comparison.scores, comparison.watched, strict=True):
        entries = {"return": score.mean, "interval": score.interval, "episodes": score.episodes}
        summary |= {
            f"{player}_{x}": value for x, value in (entries | score.measure.as_json()).items()
        }
        summary |= {_prefix(player) + name: value for name, value in watched.items()}
    if "rule" in players:
        lead = comparison.differences[0]
        summary |= {"lead_over_rule": lead.mean, "lead_interval": lead.interval}
    return summary


def answer_of(summary: Mapping[str, Any]) -> Answer:
    if summary.get("cannot_tell"):
        why = summary["cannot_tell"]
        return Answer("unsure", f"The log cannot tell what the policy is worth: {why}.", [])
    if summary["eval_return"] is None:
        return Answer("unsure", "The policy has no score: too few steps were left for it.", [])
    limits = summary.get("limits", {})
    support = [f"The limit {name} is {limit_words(x)}." for name, x in limits.items()]
    if not summary.get("keeps_limits", True):
        return Answer("breach", "The policy does not keep its limits.", support)
    if summary.get("lead_over_rule") is None:
        return Answer("unsure", _without_rule(summary), support)
    kind, lead = against_rule(summary)[0], summary["lead_over_rule"]
    amount = f"{shown(abs(lead))} {_unit(summary)}"
    if summary["rule_return"]:
        amount += f" ({abs(lead / summary['rule_return']):.1%})"
    sureness = "in every episode"
    if interval := summary["lead_interval"]:
        low, high = sorted(x if lead >= 0 or kind == "unsure" else -x for x in interval)
        sureness = f"with a 95% interval of {shown(low)} to {shown(high)}"
    sentences = {
        "better": f"The policy beats the rule by {amount}, {sureness}.",
        "worse": f"The policy is worse than the rule by {amount}, {sureness}.",
        "same": "The policy does not beat the rule: the two earn the same.",
        "unsure": "The policy is not shown to beat the rule: its lead "
        f"{_unit(summary)} is {shown_with_interval(lead, interval)}.",
    }
    if not summary.get("rule_keeps_limits", True):
        sentences["unsure"] = (
            f"The policy keeps the limits, which the rule does not. Its lead {_unit(summary)} is "
            f"{shown_with_interval(lead, interval)}."
        )
    return Answer(kind, sentences[kind], support)


def score_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """The return, the measures and the limits, with a column for each player."""
    players = [name for name in _PLAYERS if summary.get(f"{name}_return") is not None]
    if not players:
        return []
    measure = _measure_of(summary)
    scores = [
        shown_with_interval(summary[f"{x}_return"], summary.get(f"{x}_interval")) for x in players
    ]
    title = "Estimated return" if "cannot_tell" in summary else measure.name.capitalize()
    entries = [
        {name: summary.get(_prefix(player) + name, {}) for name in ("measures", "limits")}
        for player in players
    ]
    return [
        ["", *(_PLAYERS[x] for x in players)],
        [title, *scores],
        *watched_rows(entries, measure),
    ]


def basis_of(summary: Mapping[str, Any]) -> list[str]:
    """What the scores rest on and, for a log, what they cannot show."""
    episodes, measure = summary.get("eval_episodes") or 0, _measure_of(summary)
    if "cannot_tell" in summary:
        return [
            f"The policy has not been played. Its worth is estimated from {episodes:,} episodes of "
            "the log that were held out from training.",
            *best_action_lines(summary),
            "A log cannot tell what an action is worth where it was never tried. The estimate is "
            "also wrong if the logged choices rested on something that the log does not record, or "
            "if conditions have changed since. A trial on a few real cases tests all three.",
        ]
    if not episodes:
        return []
    lines = ["Higher returns are better. Brackets hold 95% intervals."]
    if measure.are_identical:
        lines.append("Every episode of the policy was the same.")
    elif measure.is_per_step:
        lines.append(
            f"The task has no end: the policy played {window_of(measure)}, {episodes:,} times."
        )
    else:
        lines.append(f"The policy played {episodes:,} episodes that it had not trained on.")
    if measure.cut and not measure.is_per_step:
        lines.append(f"{cut_of(episodes, measure).capitalize()}.")
    if summary.get("rule_return") is not None:
        lines.append("The rule played from the same seeds, so luck has less part in the lead.")
    return lines


def given_settings(stored: ConfigFile) -> dict[str, Any]:
    """Those that the user chose. The first releases did not mark them, so all stand for them."""
    given = {
        name: stored[name] for name in (stored if stored.given is None else stored.given_names())
    }
    if "env_kwargs" in given:
        given["env_kwargs"] = with_secrets_hidden(given["env_kwargs"])
    return given


def setting_words(value: Any) -> list[str]:
    """A value as the words that follow its flag."""
    if isinstance(value, Mapping):
        return [f"{key}={_as_toml(each)}" for key, each in value.items()]
    if isinstance(value, list | tuple):
        return list(map(str, value))
    return [str(value).lower() if value is None or isinstance(value, bool) else str(value)]


def repeating_command(stored: ConfigFile) -> str:
    """The command that trains the run again. Whatever was a Python object is left to fill in."""
    words = ["qfleet", "train", *filter(None, [stored.preset])]
    for name, value in given_settings(stored).items():
        if value != {}:
            words += [f"--{name.replace('_', '-')}", *setting_words(value)]
    return printable(shlex.join("MODULE:NAME" if x == GIVEN_IN_PYTHON else x for x in words))


def _as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_as_toml(key)} = {_as_toml(each)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_toml, value))}]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").rstrip("\n")


def _without_rule(summary: Mapping[str, Any]) -> str:
    score = shown_with_interval(summary["eval_return"], summary.get("eval_interval"))
    sentence = f"The policy earns {score} {_unit(summary)}"
    for player, rival in (("logged", "the log's own choices"), ("random", "random play")):
        if summary.get(f"{player}_return") is not None:
            sentence += f", against {shown(summary[f'{player}_return'])} for {rival}"
            break
    if "rule_return" in summary:
        return f"{sentence}. Its lead over the rule is unknown."
    return f"{sentence}. No rule was given to beat."


def _measure_of(summary: Mapping[str, Any]) -> Measure:
    return Measure.of_json(dict(summary), "eval_") if "eval_are_repeats" in summary else Measure()


def _unit(summary: Mapping[str, Any]) -> str:
    measure = _measure_of(summary)
    return measure.name.removeprefix("reward ") if measure.is_per_step else "per episode"


def _prefix(player: str) -> str:
    return "" if player == "eval" else f"{player}_"
