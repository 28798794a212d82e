import numpy as np
import pytest

from qfleet.envs.arrays import is_finite


@pytest.mark.parametrize("size", [2, 1000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_nan_and_infinity_are_not_finite(size, dtype):
    array = np.full((1, size), np.finfo(dtype).max)
    assert is_finite(array)  # Though their sum overflows.
    for pair in ([0, np.nan], [0, np.inf], [np.inf, -np.inf]):
        array[0, -2:] = pair
        assert not is_finite(array)
