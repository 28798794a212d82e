"""Keeps apart the draws of environments that share a process and its global generators."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from qfleet.seeds import derive_seed


class OwnGenerators:
    """An environment that finds the global generators of NumPy and Python as it left them."""

    def __init__(self, make: Callable[[int], Any], seed: int) -> None:
        self._numpy = np.random.MT19937(derive_seed(seed, "numpy"))
        self._python = random.Random(derive_seed(seed, "python")).getstate()
        self._env = self._call(make, seed)

    def reset(self, seed: int | None = None) -> Any:
        return self._call(self._env.reset, seed=seed)

    def step(self, action: Any) -> Any:
        return self._call(self._env.step, action)

    def close(self) -> None:
        self._env.close()

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        np.random.set_bit_generator(self._numpy)
        random.setstate(self._python)
        result = function(*arguments, **keywords)
        self._python = random.getstate()
        return result
