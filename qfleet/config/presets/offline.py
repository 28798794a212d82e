"""The defaults of a run on a log. They were tuned on seed 100 of benchmarks/logs.py."""

from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from qfleet.agents.registry import is_users
from qfleet.config.presets.untuned import IMAGE_DEFAULTS, for_any_run, has_large_images
from qfleet.config.settings import Config

if TYPE_CHECKING:  # `--help` does without NumPy.
    from qfleet.envs.fields import Field

_ON_ANY_LOG = {"n_step": 3, "huber_loss_parameter": 100.0, "priority_exponent": 0.0}
_TUNED = {"layer_norm": True, "dueling": True, "hidden_sizes": (64, 64), "learning_rate": 2e-3}


class LogSize(NamedTuple):
    transitions: int
    episodes: int
    is_tabular: bool


def defaults_on_a_log(chosen: Mapping[str, Any]) -> dict[str, Any]:
    is_plain = chosen.get("memory", "none") == "none" and not is_users(chosen["agent"])
    return _ON_ANY_LOG | for_any_run(chosen) | (_TUNED if is_plain else {})


def sized_for(
    log: LogSize, fields: Sequence["Field"], config: Config, named: Container[str]
) -> dict[str, Any]:
    """Those that follow from the log, once it has been read, less those that the user `named`."""
    # Many passes over a small log would learn its noise.
    steps = max(1000, min(10_000, log.transitions // 3), min(100_000, log.transitions // 10))
    sized: dict[str, Any] = {"steps": config.steps if "steps" in named else round(steps, -3)}
    if config.memory == "none":
        sized["target_update_period"] = min(50, max(10, sized["steps"] // 200))
        # Longer returns keep a network's errors from growing. But they add noise, and count on
        # the logger's mistakes, so they take only a small part of an episode.
        n_step = min(5, 1 + log.transitions // 5000, round(log.transitions / log.episodes / 12))
        sized["n_step"] = 1 if log.is_tabular else max(1, n_step)
    if has_large_images(fields):
        sized["learning_rate"] = IMAGE_DEFAULTS["learning_rate"]
        sized["batch_size"] = min(config.batch_size, IMAGE_DEFAULTS["batch_size"])
    return {name: x for name, x in sized.items() if name not in named}
