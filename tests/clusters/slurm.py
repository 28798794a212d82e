"""A real Slurm whose nodes are hosts on a test network, which has no route out."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.network import Network
from tests.support import ROOT, flags, wait_for

NODES = ["node1", "node2", "node3"]
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
# Each daemon is below the first process of a namespace, whose death ends all that it has started.
_OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
_CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={state}/munge,cred_expire=10
StateSaveLocation={state}
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/%n.pid
SlurmdSpoolDir={state}/%n
SlurmdParameters=config_overrides
SlurmdTimeout=30
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=2,bf_interval=2,batch_sched_delay=0
ReturnToService=2
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=node[1,3] CPUs=4 RealMemory=16000
NodeName=node2 CPUs=4 RealMemory=16000 Gres=gpu:1
PartitionName=usual Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    """A login host with the controller, and three nodes. The second claims to have a GPU."""

    def __init__(self, folder):
        self.folder, self.network, self._daemons = folder, Network(["login", *NODES], True), {}

    def __enter__(self):
        programs = ("munged", "slurmctld", "slurmd", "sbatch", "ip")
        if os.geteuid() or not all(shutil.which(name, path=_PATH) for name in programs):
            pytest.fail("Slurm needs root, and Debian's slurmctld, slurmd, munge and iproute2.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.network)
            state = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            stack.callback(lambda: [self.lose(name) for name in list(self._daemons)])
            (state / "slurm.conf").write_text(_CONFIG.format(state=state))
            (state / "gres.conf").write_text("NodeName=node2 Name=gpu File=/dev/zero\n")
            (state / "key").write_bytes(secrets.token_bytes(128))
            self._variables = os.environ | {"PATH": _PATH, "PYTHONPATH": str(ROOT)}
            self._variables["SLURM_CONF"] = str(state / "slurm.conf")
            for host in ("login", *NODES):
                assert self.on(host, "ip", "route").split()[:3] == ["10.77.0.0/24", "dev", "eth0"]
                assert "via" not in self.on(host, "ip", "route") + self.on(
                    host, "ip", "-6", "route"
                )
            files = {f"{x}_file": state / x for x in ("key", "pid", "seed")}
            self._start("munge", "login", "munged", "-Ff", *flags(socket=state / "munge", **files))
            wait_for((state / "munge").exists)
            self._start("controller", "login", "slurmctld", "-D")
            self.revive()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)

    def on(self, host, *command):
        words = [*self.network.prefix(host), *map(str, command)]
        options = {"env": self._variables, "cwd": self.folder, "text": True}
        return subprocess.check_output(words, **options).strip()

    def submit(self, options, *preset, **settings):
        """Submits the shipped script as it is, and gives the job's number."""
        script = ROOT / "examples/slurm.sbatch"
        words = ["--parsable", *options.split(), script, *preset, *flags(**settings)]
        return self.on("login", "sbatch", *words)

    def field(self, job, name):
        words = ["--noheader", "--states=all", "--array", f"--jobs={job}", f"--Format={name}"]
        return self.on("login", "squeue", *words).split()

    def finish(self, job, seconds=600):
        """The state in which each of the job's parts ends."""
        ends = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
        wait_for(lambda: set(self.field(job, "State")) <= ends, seconds, pause=1)
        return self.field(job, "State")

    def output(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("slurm-*.out")))

    def processes(self):
        """Those on the nodes, but for Slurm's own."""
        found = []
        for node in self._daemons.keys() & NODES:
            [first] = psutil.Process(self._daemons[node].pid).children()
            for process in first.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if not process.name().startswith("slurm"):
                        process.command = " ".join(process.cmdline())
                        process.node = node
                        found.append(process)
        return found

    def lose(self, name):
        """Ends every process of a node at once, as a power cut does."""
        with self._daemons.pop(name) as daemon:
            daemon.kill()

    def revive(self):
        """Starts any node that is down, and waits until all are idle."""
        for node in set(NODES) - self._daemons.keys():
            self._start(node, node, "slurmd", "-D")
        states = ("sinfo", "--noheader", "--format=%t")
        wait_for(lambda: self.on("login", *states).split() == ["idle"], pause=1)

    def _start(self, name, host, *command):
        words = [*self.network.prefix(host), *_OWN_PROCESSES, "bash", "-c", '"$@" & wait', "init"]
        with (self.folder / f"{name}.log").open("a") as log:
            self._daemons[name] = subprocess.Popen(
                [*words, *map(str, command)], env=self._variables, stdout=log, stderr=log
            )
