"""Agents for your own environment loop, shaped like Acme's, and the base of new variants."""

from typing import TYPE_CHECKING

from qfleet.agents.local_config import DQNConfig, RainbowConfig
from qfleet.config.declare import setting
from qfleet.system.lazy import lazy_attributes

if TYPE_CHECKING:
    from qfleet.actors.forward import Choice
    from qfleet.agents.agent import Agent
    from qfleet.agents.head import Head
    from qfleet.agents.local import DQN, DQNFromConfig, Rainbow, RainbowFromConfig
    from qfleet.learners.update import LossOutput
else:  # Actors and saved policies import this package too, and have no use for Numba.
    _AGENTS = ["DQN", "DQNFromConfig", "Rainbow", "RainbowFromConfig"]
    __getattr__ = lazy_attributes(
        __name__,
        dict.fromkeys(_AGENTS, "qfleet.agents.local")
        | {"Agent": "qfleet.agents.agent", "Choice": "qfleet.actors.forward"}
        | {"Head": "qfleet.agents.head", "LossOutput": "qfleet.learners.update"},
    )

__all__ = [
    "DQN",
    "Agent",
    "Choice",
    "DQNConfig",
    "DQNFromConfig",
    "Head",
    "LossOutput",
    "Rainbow",
    "RainbowConfig",
    "RainbowFromConfig",
    "setting",
]


def __dir__() -> list[str]:
    return __all__
