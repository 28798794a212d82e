"""An environment's own actions, and the indices that stand for them."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from qfleet.envs.arrays import MASK, SpecError, as_batch


@dataclasses.dataclass(frozen=True)
class Actions:
    """A Discrete or MultiDiscrete space, or a Box cut into bins.

    An action is one index among all combinations or, if `branched`, an index for each dimension.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[float, ...]
    dtype: str
    ends: tuple[float, ...] = ()  # Of a Box. Its bins are evenly spaced from start to end.
    branched: bool = False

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
            return self.decode(indices)
        if self.branched or indices.ndim > 1:
            return self.decode(indices).tolist()
        return list(map(self.table.item, indices.tolist()))  # Cheaper than indexing by an array.

    def encode(self, actions: Any) -> np.ndarray:
        """The indices of a batch of own actions. One from a Box goes to its nearest bin."""
        own = as_batch(actions, "action", self.shape).reshape(len(actions), -1)
        places = (own - self.starts) / self._spacing
        digits, slack = places.round(), 0.5 if self.ends else 0
        if not ((abs(places - digits) <= slack) & (digits >= 0) & (digits < self.sizes)).all():
            raise SpecError("action holds a value outside the action space.")
        digits = digits.astype(np.int32)
        return digits if self.branched else np.ravel_multi_index(tuple(digits.T), self.sizes)

    def masks(self, values: Any) -> np.ndarray:
        """Checked masks, shaped like `exists`. A tuple holds one mask for each dimension."""
        if np.isscalar(values) or getattr(values, "ndim", 1) == 0:
            raise SpecError(f"{MASK} is a single number, not a mask for each observation.")
        is_per_dimension = isinstance(values[0], tuple) and np.ndim(values[0][0])
        if is_per_dimension and (sizes := tuple(map(len, values[0]))) != self.sizes:
            raise SpecError(f"{MASK} has parts of sizes {sizes}, but the actions {self.sizes}.")
        if self.branched:
            rows = [np.concatenate(parts) for parts in values] if is_per_dimension else values
            masks = np.zeros((len(values), *self.exists.shape), bool)
            masks[:, self.exists] = as_batch(rows, MASK, (sum(self.sizes),)) != 0
            return masks
        if is_per_dimension:
            values = [functools.reduce(np.multiply.outer, parts).ravel() for parts in values]
        elif np.shape(values[0]) == self.sizes:
            values = [np.ravel(mask) for mask in values]
        return as_batch(values, MASK, (self.count,)) != 0

    @property
    def _spacing(self) -> Any:
        if not self.ends:
            return 1
        return (np.subtract(self.ends, self.starts) / np.subtract(self.sizes, 1)).clip(1e-30)

    def _own(self, digits: np.ndarray) -> np.ndarray:
        own = self.starts + digits * self._spacing
        return (np.minimum(own, self.ends) if self.ends else own).astype(self.dtype)
