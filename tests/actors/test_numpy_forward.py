"""The forward pass in NumPy, against JAX's own."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from qfleet.actors.forward import Forward
from qfleet.actors.numpy_forward import NumpyForward
from qfleet.agents.assemble import make_algorithm
from qfleet.config.layers import new_config
from qfleet.envs.spaces import make_spec

VECTOR = spaces.Box(-1, 1, (3,))
# Its keys are not in sorted order, and one field is not in floats.
NEST = spaces.Dict([("z", VECTOR), ("a", spaces.Box(0, 9, (3,), np.int32))])


def strided(x):
    ends = jax.lax.slice_in_dim(x, 0, 3, stride=2, axis=1)
    return hk.Linear(4)(jnp.minimum(ends, 0.3) / np.array([2, 3], np.float32))


def random_params(algorithm, random):
    def positive_or_not(path, shape):
        values = random.normal(size=shape.shape).astype(shape.dtype)
        return jnp.asarray(abs(values) if "variance" in str(path) else values)

    return jax.tree.map_with_path(positive_or_not, algorithm.param_shapes())


def random_observation(spec, rows, depth, random):
    return {
        name: random.uniform(0, 3, (rows, depth, *shape)).astype(dtype)
        for name, (dtype, shape) in reversed(spec.arrays().items())
    }


@pytest.mark.parametrize(
    ("space", "rows", "settings", "is_in_numpy"),
    [
        (VECTOR, 1, {}, True),
        (VECTOR, 5, {"dueling": True, "activation": "tanh"}, True),
        (VECTOR, 3, {"normalize_observations": True, "frame_stack": 2}, True),
        (NEST, 2, {}, True),
        (VECTOR, 2, {"torso": strided}, True),
        (VECTOR, 2, {"torso": lambda x: jnp.sin(x)}, False),
        (VECTOR, 2, {"torso": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32)}, False),
        (VECTOR, 2, {"noisy": True}, False),
        (VECTOR, 2, {"agent": "soft-q"}, False),
        (VECTOR, 2, {"hidden_sizes": [512, 512]}, False),
        (spaces.Discrete(3), 2, {}, False),
    ],
)
def test_it_agrees_with_jax_or_leaves_the_work_to_it(
    space, rows, settings, is_in_numpy, monkeypatch
):
    calls, call = [], NumpyForward.__call__
    monkeypatch.setattr(NumpyForward, "__call__", lambda *x: calls.append(x) or call(*x))
    config = new_config(None, {"env": "unused", "hidden_sizes": [8, 8]} | settings)
    spec = make_spec(space, spaces.Discrete(4), {})
    algorithm, random = make_algorithm(config, spec), np.random.default_rng(0)
    ours, theirs = Forward(algorithm, 0, in_numpy=True), Forward(algorithm, 0)
    choices = []
    for _ in range(2):
        params = random_params(algorithm, random)
        for _ in range(2):
            shown = random_observation(spec, rows, config.frame_stack, random)
            choices.append((ours(params, shown), theirs(params, shown)))
    for got, expected in choices:  # At the end, since an actor keeps them for a whole block.
        assert got.values.dtype == np.float32
        np.testing.assert_allclose(got[:2], expected[:2], rtol=1e-4, atol=1e-4)
    assert len(calls) == 4 * is_in_numpy


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.debug.print("{}", x) or x + 1,
        lambda x: x.reshape(4) @ x.reshape(4),
        lambda x: jax.lax.reshape(x, (4,), dimensions=(1, 0)),
        lambda x: jax.lax.dot_general(x, x, (((0,), (0,)), ((), ()))),
        lambda x: (x.astype(jnp.int32) // 2).astype(jnp.float32),
        lambda x: sum([x] * 40),
    ],
)
def test_what_it_would_get_wrong_or_do_slowly_is_refused(function):
    x = np.ones((2, 2), np.float32)
    assert not NumpyForward(jax.make_jaxpr(function)(x), changing=1).is_usable


def test_an_environment_that_traps_underflow_does_not_stop_acting():
    config = new_config(None, {"env": "unused", "torso": lambda x: x * 1e-30})
    algorithm = make_algorithm(config, make_spec(VECTOR, spaces.Discrete(2), {}))
    params = random_params(algorithm, np.random.default_rng(0))
    shown = {"observation": np.full((1, 1, 3), 1e-30, np.float32)}
    with np.errstate(all="raise"):
        values = Forward(algorithm, 0, in_numpy=True)(params, shown).values
    np.testing.assert_allclose(values, algorithm.choose(params, None, shown).values, rtol=1e-4)
