import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from qfleet.config.settings import NetworkSettings
from qfleet.envs.spaces import make_spec
from qfleet.networks import normalizer
from qfleet.networks.dense import streams, trunk
from qfleet.networks.torsos import automatic_torso

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)


def head(actions=3, **settings):
    shape = NetworkSettings(**{"dueling": False, "layer_norm": False} | settings)
    network = hk.transform(lambda x: streams(trunk(x, shape), actions, 1, shape)[..., 0])
    return network, jax.device_get(jax.jit(network.init)(KEY, X))


def spec_of(space):
    return make_spec(space, spaces.Discrete(2), {})


def test_a_dueling_head_agrees_with_numpy():
    network, params = head(hidden_sizes=(8, 4), dueling=True, activation="tanh", layer_norm=True)

    def dense(name, x):
        return x @ params[name]["w"] + params[name]["b"]

    def hidden(name, x):
        y = dense(name, x)
        return np.tanh((y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5))

    shared = hidden("hidden_0", X)
    value, advantage = (dense(s, hidden(f"{s}_hidden", shared)) for s in ("value", "advantage"))
    expected = value + advantage - advantage.mean(1, keepdims=True)
    np.testing.assert_allclose(network.apply(params, None, X), expected, atol=1e-4)


def test_greedy_streams_agree_with_numpy():
    settings = {"dueling": "greedy", "activation": "tanh", "layer_norm": True}
    network, params = head(hidden_sizes=(8, 4), **settings)

    def dense(name, x):
        return x @ params[name]["w"] + params[name]["b"]

    value, advantage = 2 * X, X
    for layer in range(2):
        value = np.tanh(dense(f"value_hidden_{layer}", value))
        y = dense(f"advantage_hidden_{layer}", advantage)
        advantage = np.tanh(
            (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5)
        )
    value, advantage = 4 * dense("value", value), dense("advantage", advantage)
    values = network.apply(params, None, X)
    np.testing.assert_allclose(values.max(axis=1, keepdims=True), value, atol=1e-4)
    np.testing.assert_allclose(np.diff(values), np.diff(advantage), atol=1e-4)


def test_orthogonal_initialisation():
    w = head(hidden_sizes=(4,), orthogonal_init=True)[1]["q_hidden"]["w"]
    np.testing.assert_allclose(w.T @ w, 2 * np.eye(4), atol=1e-5)


@pytest.mark.parametrize(
    ("noise", "rank", "variance"), [("factorised", 1, 2 / np.pi), ("independent", 3, 1)]
)
def test_noise_has_the_structure_and_scale_of_its_kind(noise, rank, variance):
    network, params = head(hidden_sizes=(), noisy=True, noise=noise, sigma_zero=0.3)
    probes = np.vstack([np.eye(6), np.zeros(6)]).astype(np.float32)

    def weight_noise(key):
        change = network.apply(params, key, probes) - network.apply(params, None, probes)
        return (change[:-1] - change[-1]) / (0.3 / np.sqrt(6))

    draws = jax.jit(jax.vmap(weight_noise))(jax.random.split(KEY, 3000))
    assert np.linalg.matrix_rank(draws[0], tol=1e-3) == rank
    assert draws.mean() == pytest.approx(0, abs=0.02)
    assert draws.var() == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize(("side", "layers"), [(8, 1), (40, 3)])
def test_images_give_the_same_features_with_channels_first_or_last(side, layers):
    image = np.random.default_rng(0).integers(0, 256, (2, 2, side, side, 3), np.uint8)
    features = []
    for x in (image, np.moveaxis(image, -1, 2)):
        spec = spec_of(spaces.Box(0, 255, x.shape[2:], np.uint8))
        torso = hk.transform(lambda x, spec=spec: automatic_torso({"observation": x}, spec))
        params = torso.init(KEY, x)
        assert len(params) == layers
        features.append(torso.apply(params, None, x))
    np.testing.assert_allclose(*features, atol=1e-6)
    assert 0 < features[0].max() < 5


def test_discrete_fields_are_one_hot_from_their_start():
    spec = spec_of(spaces.MultiDiscrete([2, 3], start=[5, -1]))
    features = automatic_torso({"observation": jnp.array([[[6, -1]]])}, spec)
    assert features.tolist() == [[0, 1, 1, 0, 0]]


def test_running_statistics_agree_with_numpy():
    data = np.random.default_rng(0).normal([100, -3], [20, 0.001], (300, 2)).astype(np.float32)
    statistics = normalizer.initial_statistics(
        spec_of(spaces.Box(-np.inf, np.inf, (2,))), "variance", False
    )
    for part in np.split(data, [10, 110]):
        statistics = normalizer.update_statistics(statistics, {"observation": part})
    normalized = normalizer.normalize(statistics, {"observation": data})["observation"]
    exact = data.astype(float)
    np.testing.assert_allclose(normalized, (exact - exact.mean(0)) / exact.std(0), atol=2e-3)
