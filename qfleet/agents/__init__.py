"""Agents for your own environment loop, shaped like Acme's."""

from typing import TYPE_CHECKING

from qfleet.agents.local_config import DQNConfig, RainbowConfig
from qfleet.lazy import lazy_attributes

if TYPE_CHECKING:
    from qfleet.agents.local import DQN, DQNFromConfig, Rainbow, RainbowFromConfig
else:  # Actors and saved policies import this package too, and have no use for Numba.
    _AGENTS = ["DQN", "DQNFromConfig", "Rainbow", "RainbowFromConfig"]
    __getattr__ = lazy_attributes(__name__, dict.fromkeys(_AGENTS, "qfleet.agents.local"))

__all__ = ["DQN", "DQNConfig", "DQNFromConfig", "Rainbow", "RainbowConfig", "RainbowFromConfig"]
