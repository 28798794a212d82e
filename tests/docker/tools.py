"""The real tools that judge the files under docker/."""

import functools
import json
import os
import subprocess

import pytest

from tests.support import ROOT

DOCKER = ROOT / "docker"


def output_of(*command, stderr=subprocess.PIPE, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
    done = subprocess.run(list(map(str, command)), text=True, **streams, **options)
    assert done.returncode == 0, (done.stdout + (done.stderr or ""))[-6000:]
    return done.stdout


def tool(name):
    if not (path := _find(name)):
        pytest.skip(f"{name} is missing, and scripts/find-tool could not install it")
    return path


def compose_command(*files):
    options = [f"--file={DOCKER / file}" for file in files]
    return [tool("docker-compose"), f"--env-file={os.devnull}", *options]


def compose_variables(own):
    """Without those by which the user's shell would choose another run."""
    chosen = ("QFLEET_", "COMPOSE_")
    return {name: x for name, x in os.environ.items() if not name.startswith(chosen)} | own


def compose_config(*files, **variables):
    """The files as Compose itself reads them, merged and with the variables filled in."""
    command = [*compose_command(*files), "config", "--format=json"]
    return json.loads(output_of(*command, env=compose_variables(variables)))


@functools.cache
def _find(name):
    command = [ROOT / "scripts/find-tool", name]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip()
