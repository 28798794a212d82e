"""The real tools that judge the files under docker/."""

import functools
import json
import os
import subprocess

import pytest

from tests.support import ROOT

DOCKER = ROOT / "docker"


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def tool(name):
    if not (path := _find(name)):
        pytest.skip(f"{name} is missing, and scripts/find-tool could not install it")
    return path


def compose_config(*files, **variables):
    """The files as Compose itself reads them, merged and with the variables filled in."""
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("QFLEET_")}
    options = [f"--file={DOCKER / file}" for file in files]
    command = [tool("docker-compose"), f"--env-file={os.devnull}", *options]
    return json.loads(output_of(*command, "config", "--format=json", env=inherited | variables))


@functools.cache
def _find(name):
    command = [ROOT / "scripts/find-tool", name]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip()
