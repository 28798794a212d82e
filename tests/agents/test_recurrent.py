"""The recurrent agent's acting and loss, against independent calculations."""

import itertools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from qfleet.actors.forward import Forward
from qfleet.agents.algorithm import BoundNetwork
from qfleet.agents.assemble import make_algorithm
from qfleet.config.layers import new_config
from qfleet.envs.spaces import make_spec
from qfleet.networks.recurrent import CELLS
from qfleet.replay.items import Sequences, mixed_priority
from tests.agents.fitting import drawn_params

SPEC = make_spec(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), {})
KEY = jax.random.key(0)
BURN_IN, LENGTH, GAMMA, N_STEP = 2, 6, 0.5, 2


def make(memory="lstm", agent="r2d2", spec=SPEC, **settings):
    settings |= {"sequence_length": LENGTH, "burn_in": BURN_IN, "n_step": N_STEP}
    settings |= {"memory": memory, "memory_size": 4, "hidden_sizes": [5], "reward_scale": 1}
    settings |= {"normalize_observations": False, "normalize_rewards": False, "layer_norm": False}
    algorithm = make_algorithm(new_config(None, {"env": "any", "agent": agent} | settings), spec)
    return algorithm, drawn_params(algorithm, 1), drawn_params(algorithm, 2)


def one_sequence(algorithm):
    """Its third step meets a time limit. The fourth place shows where that episode ended."""
    random, places = np.random.default_rng(0), BURN_IN + LENGTH + 1
    s = {
        "observation": random.normal(size=(1, places, 1, 2)).astype("f4"),
        "last_action": np.int32([0, 1, 2, 0, 1, 2, -1, 1, 0]).reshape(1, -1, 1),
        "last_reward": random.normal(size=(1, places, 1)).astype("f4"),
    }
    return Sequences(
        s,
        a_tm1=np.int32([[0, 1, 2, 0, 1, 0]]),
        r_t=np.float32([[1, 2, 4, 99, 8, 16]]),
        discount_t=np.full((1, LENGTH), GAMMA, "f4"),
        ended=np.array([[0, 0, 1, 1, 0, 0]], bool),
        is_valid=np.array([[1, 1, 1, 0, 1, 1]], bool),
        state=random.normal(size=(1, *algorithm.state_shape)).astype("f4"),
    )


def step_by_step(algorithm, params, batch):
    """The values that an actor would see at each place."""
    forward, state, values = Forward(algorithm), batch.state, []
    for place in range(BURN_IN + LENGTH + 1):
        choice = forward(params, {n: x[:, place] for n, x in batch.s.items()} | {"state": state})
        state, values = choice.state, [*values, choice.values[0]]
    return np.array(values, np.float64)


@pytest.mark.parametrize("memory", CELLS)
def test_stepping_one_by_one_equals_unrolling(memory):
    algorithm, params, _ = make(memory, value_rescale=False)
    batch, memory = one_sequence(algorithm), algorithm.agent.agent

    @jax.jit
    def all_at_once(params):
        network = BoundNetwork(algorithm, params, itertools.repeat(None))
        return network.run(memory.network, memory.unroll(network, batch.s, batch.state)[0][0])

    unrolled = all_at_once(params)
    np.testing.assert_allclose(unrolled, step_by_step(algorithm, params, batch), atol=1e-5)


@pytest.mark.parametrize("memory", CELLS)
def test_state_reaches_to_the_end_of_an_episode_and_no_further(memory):
    algorithm, params, _ = make(memory, value_rescale=False)
    batch = one_sequence(algorithm)
    other = batch._replace(state=batch.state + 1)
    same = step_by_step(algorithm, params, batch) == step_by_step(algorithm, params, other)
    assert same.all(axis=1).tolist() == [False] * 6 + [True] * 3


def test_the_loss_is_n_step_double_q_on_rescaled_values_and_the_priority_is_mixed():
    algorithm, params, target_params = make(huber_loss_parameter=1000)
    batch = one_sequence(algorithm)
    online, target = (step_by_step(algorithm, p, batch)[BURN_IN:] for p in (params, target_params))

    def h(x):
        return np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + 0.001 * x

    def v(place):
        return target[place, online[place].argmax()]

    returns = {
        0: 1 + 2 / 2 + v(2) / 4,
        1: 2 + 4 / 2 + v(3) / 4,
        2: 4 + v(3) / 2,  # The time limit.
        4: 8 + 16 / 2 + v(6) / 4,
        5: 16 + v(6) / 2,  # The end of the sequence.
    }
    errors = np.array([abs(h(x) - h(online[t, batch.a_tm1[0, t]])) for t, x in returns.items()])
    loss, priority, _ = jax.jit(algorithm.loss)(params, target_params, batch, KEY, 0)
    np.testing.assert_allclose(loss, (errors**2 / 2).sum() / LENGTH, rtol=1e-3)
    np.testing.assert_allclose(priority, 0.9 * errors.max() + 0.1 * errors.mean(), rtol=1e-3)


