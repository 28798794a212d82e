"""Learning with no run: many updates on one batch that holds every move of a tiny task.

The task shows one of three cues for ever. The cue's action pays, the next is forbidden, and the
third pays nothing. With a discount of a half, those that are allowed are worth 2 and 1 payments.
"""

from typing import NamedTuple

import jax
import numpy as np
from gymnasium import spaces

import qfleet
from qfleet.agents.assemble import agent_class, make_algorithm
from qfleet.agents.registry import takers_of
from qfleet.config.layers import new_config
from qfleet.envs.spaces import make_spec
from qfleet.learners.update import Update
from qfleet.replay.items import Sequences, Steps, Transitions
from qfleet.runs.policy_file import describe_policy
from qfleet.system.tensors import write_tensors
from qfleet.system.xla import jit_for_one_thread

CUES = np.arange(3, dtype=np.int32)
MASKS = (CUES[:, None] + 1) % 3 != CUES
FEW = {"num_quantiles": 8, "target_quantiles": 8, "acting_quantiles": 8, "cosines": 8}

_UPDATES = 600
_SETTINGS = {"env": "unused", "hidden_sizes": (16,), "memory_size": 8, "n_step": 1}
_SETTINGS |= {"learning_rate": 0.03, "target_update_period": 20, "reward_scale": 1}
# The action that pays is taken twice as often, which is all that cloning can learn from.
_CUES = np.tile(CUES, 3)
_ACTIONS = np.concatenate([CUES, CUES, (CUES + 2) % 3])


class Fit(NamedTuple):
    config: object
    algorithm: object
    first: dict
    params: dict

    def policy(self, run_dir, **keywords):
        """Saves the policy, and loads it as a user would."""
        run_dir.mkdir(exist_ok=True)
        about = describe_policy(self.config, self.algorithm.spec)
        write_tensors(run_dir / "policy.safetensors", {"params": self.params}, about)
        return qfleet.load(run_dir, **keywords)


def drawn_params(algorithm, seed):
    """Random parameters, made by NumPy, since the first ones are slow to compile."""
    random = np.random.default_rng(seed)
    shapes = algorithm.param_shapes()
    return jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype(x.dtype), shapes)


def few_quantiles(agent):
    return {name: count for name, count in FEW.items() if agent in takers_of(name)}


def allowed_values(policy):
    """For each cue, the values of the action that pays and of the one that does not."""
    values = np.reshape(policy.q_values(CUES, MASKS), (3, 3))
    return np.stack([values[CUES, CUES], values[CUES, (CUES + 2) % 3]], axis=1)


def algorithm_of(agent, **settings):
    config = new_config(None, _SETTINGS | few_quantiles(agent) | {"agent": agent} | settings)
    branched = agent_class(agent).has_action_branches
    info = {"action_mask": MASKS[0]}
    spec = make_spec(spaces.Discrete(3), spaces.Discrete(3), info, branched=branched)
    return config, make_algorithm(config, spec)


def fit(agent, pays=1, **settings):
    config, algorithm = algorithm_of(agent, **settings)
    update = Update(algorithm, config)
    batches = jax.tree.map(lambda x: x[None], batch_for(algorithm, pays))

    def learn(key):
        first = update.init(key)
        state, prepared = update.begin(first, batches, np.ones((1, len(_CUES))), (1.0, 1.0))

        def step(state, factor):
            slowed = prepared._replace(learning_rate_factor=factor)
            return update.step(state, batches, slowed, 0)[0], None

        state, _ = jax.lax.scan(step, state, np.linspace(1, 0, _UPDATES, dtype=np.float32))
        return first.params, state.params

    with jax.default_prng_impl("unsafe_rbg"):  # It compiles soonest.
        return Fit(config, algorithm, *jax.device_get(jit_for_one_thread(learn)(jax.random.key(0))))


def batch_for(algorithm, pays=1):
    count, arrays = len(_CUES), algorithm.arrays()
    known = {"observation": _CUES, "action_mask": MASKS[_CUES], "last_action": np.full(count, -1)}
    s = {
        name: known.get(name, np.zeros(count)).astype(dtype).reshape(count, 1, *shape)
        for name, (dtype, shape) in arrays.items()
    }
    a_tm1 = _ACTIONS.reshape(count, *algorithm.spec.choices[:-1])
    step = Steps(a_tm1, np.float32(pays * (_ACTIONS == _CUES)), np.full(count, 0.5, "f4"), s)
    steps = jax.tree.map(lambda x: x[:, None], step)
    if not algorithm.learns_from_sequences:
        return Transitions(s, *step, steps if algorithm.agent.steps() else None)
    twice = jax.tree.map(lambda x: np.stack([x, x], axis=1), s)
    ended, state = np.zeros((count, 1), bool), np.zeros((count, *algorithm.state_shape), "f4")
    return Sequences(twice, steps.a_tm1, steps.r_t, steps.discount_t, ended, ~ended, state)
