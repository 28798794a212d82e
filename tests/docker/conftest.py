import functools
import os
import subprocess

import pytest

from tests.support import ROOT


def pytest_runtest_setup(item):
    if item.get_closest_marker("docker") and (lack := _lack_of_docker()):
        is_required = "docker" in os.environ.get("QFLEET_REQUIRE", "")
        (pytest.fail if is_required else pytest.skip)(lack)


@functools.cache
def _lack_of_docker():
    command = [ROOT / "scripts/check-docker"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip()
