"""The settings that runs and local agents share."""

import dataclasses
from typing import Literal

from qfleet.config.declare import Settings, setting
from qfleet.errors import InputError

_MOST_LAYERS = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearningSettings(Settings):
    """Replay and learning"""

    seed: int = setting(0, "Seeds every random stream.", at_least=0, fixed=True)
    replay: Literal["embedded", "reverb", "flashbax"] = setting(
        "embedded", "The kind of table. Launchpad always uses Reverb, and compiled flashbax."
    )
    min_replay_size: int = setting(1000, "Transitions stored before learning starts.", at_least=1)
    max_replay_size: int = setting(
        100_000, "Transitions kept; the oldest go first.", at_least=1, at_most=10**9
    )
    replay_compression: bool = setting(
        False, "Compresses each observation in the embedded table, without loss."
    )
    samples_per_insert: float | None = setting(
        16.0,
        "Transitions sampled per transition inserted; none lifts the limit.",
        above=0,
        at_most=10**6,
    )
    priority_exponent: float = setting(
        0.6, "How strongly priorities shape sampling; 0 is uniform replay.", at_least=0
    )
    importance_sampling_exponent: float = setting(
        0.4, "How fully the loss undoes the bias of prioritised sampling.", at_least=0, at_most=1
    )
    importance_sampling_anneal_steps: int | None = setting(
        None,
        "Environment steps over which that exponent rises to 1; none keeps it fixed. "
        "With no preset, and for rainbow and qr-rainbow, it defaults to the budget.",
        at_least=1,
    )
    n_step: int = setting(
        3, "Rewards summed before bootstrapping.", at_least=1, at_most=10**4, fixed=True
    )
    discount: float = setting(0.99, "Gamma.", at_least=0, at_most=1, fixed=True)
    double: bool = setting(
        True, "Double Q-learning: the online network picks a target's next action."
    )
    huber_loss_parameter: float = setting(
        1.0, "The TD error beyond which the loss is linear. Distributions have their own.", above=0
    )
    value_rescale: bool = setting(
        False, "Learns a square root of the values, for rewards of any size.", fixed=True
    )
    rescale_eps: float = setting(
        1e-3, "The slope of the linear term in that rescaling.", at_least=0, fixed=True
    )
    batch_size: int = setting(
        128, "Transitions per learner step; with memory, sequences.", at_least=1, at_most=2**20
    )
    learning_rate: float = setting(1e-3, "Adam's step size.", at_least=0)
    adam_epsilon: float = setting(1e-8, "The constant in Adam's denominator.", above=0)
    l2_weight: float = setting(
        0.0, "Adds this times half the sum of the squared weights to the loss.", at_least=0
    )
    max_gradient_norm: float | None = setting(
        10.0, "Gradients are scaled down to this global norm; none never clips.", above=0
    )
    target_update_period: int = setting(
        100, "Learner steps between updates of the target network.", at_least=1, at_most=2**31 - 1
    )
    target_update_rate: float = setting(
        1.0,
        "How far each such update moves the target: 1 copies; less is a soft update.",
        above=0,
        at_most=1,
    )
    block_steps: int = setting(
        8, "Steps that each environment takes per block.", at_least=1, at_most=10**6
    )
    updates_per_call: int | None = setting(
        None,
        "Learner steps per dispatch; none is as many as a block pays for, up to 64.",
        at_least=1,
        at_most=10**5,
    )
    prefetch_size: int = setting(
        1,
        "Dispatches whose batches are sampled and put on the device ahead of need.",
        at_least=0,
        at_most=1000,
    )
    learner_device: Literal["auto", "cpu", "gpu", "tpu"] = setting(
        "auto", "What the learner runs on; auto is an accelerator if JAX has one."
    )
    learner_devices: int = setting(1, "Devices that share each batch.", at_least=1)
    compute_dtype: Literal["float32", "bfloat16"] = setting(
        "float32",
        "What the learner multiplies convolutions and hidden layers in. Parameters, outputs, "
        "losses and acting stay float32.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_replay_size > self.max_replay_size:
            raise InputError(
                f"min_replay_size ({self.min_replay_size}) is above max_replay_size "
                f"({self.max_replay_size}), so learning could never start. Lower the first or "
                "raise the second."
            )
        if self.batch_size % self.learner_devices:
            raise InputError(
                f"learner_devices ({self.learner_devices}) cannot share batch_size "
                f"({self.batch_size}) evenly. Make the second a multiple of the first."
            )

    def learning_rate_factor(self, env_steps: int) -> float:
        """Only a run has a budget, over which it could fall."""
        return 1.0


def importance_exponent(settings: LearningSettings, env_steps: int) -> float:
    start, span = settings.importance_sampling_exponent, settings.importance_sampling_anneal_steps
    return start + (1 - start) * min(1.0, env_steps / span) if span else start


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    """Network"""

    hidden_sizes: tuple[int, ...] = setting(
        (128, 128),
        "Widths of the hidden layers. The last belongs to the head: it is doubled when "
        "dueling, and noisy when noisy.",
        at_least=1,
        at_most=10**6,
        fixed=True,
    )
    activation: Literal["relu", "tanh", "elu", "gelu", "silu"] = setting(
        "relu", "Follows each hidden layer.", fixed=True
    )
    layer_norm: bool = setting(False, "Normalises each hidden layer.", fixed=True)
    orthogonal_init: bool = setting(False, "Starts from orthogonal weights.", fixed=True)
    dueling: bool = setting(False, "Separate streams for value and advantage.", fixed=True)
    noisy: bool = setting(False, "Explores by learned noise on the head's weights.", fixed=True)
    noise: Literal["factorised", "independent"] = setting(
        "factorised", "Gaussian noise per input and output, or per weight.", fixed=True
    )
    sigma_zero: float = setting(
        0.5, "The noise's first scale, before division by sqrt(inputs).", at_least=0, fixed=True
    )
    distributional: bool = setting(False, "C51: learns a distribution of returns.", fixed=True)
    num_atoms: int = setting(
        51, "Points in the support of C51 or hl_gauss.", at_least=2, at_most=10**4, fixed=True
    )
    v_min: float | None = setting(
        None,
        "That support's lowest return; none follows the returns as training finds larger ones.",
        fixed=True,
    )
    v_max: float | None = setting(None, "Its highest; likewise.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.hidden_sizes) > _MOST_LAYERS:
            raise InputError(f"hidden_sizes may name up to {_MOST_LAYERS} layers.")
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise InputError(f"v_min ({self.v_min}) must be below v_max ({self.v_max}).")
