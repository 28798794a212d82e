"""`Agent`, the base of every agent, and `Head`, the short way to write one that has no state.

docs/own-agents.md describes both for users. The built-in agents override the same hooks.
"""

import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, cast, no_type_check

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet import losses
from qfleet.actors.forward import Choice
from qfleet.agents.registry import recipe_of
from qfleet.config.declare import declarations
from qfleet.config.settings import Config
from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK
from qfleet.learners.update import Batch, Batches, LossOutput, Metrics
from qfleet.losses.scaling import rescaled, unscaled
from qfleet.networks.dense import streams, trunk
from qfleet.networks.network import Frames, Nest, ParamTree
from qfleet.networks.rows import RowFeatures, row_streams
from qfleet.replay.items import Transitions

if TYPE_CHECKING:
    from qfleet.agents.algorithm import BoundNetwork

    class AgentSettings(Config):
        """Every setting as an attribute: the general ones, with their types, and the agent's."""

        def __init__(self, **values: Any) -> None: ...

        def __getattr__(self, name: str) -> Any: ...

else:
    AgentSettings = types.SimpleNamespace


Outputs = TypeVar("Outputs")  # What an agent's `network` gives.
_Outputs = TypeVar("_Outputs", covariant=True)


class Apply(Protocol[_Outputs]):
    """A network under one set of parameters. Keywords go on to the agent's `network`."""

    def __call__(self, observation: Frames, /, **options: Any) -> _Outputs: ...


