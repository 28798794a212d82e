import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from qfleet.actors.forward import Forward
from qfleet.agents.assemble import make_algorithm
from qfleet.agents.base import Agent
from qfleet.agents.wrappers import AgentWrapper
from qfleet.config.layers import new_config
from qfleet.config.settings import Config
from qfleet.envs.spaces import make_spec
from qfleet.replay.items import Transitions
from qfleet.runs.task import Task

SPEC = make_spec(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), {})
SHOWN = {"observation": np.ones((1, 1, 2), np.float32)}
KEY = jax.random.key(0)


@pytest.mark.parametrize("noise", ["factorised", "independent"])
def test_noise_is_fresh_for_acting_and_for_each_network_and_absent_from_evaluation(noise):
    settings = {"noisy": True, "noise": noise, "hidden_sizes": [8], "double": False}
    settings |= {"normalize_observations": False}
    config = new_config(None, {"env": "unused"} | settings)
    algorithm = make_algorithm(config, SPEC)
    params = jax.jit(algorithm.init)(KEY)
    act, evaluate = Forward(algorithm, seed=0), Forward(algorithm)
    assert len({act(params, SHOWN).scores.tobytes() for _ in range(5)}) == 5

    no_sigma = jax.tree.map_with_path(lambda path, x: x * ("sigma" not in str(path)), params)
    np.testing.assert_array_equal(evaluate(params, SHOWN).scores, evaluate(params, SHOWN).scores)
    np.testing.assert_allclose(
        evaluate(params, SHOWN).scores, act(no_sigma, SHOWN).scores, atol=1e-6
    )

    # With equal networks and equal noise, the best action's TD error here would be exactly 0.
    shown = {"observation": np.ones((3, 1, 2), np.float32)}
    batch = Transitions(shown, jnp.arange(3), jnp.zeros(3), jnp.ones(3), shown)
    loss = jax.jit(algorithm.loss)
    assert loss(no_sigma, no_sigma, batch, KEY, 0).priority.min() == 0
    assert loss(params, params, batch, KEY, 0).priority.min() > 1e-4


def test_an_own_torso_may_give_booleans():
    task = Task.of(Config(env="FrozenLake-v1", torso=lambda x: x[:, None] == np.arange(16)))
    params = jax.jit(task.algorithm.init)(KEY)
    values = task.algorithm.choose(params, None, {"observation": np.arange(16)[:, None]}).values
    assert len(np.unique(values[:, 0])) == 16


def test_a_wrapper_passes_on_every_hook():
    helpers = {"td_options", "layers", "bootstrap", "double_q_error"}
    through_others = {"scores", "loss_at_step"}  # `scores_at` and `loss` call them inside.
    hooks = {
        name
        for name, x in vars(Agent).items()
        if not name.startswith("_") and (callable(x) or isinstance(x, property))
    }
    assert hooks - helpers - through_others <= vars(AgentWrapper).keys()
