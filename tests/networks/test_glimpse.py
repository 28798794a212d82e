import haiku as hk
import jax
import numpy as np
import pytest

from qfleet.networks.torsos import Glimpse

NETWORK = hk.without_apply_rng(hk.transform(lambda x: Glimpse("glimpse")(x)))
FOLLOWS_THE_LAST_CHANNEL = {"glimpse": {"w": np.float32([0, 0, 5])}}


def grid_with_players(*places):
    grid = (np.random.default_rng(0).random((9, 12, 3)) < 0.4).astype(np.float32)
    grid[..., 2] = 0
    for place in places:
        grid[place][2] = 1
    return grid


def window(grid, row, column):
    return np.pad(grid, ((3, 3), (3, 3), (0, 0)))[row : row + 7, column : column + 7]


def glimpse_of(grid):
    return jax.jit(NETWORK.apply)(FOLLOWS_THE_LAST_CHANNEL, grid[None])[0].swapaxes(0, 1)


@pytest.mark.parametrize("place", [(4, 6), (0, 0), (8, 1), (2, 11)])
def test_sharp_attention_cuts_out_the_cells_around_it(place):
    grid = grid_with_players(place)
    np.testing.assert_allclose(glimpse_of(grid), window(grid, *place), atol=1e-6)


def test_two_places_in_a_row_share_the_window():
    grid = grid_with_players((4, 2), (4, 9))
    expected = (window(grid, 4, 2) + window(grid, 4, 9)) / 2
    np.testing.assert_allclose(glimpse_of(grid), expected, atol=1e-6)