class Agent(Generic[Outputs]):
    """How to act and how to learn. Subclass it, and pass the class as `agent`.

    As it stands it is DQN: one value per action, greedy acting and a double Q loss. `online` and
    `target` are the network under each set of parameters: `online(observation)` is
    `online.run(self.network, online.features(observation))`. Without a `key` there is no noise,
    as in evaluation.
    """

    items: Literal["transitions", "sequences"] = "transitions"  # What `loss` is given.
    rescales: bool = False  # Its own loss honours `value_rescale`.
    has_action_branches: bool = False  # Each dimension of an action is chosen on its own.
    least_reward_size: float = 0.0  # `normalize_rewards` divides by no less than this.
    training_only: tuple[str, ...] = ()  # Separate networks that a loaded policy does without.
    # How the names begin of the modules that another agent drops when it starts from this one.
    auxiliary_modules: tuple[str, ...] = ()

    def __init__(self, settings: AgentSettings, actions: Actions) -> None:
        self.settings = settings
        self.action_spec = actions
        self._rescale_eps = settings.rescale_eps if settings.value_rescale else None
        for name in declarations(type(self)) | declarations(recipe_of(settings.agent).settings):
            setattr(self, name, getattr(settings, name))

    # Acting.

    def network(self, features: jax.Array) -> Outputs:
        """A Haiku function from the torso's features to arrays with the batch axis first."""
        return cast(Outputs, self.layers(features, 1)[..., 0])

    def values(self, outputs: Outputs) -> jax.Array:
        """Each action's value: [batch, actions]."""
        return unscaled(outputs, self._rescale_eps)

    def scores(self, outputs: Outputs, key: jax.Array | None) -> jax.Array | None:
        """What acting takes the best of, if not the values. Evaluation gives no key."""
        return None

    def scores_at(
        self, outputs: Outputs, observation: Frames, key: jax.Array | None
    ) -> jax.Array | None:
        """As `scores`, for those that depend on the observation, such as on its mask."""
        return self.scores(outputs, key)

    def initial_state(self, count: int, key: jax.Array | None) -> Nest:
        """The state with which `count` episodes begin, as arrays of shape [count, ...]."""
        return None

    def act(
        self, online: "BoundNetwork", observation: Frames, state: Nest, key: jax.Array | None
    ) -> Choice:
        """The values and scores of the actions, the next state, and any extras for the loss.

        It must run each Haiku module that the loss uses, since that makes the parameters.
        """
        outputs = online(observation)
        return Choice(self.values(outputs), self.scores_at(outputs, observation, key), state)

    @property
    def may_give_extras(self) -> bool:
        """Whether `act` is the subclass's own. If not, nobody need trace it to find its extras."""
        return type(self).act is not Agent.act

    # Learning.

    @no_type_check  # A head's takes fewer arguments. `loss_at_step` is the one that is called.
    def loss(
        self,
        online: "BoundNetwork",
        target: "BoundNetwork",
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        """A loss and a priority for each item: by default DQN's."""
        assert isinstance(batch, Transitions)
        return as_priority(self.double_q_error(online, target, batch))

    def loss_at_step(
        self,
        online: "BoundNetwork",
        target: "BoundNetwork",
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        """Calls `loss` with the arguments that it takes. A head's takes fewer."""
        return self.loss(online, target, batch, key, step)

    def steps(self) -> int:
        """How many of an item's n steps `batch.steps` should hold one by one."""
        return 0

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        """Haiku modules, by name, that have an optimiser of their own."""
        return {}

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        """An actor's guess at `LossOutput.priority`, from its own n-step targets, in NumPy."""
        return np.abs(rescaled(targets, self._rescale_eps) - rescaled(values, self._rescale_eps))

    def observe_batches(self, params: ParamTree, batches: Batches) -> ParamTree:
        """Updates statistics in `params`, once for the batches of a call: [updates, batch, ...]."""
        return params

    def follow_metrics(self, params: ParamTree, metrics: Metrics) -> ParamTree:
        """Updates parameters that follow the metrics of each step's loss, and not its gradient."""
        return params

    def after_update(self, params: ParamTree, key: jax.Array, step: jax.Array) -> ParamTree:
        """May change `params["torso"]` and `params["head"]` after each step of the optimiser."""
        return params

    def warning_for_metrics(self, metrics: Mapping[str, float]) -> str | None:
        """What the user should be told, given the means of the loss's metrics. It is said once."""
        return None

    # Helpers for a network and a loss.

    @property
    def td_options(self) -> dict[str, Any]:
        """The settings, as keywords for a loss on action values."""
        return {
            "td_loss": "huber",
            "huber_delta": self.settings.huber_loss_parameter,
            "rescale_eps": self._rescale_eps,
        }

    def layers(
        self, features: jax.Array | RowFeatures, outputs: int, prefix: str = ""
    ) -> jax.Array:
        """The MLP that the settings describe: [batch, actions, outputs]."""
        if isinstance(features, RowFeatures):
            return row_streams(features, outputs, self.settings, prefix)
        x = trunk(features, self.settings, prefix)
        return streams(x, self.action_spec.count, outputs, self.settings, prefix)

    def masked(self, values: jax.Array, observation: Frames) -> jax.Array:
        """The values, with minus infinity for each action that the observation forbids."""
        exists = self.action_spec.exists
        if MASK not in observation:
            return values if exists.all() else jnp.where(exists, values, -jnp.inf)
        masks = observation[MASK]
        allowed = masks[..., -1, :] if exists.ndim == 1 else masks[..., -1, :, :]  # The newest.
        return jnp.where(self.action_spec.choosable(allowed, jnp), values, -jnp.inf)

    def bootstrap(
        self, online: Apply[Outputs], target: Apply[Outputs], s_t: Frames, **options: Any
    ) -> tuple[Outputs, jax.Array]:
        """The target's outputs, and the masked values that pick the next action, as `double` says.

        `options` are for the target's outputs alone.
        """
        outputs = target(s_t, **options)
        if self.settings.double:
            selecting = online(s_t)
        elif options:
            selecting = target(s_t)
        else:
            selecting = outputs
        return outputs, jax.lax.stop_gradient(self.masked(self.values(selecting), s_t))

    def double_q_error(
        self, online: Apply[Outputs], target: Apply[Outputs], batch: Transitions
    ) -> LossOutput:
        """DQN's loss on `values`, with the signed TD error in place of the priority."""
        q_tm1 = self._regressed(online(batch.s_tm1))
        outputs_t, selector = self.bootstrap(online, target, batch.s_t)
        q_t = self._regressed(outputs_t)
        loss, error = losses.double_q_learning(
            q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, q_t, selector, **self.td_options
        )
        return LossOutput(loss, error, {"value": selector.max(axis=-1)})

    def _regressed(self, outputs: Outputs) -> jax.Array:
        """The values in the form that a loss takes, which is rescaled with `value_rescale`."""
        if type(self).values is Agent.values:  # The outputs have that form already.
            return cast(jax.Array, outputs)
        return rescaled(self.values(outputs), self._rescale_eps)


class Head(Agent[Outputs]):
    """An agent with no state, whose loss needs only the two networks and transitions.

    Override `network`, `loss` or both, and pass the class as `agent`. Since its loss asks for so
    little, `memory` can give any head a state.
    """

    def loss(
        self, online: Apply[Outputs], target: Apply[Outputs], batch: Transitions
    ) -> LossOutput:
        """A loss and a priority for each item: by default DQN's."""
        return as_priority(self.double_q_error(online, target, batch))

    def loss_at_step(
        self,
        online: "BoundNetwork",
        target: "BoundNetwork",
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        return self.loss(online, target, cast(Transitions, batch))


def as_priority(output: LossOutput) -> LossOutput:
    """Turns the signed TD error in the priority's place into a priority."""
    return output._replace(priority=jnp.abs(output.priority))
