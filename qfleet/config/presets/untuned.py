"""The defaults of a run that names no preset.

They lie over the declared defaults, which presets and stored configs rest on, and so never change.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qfleet.agents.registry import is_users, recipe_of
from qfleet.config.games import is_atari, is_minatar
from qfleet.config.presets import games
from qfleet.config.settings import TORSOS, Config

if TYPE_CHECKING:  # `--help` does without NumPy.
    from qfleet.envs.fields import Field

_EVALUATION = {"eval_every": None, "eval_episodes": None}
_UNIT_FREE = {"normalize_observations": "auto", "normalize_rewards": True}
_SCHEDULE = {"learning_rate_schedule": "linear"}
# Tuned on half of benchmarks/tasks.py.
_TUNED = {"layer_norm": True, "dueling": True, "huber_loss_parameter": 100.0}
_TUNED |= {"n_step": 2, "priority_exponent": 0.3}
# Longer returns learn sooner, but hold more of the exploration. A quick target needs small steps.
SHORT_RUN = {"n_step": 3, "learning_rate": 5e-4}
UNTUNED: dict[str, Any] = _EVALUATION | _UNIT_FREE | _SCHEDULE | _TUNED | {"action_mask": "auto"}
# A side must also know the positions that it would never choose, and longer returns would count
# on the other's random moves.
SELF_PLAY = {"epsilon_end": 0.3, "n_step": 1, "eval_episodes": 200}
_EPSILON_SCHEDULE = {"epsilon": None, "exploration": "schedule"}

# Convolutions cost far more per sample, and frames far more memory, than vectors do.
IMAGE_DEFAULTS = {"batch_size": 32, "samples_per_insert": 4.0, "learning_rate": 2.5e-4}
_SMALL_IMAGE = 1024  # Numbers. A grid of that size costs no more than a vector.
# Whoever gives one of these has chosen the units of the reward.
IN_REWARD_UNITS = "reward_scale reward_clip huber_loss_parameter kappa temperature margin"


def defaults_for(
    fields: Sequence["Field"], chosen: Mapping[str, Any], is_self_play: bool = False
) -> dict[str, Any]:
    """`chosen` is what the user has set."""
    if is_atari(chosen["env"]):
        return IMAGE_DEFAULTS | games.ATARI
    if is_minatar(chosen["env"]):
        return games.MINATAR
    defaults, is_own_agent = for_any_run(chosen), is_users(chosen.get("agent"))
    recipe = recipe_of(chosen.get("agent", Config.agent))
    has_memory = chosen.get("memory", recipe.parts.get("memory", "none")) != "none"
    is_large, steps = has_large_images(fields), chosen.get("steps", Config.steps)
    # Layer norm spreads the first values, and a soft agent would then never try the low ones.
    if not (is_own_agent or has_memory or recipe.acts_softly):
        # A rare reward must be found many times before it is learned.
        defaults |= _TUNED | {"epsilon_decay_steps": max(1, steps // 2)}
        if "importance_sampling_exponent" not in chosen:  # Or chance outcomes are overweighted.
            defaults["importance_sampling_anneal_steps"] = steps
        if recipe.has_replay and not is_large:
            defaults |= pace_for(steps, chosen.get("max_replay_size", Config.max_replay_size))
    # Noise and a softmax seldom try an action whose first value is low, once another has paid.
    # So random play comes first, and then leaves the agent to its own way.
    if explores_by_itself(chosen) and not (recipe.explores_deeply or chosen.get("novelty_bonus")):
        defaults |= {"epsilon": None, "epsilon_end": 0.0, "epsilon_decay_steps": max(1, steps // 5)}
    defaults |= recipe.untuned
    if is_self_play:
        defaults |= SELF_PLAY | _EPSILON_SCHEDULE | {"eval_every": -(-steps // 10)}
    return defaults | (IMAGE_DEFAULTS if is_large else {})


def explores_by_itself(settings: Mapping[str, Any]) -> bool:
    """Whether the agent has a way to explore beside epsilon."""
    recipe = recipe_of(settings.get("agent", Config.agent))
    return recipe.acts_softly or settings.get("noisy", recipe.parts.get("noisy", False))


def for_any_run(chosen: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = _EVALUATION | _UNIT_FREE | _SCHEDULE
    # A user's own code may count on units and module names.
    if is_users(chosen.get("agent")) or chosen.keys() & IN_REWARD_UNITS.split():
        del defaults["normalize_rewards"]
    if chosen.get("torso") not in (None, *TORSOS):
        del defaults["normalize_observations"]
    return defaults


def has_large_images(fields: Sequence["Field"]) -> bool:
    return any(field.is_image and field.size > _SMALL_IMAGE for field in fields)


def pace_for(steps: int, capacity: int) -> dict[str, Any]:
    """Each new target carries a reward only n steps further back, so every budget needs hundreds.

    A tiny budget means that steps are dear, and worth more updates, which begin sooner.
    """
    return {
        **(SHORT_RUN if steps < Config.steps else {}),
        "min_replay_size": min(Config.min_replay_size, max(1, steps // 16), capacity),
        "target_update_period": min(100, max(10, round(steps / 2000))),
        "samples_per_insert": float(min(64, max(16, 2**19 // steps))),
    }
