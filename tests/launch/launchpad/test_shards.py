"""Several real Reverb servers as one table."""

import contextlib

import numpy as np
import pytest

from qfleet.launch.launchpad.reverb.client import ShardedTable
from qfleet.launch.launchpad.reverb.server import ReverbTable
from tests.replay.test_tables import LAYOUT, Harness

pytestmark = pytest.mark.launchpad


@pytest.fixture
def shards():
    with contextlib.ExitStack() as stack:
        servers = [ReverbTable(LAYOUT, 100, 0.5) for _ in range(3)]
        for server in servers:
            stack.callback(server.close)
        table = ShardedTable(LAYOUT, [server.address for server in servers], 0.5, 0)
        yield Harness(stack.enter_context(contextlib.closing(table)))


def test_uneven_and_empty_shards_sample_as_one_table_would(shards):
    shards.add([1, 1, 4])
    shards.add([36])
    sample = shards.table.sample(20_000)
    expected = np.array([0.1, 0.1, 0.2, 0.6])
    np.testing.assert_allclose(sample.probabilities, expected[sample.data["name"]])
    np.testing.assert_allclose(np.bincount(sample.data["name"]) / 20_000, expected, atol=0.015)
    assert len(shards.table) == 4


def test_weights_undo_the_bias_even_while_a_shards_total_is_stale(shards):
    for priorities in ([1, 1], [1], [1]):
        shards.add(priorities)
    shards.table.update_priorities(shards.keys(0), np.array([49.0]))
    for expected_share in (0.5 * 7 / 8, 0.7):
        sample = shards.table.sample(40_000)
        names = sample.data["name"]
        assert np.mean(names == 0) == pytest.approx(expected_share, abs=0.015)
        np.testing.assert_allclose(np.bincount(names, 1 / sample.probabilities) / 40_000, 1, 0.08)
