"""Finds the settings that a run accepts, but that the others leave with nothing to do.

A declaration's `needs` names conditions, which are defined here.
"""

from collections.abc import Iterable

from qfleet.agents.registry import is_users, recipe_of
from qfleet.config.resolve import Facts
from qfleet.config.settings import GENERAL, Config, is_atari, is_minatar
from qfleet.errors import notify


def report_idle(config: Config, facts: Facts, names: Iterable[str] | None = None) -> None:
    """Says which of these settings have no effect. By default, those that the user gave."""
    values, idle = config.flat(), idle_reasons(config, facts)
    for name in config.given if names is None else names:
        if name in idle and values[name] is not None:
            notify(f"{name} has no effect {idle[name]}.")


def idle_reasons(config: Config, facts: Facts) -> dict[str, str]:
    """For each idle setting, the words that complete "It has no effect ..."."""
    idle = dict.fromkeys(recipe_of(config.agent).ignores, f"on {config.agent}")
    for need, (is_met, words) in conditions(config, facts).items():
        if not is_met:
            for name, declared in GENERAL.items():
                if need in declared.needs:
                    idle.setdefault(name, words)
    return idle


def conditions(config: Config, facts: Facts) -> dict[str, tuple[bool, str]]:
    """Each condition by name: whether it is met, and the words for when it is not.

    The broadest come first, since a setting is reported with the first that it lacks.
    """
    is_on_log = config.data is not None
    has_replay = recipe_of(config.agent).has_replay
    no_replay = f"on {config.agent}, which has no replay or target"
    may_read_any = is_users(config.agent)  # Nothing tells which settings such an agent reads.
    has_workers = config.vectorization in ("workers", "subprocess")
    has_ladder = config.exploration == "ladder"
    return {
        "acting": (not is_on_log, "on a log"),
        "env": (config.env is not None, "without env"),
        "data": (is_on_log or config.own.get("demonstrations") is not None, "without data"),
        "memory": (config.has_memory or may_read_any, "without memory"),
        "replay": (has_replay, no_replay),
        # The ladder begins with `min_replay_size` steps of random play.
        "replay_or_ladder": (has_replay or has_ladder, no_replay),
        "python_loop": (config.launch != "compiled", "when compiled"),
        "ray": (config.launch == "ray", "outside Ray"),
        "supervision": (
            has_workers or config.launch not in ("local", "compiled"),
            f"with launch={config.launch}",
        ),
        "embedded": (config.replay == "embedded", f"on {config.replay}"),
        "atari": (is_atari(config.env), "outside Atari"),
        "atari_or_minatar": (is_atari(config.env) or is_minatar(config.env), "outside Atari"),
        "images": (facts.image_size != 0, "without images"),
        "box": (facts.has_box, "on discrete actions"),
        "evaluations": (config.eval_every != 0, "with eval_every=0"),
        "schedule": (not has_ladder, "with the ladder"),
        "no_epsilon": (config.epsilon is None, "beside epsilon"),
        "random_actions": (config.epsilon != 0, "with epsilon=0"),
        "no_ez_greedy": (not config.ez_greedy, "beside ez_greedy"),
        "one_discount": (not config.discounts, "beside discounts"),
        "priorities": (config.priority_exponent > 0, "with uniform replay"),
        "dueling": (bool(config.dueling), "without dueling"),
        "noisy": (config.noisy, "without noisy"),
        "value_rescale": (config.value_rescale or may_read_any, "without value_rescale"),
        "support": (config.has_support or may_read_any, "without distributional or hl_gauss"),
        "no_support": (not config.has_support, "on a support, which has the reward's units"),
        "scalar_values": (not config.has_support or may_read_any, "on a distribution"),
    }
