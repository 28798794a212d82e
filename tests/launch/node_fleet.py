"""The node commands of one run, each on a host of a test network."""

import contextlib
import time

import psutil

from tests.launch.faults import PARTITION_SECONDS
from tests.network import Network
from tests.support import Command, flags, is_learning, wait_for

HOSTS = ["learner", "replay", "evaluator", "actor-0", "actor-1"]


class Fleet:
    """A host's role is its name, less any number. The hosts share a secret."""

    def __init__(self, folder, hosts):
        self._secret = {"secret_file": folder / "secret"}
        self.network = Network(hosts)
        self.nodes = {}
        self._folder = folder
        self._arguments = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._stack.enter_context(self.network)
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)

    def start(self, host, *arguments, **settings):
        role = host.partition("-")[0]
        settings = self._secret | settings
        settings |= {} if role == "learner" else {"learner": "learner"}
        self._arguments[host] = ["-m", "qfleet", "node", role, *arguments, *flags(**settings)]
        return self._launch(host)

    def start_all(self, run_dir, *preset, **settings):
        """Starts a node on each of `HOSTS`, and waits until the run learns."""
        self.start("learner", *preset, run_dir=run_dir, **settings)
        self.start("replay", run_dir=run_dir)
        for host in HOSTS[2:]:
            self.start(host)
        self.wait_until(lambda: is_learning(run_dir))

    def partition(self, host):
        self.network.cut(host)
        time.sleep(PARTITION_SECONDS)
        self.network.heal(host)

    def kill_worker(self, host):
        """The node's first process lives, and must start another."""
        first = psutil.Process(self.nodes[host].process.pid)
        self.wait_until(first.children)
        for worker in first.children():
            worker.kill()

    def replace(self, host):
        """Kills the whole command and runs it again, as a container's engine would."""
        self.nodes[host].kill()
        self._launch(host)

    def wait_until(self, condition):
        def check():
            assert all(node.process.poll() is None for node in self.nodes.values())
            return condition()

        wait_for(check)

    def finish(self):
        return {node.finish() for node in self.nodes.values()}

    def _launch(self, host):
        command = Command(self._folder, *self._arguments[host], prefix=self.network.prefix(host))
        self.nodes[host] = self._stack.enter_context(command)
        return command