def test_priorities_on_paper():
    errors, is_valid = np.array([[1, 5, 0, 0], [2, 2, 2, 2]]), np.array([[1, 1, 1, 0], [1] * 4])
    np.testing.assert_allclose(mixed_priority(errors, is_valid), [0.9 * 5 + 0.1 * 2, 2])


@pytest.mark.parametrize("agent", ["r2d2", "qr-dqn"])
def test_burn_in_and_padding_give_no_gradient(agent):
    algorithm, *_ = make(agent=agent, dueling=agent == "r2d2")
    init = jax.jit(algorithm.init)  # Drawn parameters could leave a step with no live unit.
    params, target_params = init(jax.random.key(1)), init(jax.random.key(2))
    batch = one_sequence(algorithm)

    def loss(shown, state, r_t):
        changed = batch._replace(s=batch.s | {"observation": shown}, state=state, r_t=r_t)
        return algorithm.loss(params, target_params, changed, KEY, 0).loss[0]

    arguments = (batch.s["observation"], batch.state, batch.r_t)
    with_gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))
    usual, (to_shown, to_state) = jax.device_get(with_gradients(*arguments))
    assert to_shown[0].any(axis=(1, 2)).tolist() == [0, 0, 1, 1, 1, 0, 1, 1, 0]
    assert not to_state.any()
    assert with_gradients(*arguments[:2], np.where(batch.is_valid, batch.r_t, -7))[0] == usual
    assert with_gradients(arguments[0], batch.state + 1, batch.r_t)[0] != usual


def test_a_forbidden_action_in_padding_spoils_no_gradient():
    spec = make_spec(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), {"action_mask": np.ones(3)})
    algorithm, params, target_params = make(agent="dqfd", spec=spec)
    batch, mask = one_sequence(algorithm), np.ones((1, 9, 1, 3), bool)
    mask[0, BURN_IN + 3, 0, 0] = False
    batch = batch._replace(s=batch.s | {"action_mask": mask})
    gradient = jax.jit(jax.grad(lambda p: algorithm.loss(p, target_params, batch, KEY, 0).loss[0]))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient(params)))


def unrolled(memory, x, state):
    cell = hk.transform(lambda: CELLS[memory](4)(x, np.zeros(x.shape[:2], bool), state))
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(cell.init, KEY)
    params = jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype("f4"), shapes)
    outputs, _ = jax.jit(cell.apply)(params, None)
    return params["memory"] | {"in": params["memory/input"]}, np.asarray(outputs)


X = np.random.default_rng(0).normal(size=(5, 2, 3)).astype("f4")
STATE = np.random.default_rng(1).normal(size=(2, 8)).astype("f4")


def test_the_lstm_is_haikus():
    p, outputs = unrolled("lstm", X, STATE)
    bias = p["in"]["b"] - np.repeat([0, 0, 1, 0], 4)  # Haiku adds 1 to the forget gate.
    params = {"lstm/linear": {"w": jnp.vstack([p["in"]["w"], p["w"]]), "b": bias}}
    state = hk.LSTMState(STATE[:, :4], STATE[:, 4:])
    theirs = jax.jit(hk.transform(lambda: hk.dynamic_unroll(hk.LSTM(4), X, state)).apply)(
        params, None
    )
    np.testing.assert_allclose(outputs, theirs[0], atol=1e-5)


def test_the_gru_follows_cudnns_equations():
    p, outputs = unrolled("gru", X, h := STATE[:, :4])
    for x, output in zip(X, outputs, strict=True):
        (xr, xz, xn), (hr, hz, hn) = (
            np.hsplit(x @ p["in"]["w"] + p["in"]["b"], 3),
            np.hsplit(h @ p["w"], 3),
        )
        r, z = 1 / (1 + np.exp(-xr - hr)), 1 / (1 + np.exp(-xz - hz))
        h = (1 - z) * np.tanh(xn + r * hn) + z * h
        np.testing.assert_allclose(output, h, atol=1e-5)


def test_the_linear_cell_is_a_sum_of_products():
    p, outputs = unrolled("lru", X, STATE)

    def as_complex(x):
        return np.asarray(x[..., :4]) + 1j * np.asarray(x[..., 4:8])

    projected = np.asarray(X @ p["in"]["w"] + p["in"]["b"])
    keep = 1 / (1 + np.exp(-projected[..., 8:]))
    factors = keep * np.exp(1j * np.asarray(p["turn"]) / np.geomspace(1.5, 200, 4))
    terms = [as_complex(STATE), *as_complex(projected) * np.sqrt(1 - keep**2)]
    last = sum(term * factors[t:].prod(axis=0) for t, term in enumerate(terms))
    np.testing.assert_allclose(as_complex(outputs[-1]), last, atol=1e-3)
