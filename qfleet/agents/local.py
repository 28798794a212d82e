"""An actor, a table and a learner in one object, for the user's own loop."""

from collections.abc import Iterable, Sequence
from typing import Any

import dm_env
import jax
import numpy as np

from qfleet.actors.adders import NStepAdder
from qfleet.actors.exploration import exploration_noise
from qfleet.actors.forward import Forward
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import make_agent, make_layout, on_nests
from qfleet.agents.local_config import DQNConfig, RainbowConfig
from qfleet.agents.scalar import DoubleQ
from qfleet.agents.support import EdgeWatch
from qfleet.config.declare import checked, declarations
from qfleet.envs.arrays import numbers
from qfleet.envs.batched import Step
from qfleet.envs.dm import EnvironmentSpec, action_space_of, nest_like, space_of
from qfleet.envs.spaces import make_spec
from qfleet.envs.spec import Observation
from qfleet.errors import InputError
from qfleet.learners.batches import ReplayBatches
from qfleet.learners.learner import Learner, make_limiter
from qfleet.messages import Params
from qfleet.networks.network import as_network
from qfleet.replay.opening import open_table
from qfleet.seeds import derive_seed
from qfleet.version import FORMAT_VERSION, check_format_version


def _by_path(nest: Any) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(nest)}


def _unsaved_support(paths: Iterable[str], config: Any) -> dict[str, np.ndarray]:
    """A state that holds no support was learned with -10 and 10 as the ends that were not given."""
    arrays = {}
    for path in paths:
        if path.endswith("['support']['reach']"):
            reach = 10 - max(0, config.v_min or 0, -(config.v_max or 0))
            arrays[path] = np.array(0 if path.startswith(".optimizer") else reach, np.float32)
    return arrays


class _GivenValues(DoubleQ):
    def network(self, features: jax.Array) -> jax.Array:
        return features


