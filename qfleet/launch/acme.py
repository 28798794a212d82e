"""The Acme-style agents: an actor, a table and a learner in one object, for the user's own loop.

Users reach them as `qfleet.agents.DQN`, and so on. They are here since, like an engine, they put
the roles together and open a table.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import dm_env
import jax
import numpy as np

from qfleet.actors.adders import NStepAdder
from qfleet.actors.exploration import exploration_noise
from qfleet.actors.forward import Forward
from qfleet.agents.algorithm import AgentWarning, Algorithm
from qfleet.agents.assemble import make_agent, make_layout, with_own_settings
from qfleet.agents.base import Agent, AgentSettings, Head
from qfleet.agents.scalar import DoubleQ
from qfleet.agents.wrappers import Checked
from qfleet.config.declare import declarations, setting
from qfleet.config.settings import Config, LearningSettings, NetworkSettings
from qfleet.envs.adapters.dm import EnvironmentSpec, action_space_of, as_dm_env, nest_like, space_of
from qfleet.envs.arrays import numbers
from qfleet.envs.batched import Step
from qfleet.envs.spaces import make_spec
from qfleet.envs.spec import Observation
from qfleet.errors import InputError, unknown_name
from qfleet.launch.tables import open_table
from qfleet.learners.learner import Learner, ReplayBatches, make_limiter
from qfleet.networks.network import Nest, ParamTree, as_network, on_nests
from qfleet.seeds import derive_seed
from qfleet.version import FORMAT_VERSION, check_format_version

_USUAL_EPSILON = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(LearningSettings):
    """DQN's settings: a constant `epsilon`, and a run's settings of replay and learning."""

    epsilon: float | None = setting(
        _USUAL_EPSILON,
        "The chance of a random action; none is 0 if noisy, else 0.05.",
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        if self.max_gradient_norm == math.inf:  # Acme's way to say that there is no limit.
            object.__setattr__(self, "max_gradient_norm", None)
        super().__post_init__()


@dataclasses.dataclass(frozen=True, kw_only=True)
class RainbowConfig(NetworkSettings, DQNConfig):
    """Rainbow's settings: DQN's, and a run's settings of the network with Rainbow's parts on.

    The head is one plain hidden layer, as in the paper. A saved state does not say what its head
    was, so it restores only as long as these defaults stay.
    """

    epsilon: float | None = None
    hidden_sizes: tuple[int, ...] = (128,)
    layer_norm: bool = False
    dueling: bool = True
    noisy: bool = True
    distributional: bool = True


_Config = TypeVar("_Config", bound=DQNConfig)


class _GivenValues(Head[jax.Array]):
    """A head that adds nothing, since the user's network gives the values."""

    def network(self, features: jax.Array) -> jax.Array:
        return features


