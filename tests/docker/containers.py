"""Runs a compose project's services as Docker would, but on this machine's files and Python.

Each container gets its own host on a network, its own processes and /tmp, and its volumes where
the file mounts them. Nothing is restarted unless a test does it.
"""

import contextlib
import graphlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.docker.tools import DOCKER
from tests.network import Network
from tests.support import ROOT, wait_for

# Arguments: an empty folder, pairs of source and target, `--`, the command.
_START = """
set -e
root=$1; shift
mount -t tmpfs none "$root"
mkdir "$root/proc"
mount -t proc none "$root/proc"
while [ "$1" != -- ]; do
  mkdir -p "$root$2"; mount --rbind "$1" "$root$2"; shift 2
done
shift
mount -t tmpfs none "$root/dev/shm"
# This shell stays, as the init process: when the command ends, so does all that it started.
unshare --root="$root" --wd=/code "$@"
exit $?
"""


class Container:
    def __init__(self, name, service, network, folder):
        self.name, self.service, self._network, self._folder = name, service, network, folder
        self._log = folder / f"{name}.log"
        self._tmp = tempfile.mkdtemp(prefix=f"{name}-", dir=folder)  # It outlives a restart.
        self._process = None

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def status(self):
        """None until it has exited."""
        return self._process and self._process.poll()

    def start(self):
        root = self._folder / "root"
        root.mkdir(exist_ok=True)
        isolated = ["unshare", "--pid", "--kill-child", "sh", "-c", _START, "sh", root]
        command = [*isolated, *self._mounts(), "--", *self.service["command"]]
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*self._network.prefix(self.name), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment(),
            )

    def is_healthy(self):
        assert self.status is None, self.output
        kind, check = self.service["healthcheck"]["test"]
        assert kind == "CMD-SHELL"
        if not (main := self._main()):
            return False
        inside = ["nsenter", f"--target={main.pid}", "--preserve-credentials", "--user", "--net"]
        command = [*inside, "--mount", "--root", "sh", "-c", check]
        return subprocess.run(command, capture_output=True, env=self._environment()).returncode == 0

    def terminate(self):
        """Like Docker, it signals the main process alone."""
        if main := self._main():
            with contextlib.suppress(psutil.NoSuchProcess):
                main.send_signal(signal.SIGTERM)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _main(self):
        if self._process and self.status is None:
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                main = psutil.Process(self._process.pid).children()[0].children()[0]
                return main if main.cwd() == f"{self._folder}/root/code" else None
        return None

    def _mounts(self):
        system = [Path("/", name) for name in ["bin", "dev", "etc", "lib", "lib64", "sys", "usr"]]
        shared = [*filter(Path.exists, system), sys.base_prefix, sys.prefix, ROOT, *_caches()]
        words = [self._tmp, "/tmp", *(word for path in shared for word in (path, path))]
        for volume in self.service["volumes"]:
            source = self._folder / volume["source"]  # A bind mount's is absolute already.
            source.mkdir(exist_ok=True)
            words += [source, volume["target"]]
        return words

    def _environment(self):
        programs = [DOCKER / "bin", Path(sys.executable).parent, "/usr/bin", "/bin"]
        jax = {name: value for name, value in os.environ.items() if name.startswith("JAX_")}
        image = {"PATH": ":".join(map(str, programs)), "HOME": "/tmp", "PYTHONUNBUFFERED": "1"}
        return jax | image | self.service.get("environment", {})


class Project:
    """Named volumes are folders in `folder`, and outlive the project."""

    def __init__(self, config, folder):
        services = config["services"]
        needs = {name: service.get("depends_on", {}) for name, service in services.items()}
        hosts = {
            name: [name, *(f"{name}-{n}" for n in range(1, _replicas(services[name])))]
            for name in graphlib.TopologicalSorter(needs).static_order()
        }
        self._needs = needs
        self._network = Network([host for names in hosts.values() for host in names])
        self.services = {
            name: [Container(host, services[name], self._network, folder) for host in names]
            for name, names in hosts.items()
        }
        self.containers = [container for group in self.services.values() for container in group]

    def __enter__(self):
        self._network.__enter__()
        return self

    def __exit__(self, kind, *_):
        for container in self.containers:
            if kind:
                print(f"== {container.name}: {container.status}\n{container.output[-4000:]}")
            container.kill()
        self._network.__exit__()

    def up(self):
        for name, containers in self.services.items():
            for needed, how in self._needs[name].items():
                if how["condition"] == "service_healthy":
                    for container in self.services[needed]:
                        wait_for(container.is_healthy)
            for container in containers:
                container.start()

    def down(self):
        for containers in reversed(self.services.values()):
            for container in containers:
                container.terminate()
            _wait_for_exit(containers)

    def wait_until(self, condition):
        def check():
            assert all(container.status is None for container in self.containers)
            return condition()

        wait_for(check)

    def finish(self):
        """The exit status of each container."""
        _wait_for_exit(self.containers)
        return {container.name: container.status for container in self.containers}


def _wait_for_exit(containers):
    wait_for(lambda: all(container.status is not None for container in containers))


def _replicas(service):
    return service.get("deploy", {}).get("replicas", 1)


def _caches():
    return filter(None, [os.environ.get("JAX_COMPILATION_CACHE_DIR")])
