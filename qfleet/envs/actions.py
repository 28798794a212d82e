"""An environment's own actions, and the indices that stand for them."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from qfleet.envs.arrays import SpecError, as_batch, nest_of, pick


@dataclasses.dataclass(frozen=True)
class Actions:
    """A discrete space, a nest of them, or a Box cut into bins.

    An action is one index among all combinations or, if `branched`, an index for each dimension.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[float, ...]
    dtype: str
    ends: tuple[float, ...] = ()  # Of a Box. Its bins are evenly spaced from start to end.
    branched: bool = False
    parts: tuple[Any, ...] = ()  # Of a nest: each leaf's path, shape and dtype. `shape` joins them.
    labels: tuple[Any, ...] = ()  # A log's actions as they are spelled, unless they form a range.

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @functools.cached_property
    def exists(self) -> np.ndarray:
        """Has the shape of the values to choose from. Shorter branches are padded with False."""
        if self.branched:
            return np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]
        return np.ones(self.count, bool)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The own action for each index; if branched, a row of own numbers for each branch."""
        if self.labels:
            return np.array(self.labels)
        if self.branched:
            return self._own(np.arange(max(self.sizes))[:, None]).T
        digits = np.stack(np.unravel_index(np.arange(self.count), self.sizes), axis=-1)
        return self._own(digits).reshape(-1, *self.shape)

    def decode(self, indices: Any) -> np.ndarray:
        """The environment's own actions, under the same leading axes."""
        if not self.branched:
            return self.table[indices]
        own = self.table[np.arange(len(self.sizes)), indices]
        return own.reshape((*indices.shape[:-1], *self.shape))

    def for_each_env(self, indices: np.ndarray) -> Any:
        """As `decode`, with Python's own numbers for a space of single numbers."""
        if self.shape:
            own = self.decode(indices)
            return self._each_nested(own) if self.parts else own
        if self.branched or indices.ndim > 1:
            return self.decode(indices).tolist()
        return list(map(self.table.item, indices.tolist()))  # Cheaper than indexing by an array.

    def encode(self, actions: Any) -> np.ndarray:
        """The indices of a batch of own actions. One from a Box goes to its nearest bin."""
        if self.labels:
            own = np.reshape(actions, (len(actions), 1, -1))
            is_same = (own == self.table.reshape(self.count, -1)).all(axis=-1)
            if not is_same.any(axis=1).all():
                raise SpecError("action holds a value outside the action space.")
            return is_same.argmax(axis=1)
        own = as_batch(actions, "action", self.shape).reshape(len(actions), -1)
        places = (own - self.starts) / self._spacing
        digits, slack = places.round(), 0.5 if self.ends else 0
        if not ((abs(places - digits) <= slack) & (digits >= 0) & (digits < self.sizes)).all():
            raise SpecError("action holds a value outside the action space.")
        digits = digits.astype(np.int32)
        return digits if self.branched else np.ravel_multi_index(tuple(digits.T), self.sizes)

    def nested(self, own: np.ndarray) -> Any:
        """Puts what `decode` gives into the environment's Dict or Tuple, if it has one."""
        leaves, start = {}, 0
        for path, shape, dtype in self.parts:
            leaf = own[..., start : (start := start + math.prod(shape))]
            leaf = leaf.reshape((*own.shape[:-1], *shape)).astype(dtype)
            leaves[path] = leaf if leaf.ndim else leaf.item()
        return nest_of(leaves) if leaves else own

    def unnested(self, nest: Any) -> Any:
        """Undoes `nested`, for a batch."""
        if not self.parts or isinstance(nest, np.ndarray | list):
            return nest
        leaves = (as_batch(pick(nest, path, "action"), "action", s) for path, s, _ in self.parts)
        return np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])

    def _each_nested(self, own: np.ndarray) -> Any:
        return self.nested(own) if own.ndim == 1 else list(map(self._each_nested, own))

    @property
    def _spacing(self) -> Any:
        if not self.ends:
            return 1
        return (np.subtract(self.ends, self.starts) / np.subtract(self.sizes, 1)).clip(1e-30)

    def _own(self, digits: np.ndarray) -> np.ndarray:
        own = self.starts + digits * self._spacing
        return (np.minimum(own, self.ends) if self.ends else own).astype(self.dtype)