class _LocalAgent:
    """Follows Acme's `Actor`, `VariableSource` and `Saveable` interfaces."""

    _head = DoubleQ

    def __init__(self, environment_spec: EnvironmentSpec, network: Any, config: DQNConfig) -> None:
        self._config = config
        observations = environment_spec.observations
        spec = make_spec(space_of(observations), action_space_of(environment_spec.actions), {})
        self._spec = spec
        self._action_dtype = getattr(environment_spec.actions, "dtype", int)
        torso = on_nests(as_network(network), lambda flat: nest_like(observations, flat))
        algorithm = Algorithm(spec, torso, make_agent(self._head, config, spec.actions))
        self._layout = make_layout(algorithm)
        algorithm.param_shapes()  # Refuses a network of the wrong shape before a table is opened.
        self._limiter = make_limiter(config, self._layout, envs=1)
        self._table = open_table(config, self._layout)
        self._learner = Learner(
            algorithm, ReplayBatches(self._table), config, self._limiter.samples_per_call
        )
        seed = derive_seed(config.seed, "actor")
        self._random = np.random.default_rng(seed)
        self._noisy_forward, self._forward = Forward(algorithm, seed), Forward(algorithm)
        self._params = self._forward.place(self._learner.snapshot.params)
        self._adder: NStepAdder | None = None
        self._env_steps = 0
        usual_epsilon = 0.0 if getattr(config, "noisy", False) else 0.05
        self._epsilon = usual_epsilon if config.epsilon is None else config.epsilon
        self._edge_watch = EdgeWatch()

    def select_action(self, observation: Any, *, greedy: bool = False) -> Any:
        """An exploring action, or with `greedy` the best one, free of noise."""
        if greedy:
            scores = self.q_values(observation)
        else:
            scores = self._noisy_forward(self._params, self._stack_of_one(observation)).scores
            scores = scores + exploration_noise(self._epsilon, scores.shape, self._random)
        actions = self._spec.actions
        return actions.nested(actions.decode(scores.argmax()).astype(self._action_dtype))

    def q_values(self, observation: Any) -> np.ndarray:
        """The value of each action, free of noise."""
        return self._forward(self._params, self._stack_of_one(observation)).values[0]

    def observe_first(self, timestep: dm_env.TimeStep) -> None:
        first = self._flat(timestep.observation)
        if self._adder is None:
            config = self._config
            self._adder = NStepAdder(self._layout, 0, first, config.n_step, config.discount)
        else:
            self._adder.restart(first)

    def observe(self, action: Any, next_timestep: dm_env.TimeStep) -> None:
        if self._adder is None:
            raise InputError("Call observe_first before observe.")
        step = Step(
            self._flat(next_timestep.observation),
            first=np.array([False]),
            taken=np.array([True]),
            reward=numbers([next_timestep.reward], "reward"),
            discount=numbers([next_timestep.discount], "discount"),
            ended=np.array([next_timestep.last()]),
            final_observation=None,  # It is the observation itself: nothing resets here.
        )
        self._adder.add(
            self._spec.actions.encode(np.reshape(action, (1, *self._spec.actions.shape))), step
        )
        self._env_steps += 1
        if next_timestep.last() or len(self._adder) >= self._config.block_steps:
            block = self._adder.build()
            self._table.insert(block)
            self._limiter.record_inserts(block.items)

    def update(self, wait: bool = False) -> None:
        """Starts the learner steps that are due; one call's worth if the ratio has no limit.

        They run beside acting, which takes their result one call later. `wait` takes it now.
        """
        version = self._learner.snapshot.version
        while self._limiter.can_sample():
            self._limiter.record_call()
            self._learner.step(self._env_steps)
            if self._config.samples_per_insert is None:
                break
        if wait:
            self._learner.finish()
        if self._learner.snapshot.version != version:
            self._edge_watch.check(self._learner.metrics)
            self._params = self._forward.place(self._learner.snapshot.params)

    def get_variables(self, names: Sequence[str] = ()) -> list[Params]:
        """The newest parameters, once for each name."""
        return [self._own_params(self._learner.save().params)] * max(1, len(names))

    def save(self) -> dict[str, Any]:
        """The networks, the optimiser and the counters, but not replay.

        It is made of built-in types and NumPy arrays, so a pickle of it names nothing of ours.
        """
        arrays = _by_path(self._learner.save())
        return {"format_version": FORMAT_VERSION, "env_steps": self._env_steps, "arrays": arrays}

    def restore(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or {"format_version", "env_steps", "arrays"} - state.keys():
            raise InputError("restore takes what an agent's save returned.")
        check_format_version(state["format_version"], "This state")
        own = self._learner.save()
        wanted = _by_path(own)
        arrays = _unsaved_support(wanted, self._config) | state["arrays"]
        if jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, wanted):
            raise InputError("This state was saved by an agent with another network.")
        leaves = [arrays[path] for path in wanted]
        self._learner.restore(jax.tree.unflatten(jax.tree.structure(own), leaves))
        self._env_steps = state["env_steps"]
        self._params = self._forward.place(self._learner.snapshot.params)

    @property
    def learner_steps(self) -> int:
        """The number of SGD steps behind the parameters that act."""
        return self._learner.snapshot.version

    def close(self) -> None:
        """Ends the learner's thread, and the Reverb server if there is one."""
        self._learner.close()
        self._table.close()

    def _own_params(self, params: Params) -> Params:
        raise NotImplementedError

    def _flat(self, observation: Any) -> Observation:
        return self._spec.stack([observation], [{}])

    def _stack_of_one(self, observation: Any) -> Observation:
        return {name: x[:, None] for name, x in self._flat(observation).items()}


class DQNFromConfig(_LocalAgent):
    """DQN. `network` maps a batch of observations to action values."""

    _head = _GivenValues

    def __init__(self, environment_spec: EnvironmentSpec, network: Any, config: DQNConfig) -> None:
        if not isinstance(config, DQNConfig) or isinstance(config, RainbowConfig):
            raise InputError(f"DQN needs a DQNConfig, not {type(config).__name__}.")
        super().__init__(environment_spec, network, config)

    def _own_params(self, params: Params) -> Params:
        return params["torso"]


class RainbowFromConfig(_LocalAgent):
    """Rainbow. `network` maps a batch of observations to features; the agent adds the head."""

    def __init__(
        self, environment_spec: EnvironmentSpec, network: Any, config: RainbowConfig
    ) -> None:
        if not isinstance(config, RainbowConfig):
            raise InputError(f"Rainbow needs a RainbowConfig, not {type(config).__name__}.")
        super().__init__(environment_spec, network, config)

    def _own_params(self, params: Params) -> Params:
        return {"torso": params["torso"], "head": params["head"]}


class DQN(DQNFromConfig):
    """DQN, with the fields of `DQNConfig` as keywords."""

    def __init__(self, environment_spec: EnvironmentSpec, network: Any, **settings: Any) -> None:
        super().__init__(
            environment_spec, network, DQNConfig(**checked(declarations(DQNConfig), settings))
        )


class Rainbow(RainbowFromConfig):
    """Rainbow, with the fields of `RainbowConfig` as keywords."""

    def __init__(self, environment_spec: EnvironmentSpec, network: Any, **settings: Any) -> None:
        config = RainbowConfig(**checked(declarations(RainbowConfig), settings))
        super().__init__(environment_spec, network, config)
