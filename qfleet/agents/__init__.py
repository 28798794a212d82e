"""Agents for your own environment loop, shaped like Acme's."""

from qfleet.agents.local import DQN, DQNFromConfig, Rainbow, RainbowFromConfig
from qfleet.agents.local_config import DQNConfig, RainbowConfig

__all__ = ["DQN", "DQNConfig", "DQNFromConfig", "Rainbow", "RainbowConfig", "RainbowFromConfig"]
