"""What `Agent` and `Head` share: a network on top of the torso, and helpers for a loss."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.config.declare import declarations
from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK
from qfleet.losses.rescaling import rescaled, unscaled
from qfleet.messages import Params
from qfleet.networks.heads import streams, trunk

# From observations to the network's outputs. Keywords go on to its `network`.
Apply = Callable[..., Any]


class AgentBase:
    """Left as they are, its methods give one value per action and act greedily on it."""

    rescales: ClassVar[bool] = False  # Its loss honours `value_rescale`.
    _branches: ClassVar[bool] = False  # Each dimension of an action is chosen on its own.
    _least_reward_size: ClassVar[float] = 0.0  # By which `normalize_rewards` may divide.

    def __init__(self, settings: Any, actions: Actions) -> None:
        self.settings = settings
        self._actions = actions
        self._rescale_eps = settings.rescale_eps if settings.value_rescale else None
        vars(self).update({name: getattr(settings, name) for name in declarations(type(self))})

    def network(self, features: jax.Array) -> Any:
        """A Haiku function from the torso's features to arrays with the batch axis first."""
        return self.layers(features, 1)[..., 0]

    def values(self, outputs: Any) -> jax.Array:
        """Each action's value: [batch, actions]."""
        return unscaled(outputs, self._rescale_eps)

    def scores(self, outputs: Any, key: jax.Array | None) -> jax.Array | None:
        """What acting takes the best of, if not the values. Evaluation gives no key."""
        return None

    def _scores_at(self, outputs: Any, observation: Any, key: Any) -> jax.Array | None:
        """For scores that depend on which actions are allowed."""
        return self.scores(outputs, key)

    def steps(self) -> int:
        """How many of an item's n steps `batch.steps` should hold one by one."""
        return 0

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        """Haiku modules, by name, that have an optimiser of their own."""
        return {}

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        """An actor's guess at `LossOutput.priority`, from its own n-step targets, in NumPy."""
        return np.abs(rescaled(targets, self._rescale_eps) - rescaled(values, self._rescale_eps))

    def _after_loss(self, params: Params, metrics: Mapping[str, Any]) -> Params:
        """For parameters that follow the metrics of the loss, and not its gradient."""
        return params

    @property
    def td_options(self) -> dict[str, Any]:
        """The settings, as keywords for a loss on action values."""
        return {
            "td_loss": "huber",
            "huber_delta": self.settings.huber_loss_parameter,
            "rescale_eps": self._rescale_eps,
        }

    def layers(self, features: jax.Array, outputs: int, prefix: str = "") -> jax.Array:
        """The MLP that the settings describe: [batch, actions, outputs]."""
        x = trunk(features, self.settings, prefix)
        return streams(x, self._actions.count, outputs, self.settings, prefix)

    def masked(self, values: jax.Array, observation: Any) -> jax.Array:
        """With minus infinity for each action that the observation forbids."""
        exists = self._actions.exists
        if MASK not in observation:
            return values if exists.all() else jnp.where(exists, values, -jnp.inf)
        allowed = observation[MASK][(..., -1, *[slice(None)] * exists.ndim)]  # The newest frame's.
        # A final observation may allow nothing. Its value must be finite to be multiplied by 0.
        return jnp.where(allowed | (exists & ~allowed.any(-1, keepdims=True)), values, -jnp.inf)

    def bootstrap(
        self, online: Apply, target: Apply, s_t: Any, **options: Any
    ) -> tuple[Any, jax.Array]:
        """The target's outputs, and the masked values that pick the next action, as `double` says.

        `options` are for the first alone.
        """
        outputs = target(s_t, **options)
        selecting = online(s_t) if self.settings.double else target(s_t) if options else outputs
        return outputs, jax.lax.stop_gradient(self.masked(self.values(selecting), s_t))
