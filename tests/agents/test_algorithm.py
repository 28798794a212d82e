import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from qfleet.actors.acting import NoisyForward, greedy_forward
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import run_algorithm
from qfleet.agents.heads import CategoricalHead, ScalarHead
from qfleet.envs.spaces import make_spec
from qfleet.learners.update import Transitions
from qfleet.networks.network import Network
from qfleet.settings.layers import new_config

SPEC = make_spec(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), {})
SHOWN = {"observation": np.ones((1, 1, 2), np.float32)}
KEY = jax.random.key(0)
ATOMS = np.linspace(0, 100, 101)
HEADS = {
    "scalar": (ScalarHead(huber_delta=1000), lambda values: values[:, None]),
    "categorical": (
        CategoricalHead(0, 100, 101),
        lambda values: -2 * (ATOMS - values[:, None]) ** 2,
    ),
}


def loss_of(head, online, target, double, mask=None, discount=0.5):
    """The loss of the last action, under networks whose values are the same in every state."""
    head, as_outputs = HEADS[head]
    top = Network(None, lambda outputs, key, features: outputs[None])
    algorithm = Algorithm(SPEC, Network(None, lambda *_: None), top, head, double)
    online, target = (
        {"normalizer": {}, "torso": {}, "head": jnp.float32(as_outputs(np.array(values)))}
        for values in (online, target)
    )
    s_t = SHOWN if mask is None else SHOWN | {"action_mask": np.array([[mask]], bool)}
    action = jnp.array([len(online["head"]) - 1])
    batch = Transitions(SHOWN, action, jnp.array([3.0]), jnp.array([discount]), s_t)
    return algorithm.loss(online, target, batch, KEY)


@pytest.mark.parametrize(("double", "next_value"), [(True, 2), (False, 8)])
def test_double_q_lets_the_online_network_choose(double, next_value):
    output = loss_of("scalar", [9, 0, 1], [2, 8, 4], double)
    assert output.priority == pytest.approx(3 + 0.5 * next_value - 1)
    assert output.loss == pytest.approx(output.priority**2 / 2)


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("head", HEADS)
def test_b5_a_masked_action_is_as_good_as_deleted(head, double):
    masked = loss_of(head, [100, 1, 0], [100, 1, 0], double, mask=[0, 1, 1])
    deleted = loss_of(head, [1, 0], [1, 0], double)
    unmasked = loss_of(head, [100, 1, 0], [100, 1, 0], double)
    assert masked.loss == pytest.approx(deleted.loss)
    assert masked.loss < unmasked.loss / 10


@pytest.mark.parametrize("head", HEADS)
def test_b5_an_empty_mask_at_termination_gives_a_finite_loss(head):
    output = loss_of(head, [100, 1, 0], [100, 1, 0], True, mask=[0, 0, 0], discount=0.0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(output))


def test_c51_priority_is_the_kl_so_a_perfect_prediction_has_none():
    output = loss_of("categorical", [20, 0, 23], [20, 0, 0], False, discount=1.0)
    assert output.loss > 0.5
    assert output.priority == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("noise", ["factorised", "independent"])
def test_b4_noise_is_fresh_for_acting_and_for_each_network_and_absent_from_evaluation(noise):
    settings = {"noisy": True, "noise": noise, "hidden_sizes": [8], "double": False}
    config = new_config(None, {"env": "unused"} | settings)
    assert config.epsilon == 0
    algorithm = run_algorithm(config, SPEC)
    params = jax.jit(algorithm.init)(KEY)
    act, evaluate = NoisyForward(algorithm, seed=0), greedy_forward(algorithm)
    assert len({act(params, SHOWN).tobytes() for _ in range(5)}) == 5

    no_sigma = jax.tree.map_with_path(lambda path, x: x * ("sigma" not in str(path)), params)
    np.testing.assert_array_equal(evaluate(params, SHOWN), evaluate(params, SHOWN))
    np.testing.assert_allclose(evaluate(params, SHOWN), act(no_sigma, SHOWN), atol=1e-6)

    # With equal networks and equal noise, the best action's TD error here would be exactly 0.
    shown = {"observation": np.ones((3, 1, 2), np.float32)}
    batch = Transitions(shown, jnp.arange(3), jnp.zeros(3), jnp.ones(3), shown)
    assert algorithm.loss(no_sigma, no_sigma, batch, KEY).priority.min() == 0
    assert algorithm.loss(params, params, batch, KEY).priority.min() > 1e-4
