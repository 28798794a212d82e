"""An estimate from a log, in words."""

from qfleet.actors.scores import shown_with_interval
from qfleet.logs.estimators.worth import FEWEST_EPISODES, Worth

_ESTIMATORS = {
    "fitted_q": "Fitted Q evaluation",
    "doubly_robust": "Doubly robust",
    "per_decision": "Weighted per-decision",
}


def worth_lines(worth: Worth) -> str:
    if worth.estimate is None:
        lines = [f"The data cannot tell what the policy is worth: {worth.cannot_tell}."]
    else:
        estimate = shown_with_interval(worth.estimate, worth.interval)
        lines = [f"Estimated return of an episode: {estimate}, from {worth.episodes:,} episodes"]
    if worth.logged_return is not None:
        logged = shown_with_interval(worth.logged_return, worth.logged_interval)
        lines.append(f"The log's own: {logged}")
    if worth.interval and worth.logged_interval:
        lines.append(verdict(worth.interval, worth.logged_interval))
    for name, each in worth.estimators.items():
        few = f"none, with an effective sample size below {FEWEST_EPISODES}"
        text = shown_with_interval(each.mean, each.interval) if each else few
        lines.append(f"  {_ESTIMATORS[name]}: {text}")
    if worth.agreement is not None:
        chances = "logged" if worth.has_logged_probabilities else "fitted"
        lines += [
            f"Effective sample size: {worth.effective_sample_size:,.1f} of {worth.episodes:,} "
            f"episodes, by {chances} action probabilities",
            f"The policy takes the logged action at {worth.agreement:.0%} of the steps, and leaves "
            f"what the log supports at {worth.unsupported:.1%}.",
        ]
    return "\n".join(lines)


def verdict(interval: list[float], logged: list[float]) -> str:
    if interval[0] > logged[1]:
        return "The policy is better than the logger."
    if interval[1] < logged[0]:
        return "The policy is worse than the logger."
    return "The data cannot tell whether the policy is better than the logger."
