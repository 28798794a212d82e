"""A shipped compose file on the engine, driven by the commands that the docs give."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.docker.container import Container
from tests.docker.isolation import require_no_way_out
from tests.docker.tools import DOCKER, compose_command, compose_variables, output_of, tool
from tests.support import PATIENCE, ROOT, TINY, flags, rows_of

NODES, RAY = "compose.yaml", "compose.ray.yaml"


class Cluster:
    """Its containers, network and volumes go when it is left. Its image stays, as a cache."""

    def __init__(self, file, name, **variables):
        self.is_ray, self._file = file == RAY, file
        # The same for each run in a checkout, so that it can clear what a killed test left.
        checkout = hashlib.sha256(bytes(ROOT)).hexdigest()[:6]
        self.project = f"qfleet-test-{checkout}-{name}" + "-ray" * self.is_ray
        self.image = f"{self.project}-node"
        self.variables = {"QFLEET_ACTORS": "2", "LAUNCHPAD_BASE": _base("3.10")} | variables
        if self.is_ray:
            self.variables["RAY_BASE"] = _base("3.12")

    def __enter__(self):
        self._remove()
        return self

    def __exit__(self, *_):
        self._remove()

    def compose(self, *arguments):
        command = [*compose_command(self._file), f"--project-name={self.project}", *arguments]
        return output_of(*command, env=compose_variables(self.variables), stderr=subprocess.STDOUT)

    def create(self):
        """Makes the containers, and checks where Ray would run before it does."""
        self.compose("create")
        if self.is_ray:
            network = f"{self.project}_default"
            for container in self.containers():
                assert container.inspect()["NetworkSettings"]["Networks"].keys() == {network}
            require_no_way_out(network, self.variables["RAY_BASE"])

    def up(self):
        self.create()
        self.compose("up", "--detach")

    def containers(self, service=None):
        labels = [f"project={self.project}", *([f"service={service}"] if service else [])]
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        names = output_of("docker", "ps", "--all", "--format={{.Names}}", *filters).split()
        return [Container(name) for name in sorted(names)]

    @property
    def learner(self):
        return self.containers("job" if self.is_ray else "learner")[0]

    @property
    def run_dir(self):
        volume = ["docker", "volume", "inspect", "--format={{.Mountpoint}}", f"{self.project}_runs"]
        return Path(output_of(*volume).strip(), "default")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (answer := condition()):
            assert time.monotonic() < deadline, f"gave up waiting\n{self.last_lines()}"
            time.sleep(0.5)  # Each look starts processes, which compete with the containers.
        return answer

    def wait_until_healthy(self):
        for container in self.containers():
            self.wait_until(lambda container=container: container.health == "healthy")

    def wait_for_learning(self, metric="loss"):
        """For new rows with updates and steps. A restart may first take old rows away."""
        run_dir = self.run_dir
        old = {row["wall_seconds"] for row in rows_of(run_dir)}

        def has_advanced():
            rows = [x for x in rows_of(run_dir) if metric in x and x["wall_seconds"] not in old]
            return len({row["learner_steps"] for row in rows}) > 1

        self.wait_until(has_advanced)

    def finish(self):
        """The exit statuses that the containers end with."""
        containers = self.containers()
        self.wait_until(lambda: all(container.status is not None for container in containers))
        return {container.status for container in containers}

    def fetch_and_play(self, output, folder, code=None):
        """Follows the advice at the end of `output`, and gives the policy's mean return."""
        fetch = re.findall(r"docker compose (-p .*)", output)[-1].split()
        play = re.findall(r"qfleet eval .*", output)[-1].split()
        output_of(tool("docker-compose"), *fetch, cwd=folder)
        variables = compose_variables({"PYTHONPATH": f"{ROOT}:{code or folder}"})
        played = output_of(sys.executable, "-m", *play, "--json", cwd=folder, env=variables)
        return json.loads(played)["mean_return"]

    def last_lines(self):
        return self.compose("ps", "--all") + self.compose("logs", "--timestamps", "--tail=25")

    def _remove(self):
        self.compose("down", "--volumes", "--remove-orphans", "--timeout=0")


def own_code(folder):
    """The variables that mount a user's package, and install the one that it imports."""
    code = shutil.copytree(Path(__file__).parent / "code", folder / "code")
    output_of("chmod", "-R", "a+rX", code)
    return {"QFLEET_CODE": str(code), "QFLEET_PACKAGES": "iniconfig"}


def own_arguments(**settings):
    levers = {"env": "simulator:Levers", "discount": 0.0, "learning_rate": 0.01, "progress": True}
    return shlex.join(flags(**TINY | levers | settings))


def _base(version):
    return output_of(DOCKER / "make-base", version).strip()
