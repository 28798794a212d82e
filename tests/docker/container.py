"""One container on the engine, and the faults that it can be given."""

import contextlib
import json
import subprocess

import psutil

from tests.docker.tools import output_of


class Container:
    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name

    def inspect(self):
        return json.loads(output_of("docker", "inspect", self.name))[0]

    @property
    def status(self):
        """None unless it has exited for good."""
        state = self.inspect()["State"]
        return state["ExitCode"] if state["Status"] == "exited" else None

    @property
    def health(self):
        return self.inspect()["State"]["Health"]["Status"]

    @property
    def fails_its_check(self):
        """Whether the engine's last health check failed. Enough of those make it unhealthy."""
        return self.inspect()["State"]["Health"]["FailingStreak"] > 0

    def passes_its_check(self):
        """Runs its health check now."""
        _, script = self.inspect()["Config"]["Healthcheck"]["Test"]
        return self.succeeds(script)

    @property
    def restarts(self):
        return self.inspect()["RestartCount"]

    def succeeds(self, script):
        """As the container's own user."""
        command = ["docker", "exec", self.name, "sh", "-c", script]
        return subprocess.run(command, capture_output=True).returncode == 0

    def run(self, script):
        return output_of("docker", "exec", self.name, "sh", "-c", script).strip()

    def kill_main_process(self):
        """Not `docker kill`, which counts as a manual stop, after which nothing is restarted."""
        min(self._init().children(), key=psutil.Process.create_time).kill()

    @contextlib.contextmanager
    def frozen(self, choose):
        """Stops the processes that `choose` picks."""
        chosen = []
        for process in self._init().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # A script's `sleep` comes and goes.
                if choose(process):
                    chosen.append(process)
        assert chosen
        for process in chosen:
            process.suspend()
        try:
            yield
        finally:
            for process in chosen:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    @contextlib.contextmanager
    def cut_off(self):
        """Drops its packets in silence. `docker network disconnect` would tell the senders."""
        iptables = ["nsenter", f"--target={self._init().pid}", "--net", "iptables"]
        rules = [["INPUT", "!", "-i", "lo"], ["OUTPUT", "!", "-o", "lo"]]
        for rule in rules:
            output_of(*iptables, "-A", *rule, "-j", "DROP")
        try:
            yield
        finally:
            for rule in rules:
                output_of(*iptables, "-D", *rule, "-j", "DROP")

    def _init(self):
        pid = self.inspect()["State"]["Pid"]
        assert pid, f"{self.name} is not running"
        return psutil.Process(pid)
