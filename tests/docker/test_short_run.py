"""The manual's command, on the engine."""

import pytest

from tests.docker.cluster import NODES, Cluster

# It may have to build the image.
pytestmark = [pytest.mark.docker, pytest.mark.full, pytest.mark.timeout(1500)]


def test_one_command_builds_trains_shows_progress_and_says_how_to_get_the_policy(tmp_path):
    variables = {"QFLEET_ARGS": "cartpole --steps 2000 --eval-episodes 2", "QFLEET_ACTORS": "1"}
    with Cluster(NODES, "short", **variables) as cluster:
        output = cluster.compose("up", "--build")
        assert cluster.finish() == {0}, output
        assert "/2,000 " in output
        assert cluster.fetch_and_play(output, tmp_path) > 0
        assert (tmp_path / "default/summary.json").exists()
