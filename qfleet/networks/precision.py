"""Mixed precision: layers multiply in a short type, while parameters and results stay float32."""

import contextlib
from collections.abc import Iterator

import haiku as hk
import jmp

from qfleet.networks.convolutions import Convolution
from qfleet.networks.layers import HiddenDense

# In a head, `hk.Linear` may give the outputs, whose differences eight bits could not hold.
HEAD_LAYERS = (HiddenDense,)
TORSO_LAYERS = (Convolution, hk.Conv1D, hk.Conv2D, hk.Conv3D, hk.Linear)


@contextlib.contextmanager
def computing_in(dtype: str, layers: tuple[type[hk.Module], ...]) -> Iterator[None]:
    """Holds for what this thread traces meanwhile."""
    policy = jmp.get_policy(f"params=float32,compute={dtype},output=float32")
    with contextlib.ExitStack() as stack:
        for layer in layers if dtype != "float32" else ():
            stack.enter_context(hk.mixed_precision.push_policy(layer, policy))
        yield
