"""The local agents' settings. Each has the meaning that it has in a run."""

import dataclasses

from qfleet.config.declare import setting
from qfleet.config.learning import LearningSettings, NetworkSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(LearningSettings):
    """The defaults are those of Acme's DQN."""

    epsilon: float | None = setting(
        0.05, "The chance of a random action; none is 0 if noisy, else 0.05.", at_least=0, at_most=1
    )
    seed: int = 1
    batch_size: int = 256
    prefetch_size: int = 4
    target_update_period: int = 100
    samples_per_insert: float | None = 0.5
    min_replay_size: int = 1000
    max_replay_size: int = 1_000_000
    importance_sampling_exponent: float = 0.2
    priority_exponent: float = 0.6
    n_step: int = 5
    learning_rate: float = 1e-3
    discount: float = 0.99
    max_gradient_norm: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RainbowConfig(NetworkSettings, DQNConfig):
    """The six parts are on."""

    epsilon: float | None = None
    batch_size: int = 32
    samples_per_insert: float | None = 8.0
    importance_sampling_exponent: float = 0.4
    importance_sampling_anneal_steps: int | None = 1_000_000
    priority_exponent: float = 0.5
    n_step: int = 3
    max_gradient_norm: float | None = 10.0
    hidden_sizes: tuple[int, ...] = (128,)
    dueling: bool = True
    noisy: bool = True
    distributional: bool = True
