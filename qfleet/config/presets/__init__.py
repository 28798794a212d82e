"""Recipes by name, and the defaults of a run that names none."""

from qfleet.config.presets import control, games
from qfleet.config.presets.preset import Preset

__all__ = ["MEMORY_DEFAULTS", "PRESETS", "SEQUENCES_PER_BATCH", "Preset"]

PRESETS = control.PRESETS | games.PRESETS

MEMORY_DEFAULTS = {"hidden_sizes": (64,), "learning_rate": 3e-3, "target_update_period": 25}
SEQUENCES_PER_BATCH = 4
