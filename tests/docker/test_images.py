"""The CPU images, built from the Dockerfile and trained in."""

import json
import shutil

import pytest

from tests.docker.images import Buildah
from tests.support import ROOT, TINY, flags

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

IMAGES = {
    "ray": ("3.12", "python-3.11-and-later.txt", ["train-or-resume", "/runs/tiny"]),
    "launchpad": ("3.10", "launchpad.txt", ["qfleet", "train", "--run-dir", "/runs/tiny"]),
}


@pytest.fixture
def buildah(tmp_path):
    yield Buildah(tmp_path)
    shutil.rmtree(tmp_path)  # Gigabytes, which pytest would keep.


@pytest.mark.parametrize("target", IMAGES)
def test_an_image_has_the_pinned_versions_and_trains_without_root(buildah, target):
    python, constraints, train = IMAGES[target]
    base = {f"{target.upper()}_BASE": buildah.make_base(python)}
    container = buildah.build(target, PACKAGES="iniconfig", **base)

    assert buildah.run(container, "id", "--user") == "1000"
    pins = {line.split()[0] for line in (ROOT / "constraints" / constraints).open()}
    frozen = buildah.run(container, "uv", "pip", "freeze").lower().splitlines()
    names = {line.partition("==")[0] for line in frozen}
    assert {"jax", "iniconfig"} <= names
    pinned_names = {pin.partition("==")[0] for pin in pins}
    assert {line for line in frozen if line.partition("==")[0] in pinned_names} <= pins

    settings = flags(**TINY, env="CartPole-v1", launch=target, actors=2)
    # KubeRay starts its commands through a login shell, which resets PATH.
    buildah.run(container, "bash", "--login", "-c", 'exec "$@"', "bash", *train, *settings)
    summary = json.loads(buildah.run(container, "cat", "/runs/tiny/summary.json"))
    assert summary["env_steps"] >= TINY["steps"]
    assert summary["learner_steps"] > 0
