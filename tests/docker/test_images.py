"""The CPU images, as the compose files build them."""

import pytest

from tests.docker.cluster import NODES, RAY, Cluster, own_code
from tests.docker.tools import output_of
from tests.support import ROOT

pytestmark = [pytest.mark.docker, pytest.mark.full, pytest.mark.timeout(1800)]

PINS = {NODES: "launchpad.txt", RAY: "python-3.11-and-later.txt"}


@pytest.mark.parametrize("file", PINS)
def test_an_image_has_the_pinned_versions_and_runs_qfleet_as_user_1000(file, tmp_path):
    with Cluster(file, "own", **own_code(tmp_path)) as cluster:
        cluster.compose("build")

    def run(script):
        # KubeRay starts its commands through a login shell, which resets PATH.
        shell = ["bash", "--login", "-c", script]
        return output_of("docker", "run", "--rm", "--network=none", cluster.image, *shell)

    assert run("id --user") == "1000\n"
    assert "cartpole" in run("qfleet list")
    pins = {line.split()[0] for line in (ROOT / "constraints" / PINS[file]).open()}
    frozen = run("uv pip freeze").lower().splitlines()
    assert {"jax", "iniconfig"} <= {line.partition("==")[0] for line in frozen}
    pinned_names = {pin.partition("==")[0] for pin in pins}
    assert {line for line in frozen if line.partition("==")[0] in pinned_names} <= pins
