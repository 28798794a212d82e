"""Recipes by name, and the defaults of a run that names none."""

from typing import Any

from qfleet.configs.presets import control, games
from qfleet.configs.presets.preset import Preset
from qfleet.settings.games import is_atari, is_minatar

__all__ = ["MEMORY_DEFAULTS", "PRESETS", "SEQUENCES_PER_BATCH", "Preset", "defaults_for"]

PRESETS = control.PRESETS | games.PRESETS

# Convolutions cost far more per sample, and frames far more memory, than vectors do.
IMAGE_DEFAULTS = {"batch_size": 32, "samples_per_insert": 4.0, "learning_rate": 2.5e-4}
MEMORY_DEFAULTS = {"hidden_sizes": (64,), "learning_rate": 3e-3, "target_update_period": 25}
SEQUENCES_PER_BATCH = 4


def defaults_for(env: Any, has_images: bool) -> dict[str, Any]:
    if is_atari(env):
        return IMAGE_DEFAULTS | games.ATARI
    if is_minatar(env):
        return games.MINATAR
    return IMAGE_DEFAULTS if has_images else {}
