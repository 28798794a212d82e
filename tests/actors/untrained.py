"""Stand-ins for training: random parameters, and an algorithm with no network."""

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.actors.forward import Choice


def random_params(algorithm):
    """Drawn in NumPy, so that nothing is compiled.

    No bias, scale or statistic keeps a value that could hide a slip.
    """
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        if name.startswith(("['normalizer']", "['rewards']")) and "mean" not in name:
            return np.asarray(rng.uniform(0.5, 2, leaf.shape), leaf.dtype)
        scale = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.5
        return np.asarray(rng.normal(0, scale, leaf.shape), leaf.dtype)

    return jax.tree.map_with_path(draw, algorithm.param_shapes())


class Indifferent:
    """Gives every action a value of 0, and is otherwise the algorithm that it is given."""

    def __init__(self, algorithm):
        self._algorithm = algorithm

    def __getattr__(self, name):
        return getattr(self._algorithm, name)

    def choose(self, params, key, observation):
        count = len(next(iter(observation.values())))
        return Choice(jnp.zeros((count, *self.spec.choices)))
