"""The base of agents of your own, and agents for your own environment loop, shaped like Acme's."""

from typing import TYPE_CHECKING

from qfleet.config.declare import setting
from qfleet.system.lazy import lazy_attributes

if TYPE_CHECKING:
    from qfleet.actors.forward import Choice
    from qfleet.agents.base import Agent, Head
    from qfleet.launch.acme import (
        DQN,
        DQNConfig,
        DQNFromConfig,
        Rainbow,
        RainbowConfig,
        RainbowFromConfig,
    )
    from qfleet.learners.update import LossOutput
else:  # Reading a config imports this package too, and must not import JAX.
    __getattr__ = lazy_attributes(
        __name__,
        {
            "Agent": "qfleet.agents.base",
            "Head": "qfleet.agents.base",
            "Choice": "qfleet.actors.forward",
            "LossOutput": "qfleet.learners.update",
            "DQN": "qfleet.launch.acme",
            "DQNConfig": "qfleet.launch.acme",
            "DQNFromConfig": "qfleet.launch.acme",
            "Rainbow": "qfleet.launch.acme",
            "RainbowConfig": "qfleet.launch.acme",
            "RainbowFromConfig": "qfleet.launch.acme",
        },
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
