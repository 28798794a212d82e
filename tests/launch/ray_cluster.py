"""A Ray cluster whose nodes are hosts on a test network."""

import contextlib
import secrets
import tempfile
import threading

import psutil

from tests.network import Network
from tests.support import ROOT, Command, flags

_RAY = ("-m", "ray.scripts.scripts")
_STARTING = threading.Lock()  # A node dies if its agent takes 15 s to start, so they take turns.


class Cluster:
    """Its nodes cannot import the tests, so whatever a run needs must be sent to them."""

    def __init__(self, folder, workers=()):
        self.folder = folder
        self.network = Network(["head", *workers])
        self.address = f"{self.network.address('head')}:6379"
        self.nodes = {}
        self._token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._stack.enter_context(self.network)
        # Ray's socket paths must be short.
        self._scratch = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self._packages = self.folder / "packages"  # This checkout's qfleet, whichever is installed.
        self._packages.mkdir()
        (self._packages / "qfleet").symlink_to(ROOT / "qfleet")
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)

    def start(self, name, **options):
        place = ["--head", "--temp-dir", self._scratch]
        options = {"include_dashboard": False} | options if name == "head" else options
        options |= {"node_ip_address": self.network.address(name), "object_store_memory": 10**8}
        arguments = [*(place if name == "head" else ["--address", self.address]), *flags(**options)]
        start = [*_RAY, "start", "--block", "--disable-usage-stats", *arguments]
        variables = {"PYTHONPATH": str(self._packages), "RAY_health_check_failure_threshold": "15"}
        with _STARTING:
            node = self.nodes[name] = self.run(name, *start, cwd=self._scratch, **variables)
            node.wait_until(lambda: "Ray runtime started" in node.output)

    def run(self, host, *arguments, cwd=None, **environment):
        environment |= self._token | {"PYTHONUNBUFFERED": "1"}
        prefix = self.network.prefix(host)
        command = Command(cwd or self.folder, *arguments, env=environment, prefix=prefix)
        return self._stack.enter_context(command)

    def train(self, **settings):
        arguments = flags(launch="ray", address=self.address, **settings)
        return self.run("head", "-m", "qfleet", "train", *arguments)

    def submit(self, *command, cwd):
        options = ["--address", "http://127.0.0.1:8265", "--working-dir", "."]
        return self.run("head", *_RAY, "job", "submit", *options, "--", *command, cwd=cwd)


def workers_of(command, role):
    """Ray names a worker's process after its class."""
    found = []
    for process in command.descendants():
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith(f"ray::{role}"):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)
