import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qfleet.errors import InputError
from qfleet.networks.torsos import Convolution, _pooled_to, convolve, spectral_norm

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("kernel", "stride", "by_patches"), [(8, 4, False), (4, 2, True), (5, 5, True), (3, 1, True)]
)
def test_a_convolution_starts_and_computes_as_haikus_does(kernel, stride, by_patches):
    x = RANDOM.normal(size=(2, 19, 23, 3)).astype(np.float32)
    layers = (
        lambda x: Convolution(5, kernel, stride, "layer", by_patches=by_patches)(x),
        lambda x: hk.Conv2D(5, kernel, stride, padding="VALID", name="layer")(x),
    )
    ours, theirs = (
        jax.jit(n.apply)(jax.jit(n.init)(KEY, x), None, x) for n in map(hk.transform, layers)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "shape", "features", "weights"),
    [
        ("nature", (84, 84, 4), (7, 7, 64), 8224 + 32_832 + 36_928),
        ("data-efficient", (84, 84, 4), (3, 3, 64), 3232 + 51_264),
        ("minatar", (10, 10, 4), (8, 8, 16), 592),
        ("impala", (84, 84, 4), (11, 11, 32), 592 + 4 * 2320 + 4640 + 9 * 9248),
        ("impala-btr", (84, 84, 4), (6, 6, 64), 1184 + 4 * 9248 + 18_496 + 9 * 36_928),
    ],
)
def test_each_torso_has_the_size_of_its_paper(kind, shape, features, weights):
    network, x = hk.transform(lambda x: convolve(x, kind, "image")), np.zeros((1, *shape), "f4")
    params = jax.eval_shape(network.init, KEY, x)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == weights
    assert jax.eval_shape(network.apply, params, None, x).shape == (1, *features)


def test_an_image_that_is_too_small_is_refused():
    with pytest.raises(InputError, match="36x36 or more, not 35x84"):
        convolve(np.zeros((1, 35, 84, 4)), "nature", "image")


def test_the_spectral_norm_and_its_gradient_agree_with_a_decomposition():
    matrix = RANDOM.normal(size=(576, 64)).astype(np.float32)
    norm = jax.jit(jax.value_and_grad(spectral_norm))
    assert norm(matrix)[0] == pytest.approx(np.linalg.norm(matrix, 2), rel=0.005)
    matrix[:, 0] *= 2  # Sets the first singular vector well apart from the second.
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    np.testing.assert_allclose(norm(matrix)[1], np.outer(left[:, 0], right[0]), atol=1e-5)


def test_a_normalised_convolution_ignores_the_scale_of_its_weights():
    x = RANDOM.normal(size=(1, 5, 5, 2)).astype(np.float32)
    network = hk.transform(lambda x: Convolution(4, 3, 1, "layer", spectral_norm=True)(x))
    params, apply = jax.jit(network.init)(KEY, x), jax.jit(network.apply)
    larger = jax.tree.map(lambda w: 1000 * w, params)
    np.testing.assert_allclose(apply(larger, None, x), apply(params, None, x), atol=1e-5)


def test_adaptive_pooling_of_eleven_to_six():
    x = jnp.arange(121.0).reshape(1, 11, 11, 1)
    lasts, firsts = np.array([1, 3, 5, 7, 9, 10]), np.array([0, 1, 3, 5, 7, 9])
    pool = jax.jit(lambda x: _pooled_to(x, 6)[0, ..., 0])
    np.testing.assert_array_equal(pool(x), 11 * lasts[:, None] + lasts)
    np.testing.assert_array_equal(-pool(-x), 11 * firsts[:, None] + firsts)
