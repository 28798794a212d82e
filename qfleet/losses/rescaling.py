"""Value rescaling (Pohlen et al., 2018). NumPy arrays stay NumPy arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def value_rescale(x: Any, rescale_eps: float = 1e-3) -> Any:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + eps x, elementwise."""
    return x / (_sqrt(abs(x) + 1) + 1) + rescale_eps * x  # With no sign, its slope at 0 is right.


def value_rescale_inverse(x: Any, rescale_eps: float = 1e-3) -> Any:
    """Undoes `value_rescale`. The usual closed form would lose two digits in float32."""
    c = abs(x) + 1 + rescale_eps
    root = 2 * c / (1 + _sqrt(1 + 4 * rescale_eps * c))  # sqrt(|result| + 1)
    return x / (1 / (root + 1) + rescale_eps)


def rescaled(values: Any, rescale_eps: float | None) -> Any:
    return values if rescale_eps is None else value_rescale(values, rescale_eps)


def unscaled(values: Any, rescale_eps: float | None) -> Any:
    """A mask's minus infinity stays as it is."""
    if rescale_eps is None:
        return values
    return jnp.where(values == -jnp.inf, values, value_rescale_inverse(values, rescale_eps))


def _sqrt(x: Any) -> Any:
    return np.sqrt(x) if isinstance(x, np.ndarray) else jnp.sqrt(x)