class _AcmeAgent:
    """What DQN and Rainbow share: Acme's `Actor`, `VariableSource` and `Saveable` interfaces."""

    def __init__(
        self,
        environment_spec: EnvironmentSpec,
        network: Any,
        head: type[Agent[Any]],
        config: DQNConfig,
    ) -> None:
        self._config = config
        observations = environment_spec.observations
        self._spec = make_spec(
            space_of(observations), action_space_of(environment_spec.actions), {}
        )
        self._action_dtype = getattr(environment_spec.actions, "dtype", int)
        torso = on_nests(as_network(network), lambda flat: nest_like(observations, flat))
        # A head may read any general setting. Those that the config lacks switch nothing on.
        defaults = with_own_settings(Config(env="unused")).flat()
        self._settings = AgentSettings(**defaults | dataclasses.asdict(config))
        agent = Checked(make_agent(head, self._settings, self._spec.actions))
        algorithm = Algorithm(self._spec, torso, agent)
        self._layout = make_layout(algorithm)
        algorithm.param_shapes()  # Refuses a network of the wrong shape before a table is opened.
        self._limiter = make_limiter(config, self._layout, envs=1)
        self._table = open_table(config, self._layout)
        batches = ReplayBatches(self._table, self._layout)
        self._learner = Learner(algorithm, batches, config, self._limiter.samples_per_call)
        seed = derive_seed(config.seed, "actor")
        self._random = np.random.default_rng(seed)
        self._noisy_forward, self._forward = Forward(algorithm, seed), Forward(algorithm)
        self._params = self._forward.place(self._learner.snapshot.params)
        self._adder: NStepAdder | None = None
        self._env_steps = 0
        usual_epsilon = 0.0 if self._settings.noisy else _USUAL_EPSILON
        self._epsilon = usual_epsilon if config.epsilon is None else config.epsilon
        self._warning = AgentWarning(agent)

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
        """Begins an episode. One that was abandoned counts as truncated."""
        first = self._flat(timestep.observation)
        if self._adder is None:
            config = self._config
            self._adder = NStepAdder(self._layout, 0, first, config.n_step, config.discount)
        else:
            self._adder.restart(first)

    def observe(self, action: Any, next_timestep: dm_env.TimeStep) -> None:
        """Adds a step to replay."""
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
            self._warning.check(self._learner.metrics)
            self._params = self._forward.place(self._learner.snapshot.params)

    def get_variables(self, names: Sequence[str] = ()) -> list[Nest]:
        """The newest parameters, once for each name."""
        return [self._own_params(self._learner.save().params)] * max(1, len(names))

    def save(self) -> dict[str, Any]:
        """The networks, the optimiser and the counters, but not replay.

        It is made of built-in types and NumPy arrays, so a pickle of it names nothing of ours.
        """
        arrays = _by_path(self._learner.save())
        return {"format_version": FORMAT_VERSION, "env_steps": self._env_steps, "arrays": arrays}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes up what `save` returned."""
        if not isinstance(state, dict) or {"format_version", "env_steps", "arrays"} - state.keys():
            raise InputError("restore takes what an agent's save returned.")
        check_format_version(state["format_version"], "This state")
        own = self._learner.save()
        wanted = _by_path(own)
        arrays = _unsaved_support(wanted, self._settings) | state["arrays"]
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

    def _own_params(self, params: ParamTree) -> Nest:
        """The part of the parameters that `get_variables` gives."""
        raise NotImplementedError

    def _flat(self, observation: Any) -> Observation:
        return self._spec.stack([observation], [{}])

    def _stack_of_one(self, observation: Any) -> Observation:
        return {name: x[:, None] for name, x in self._flat(observation).items()}


class DQN(_AcmeAgent):
    """DQN. `network` maps a batch of observations to action values.

    The keywords are `DQNConfig`'s.
    """

    def __init__(self, environment_spec: EnvironmentSpec, network: Any, **settings: Any) -> None:
        super().__init__(environment_spec, network, _GivenValues, _config_of(DQNConfig, settings))

    def _own_params(self, params: ParamTree) -> Nest:
        return params["torso"]


class Rainbow(_AcmeAgent):
    """Rainbow. `network` maps a batch of observations to features, and the agent adds the head.

    The keywords are `RainbowConfig`'s.
    """

    def __init__(self, environment_spec: EnvironmentSpec, network: Any, **settings: Any) -> None:
        super().__init__(environment_spec, network, DoubleQ, _config_of(RainbowConfig, settings))

    def _own_params(self, params: ParamTree) -> Nest:
        return {"torso": params["torso"], "head": params["head"]}


class DQNFromConfig(DQN):
    """`DQN`, with its settings in a `DQNConfig`."""

    def __init__(self, environment_spec: EnvironmentSpec, network: Any, config: DQNConfig) -> None:
        if not isinstance(config, DQNConfig) or isinstance(config, RainbowConfig):
            raise InputError(f"DQN needs a DQNConfig, not {type(config).__name__}.")
        super().__init__(environment_spec, network, **_keywords(config, DQNConfig))


class RainbowFromConfig(Rainbow):
    """`Rainbow`, with its settings in a `RainbowConfig`."""

    def __init__(
        self, environment_spec: EnvironmentSpec, network: Any, config: RainbowConfig
    ) -> None:
        if not isinstance(config, RainbowConfig):
            raise InputError(f"Rainbow needs a RainbowConfig, not {type(config).__name__}.")
        super().__init__(environment_spec, network, **_keywords(config, RainbowConfig))


class EnvironmentLoop:
    """A small loop that runs any agent with Acme's `Actor` interface.

    The environment may be dm-env's or Gymnasium's.
    """

    def __init__(self, environment: Any, agent: Any) -> None:
        self._environment = as_dm_env(environment)
        self._agent = agent

    def run_episode(self) -> dict[str, float]:
        """Plays and learns for one episode. Returns `episode_return` and `episode_length`."""
        timestep = self._environment.reset()
        self._agent.observe_first(timestep)
        episode_return, length = 0.0, 0
        while not timestep.last():
            action = self._agent.select_action(timestep.observation)
            timestep = self._environment.step(action)
            self._agent.observe(action, timestep)
            self._agent.update()
            episode_return += float(timestep.reward)
            length += 1
        return {"episode_return": episode_return, "episode_length": length}

    def run(
        self, num_episodes: int | None = None, num_steps: int | None = None
    ) -> list[dict[str, float]]:
        """Runs whole episodes until either count is reached. Returns the result of each."""
        if num_episodes is None and num_steps is None:
            raise InputError("Give num_episodes or num_steps.")
        episodes = math.inf if num_episodes is None else num_episodes
        steps = math.inf if num_steps is None else num_steps
        results: list[dict[str, float]] = []
        while len(results) < episodes and steps > 0:
            results.append(self.run_episode())
            steps -= results[-1]["episode_length"]
        return results


def _config_of(kind: type[_Config], keywords: dict[str, Any]) -> _Config:
    declared = declarations(kind)
    if unknown := keywords.keys() - declared:
        raise unknown_name("setting", min(unknown), declared)
    return kind(**keywords)


def _keywords(config: DQNConfig, kind: type[DQNConfig]) -> dict[str, Any]:
    """The settings that `kind` declares. A user's subclass of it may hold more."""
    return {name: getattr(config, name) for name in declarations(kind)}


def _by_path(nest: Nest) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(nest)}


def _unsaved_support(paths: Iterable[str], config: AgentSettings) -> dict[str, np.ndarray]:
    """The support of a state that holds none, whose ends were -10 and 10 unless they were given."""
    arrays = {}
    for path in paths:
        if path.endswith("['support']['reach']"):
            reach = 10 - max(0, config.v_min or 0, -(config.v_max or 0))
            arrays[path] = np.array(0 if path.startswith(".optimizer") else reach, np.float32)
    return arrays
