"""What many tests share: small runs, their files, and the command as a process."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.numpy

import qfleet
from qfleet.agents.assemble import make_algorithm, make_layout
from qfleet.config.layers import new_config

ROOT = Path(__file__).parent.parent
PATIENCE = 240  # Seconds. Only a hang should ever reach it.

TINY = {
    "steps": 600,
    "envs_per_actor": 4,
    "min_replay_size": 100,
    "batch_size": 16,
    "samples_per_insert": 2,
    "hidden_sizes": (16,),
    "eval_every": 0,
    "eval_episodes": 2,
    "progress": False,
}

LOCAL = pytest.param({}, id="local-embedded")
REVERB = pytest.param({"replay": "reverb"}, id="local-reverb", marks=pytest.mark.launchpad)
LAUNCHPAD = pytest.param({"launch": "launchpad"}, id="launchpad", marks=pytest.mark.launchpad)
RAY = pytest.param({"launch": "ray"}, id="ray", marks=pytest.mark.ray)
PAIRINGS = [LOCAL, REVERB, LAUNCHPAD, RAY]
TABLES = ["embedded", pytest.param("reverb", marks=pytest.mark.launchpad)]


def in_full_only(param):
    param = param if hasattr(param, "marks") else pytest.param(param)
    return pytest.param(*param.values, id=param.id, marks=[*param.marks, pytest.mark.full])


def toy(name):
    return f"tests.toy_envs:{name}"


def train_tiny(run_dir, env="CartPole-v1", **settings):
    return qfleet.train(**TINY | {"env": env, "run_dir": run_dir} | settings)


def rows_of(run_dir):
    path = Path(run_dir) / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def summary_of(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def is_learning(run_dir):
    return any(row["learner_steps"] for row in rows_of(run_dir))


def checkpoints_of(run_dir):
    return sorted(Path(run_dir).glob("checkpoints/learner-*.safetensors"))


def last_state(run_dir):
    return safetensors.numpy.load_file(checkpoints_of(run_dir)[-1])


def same_arrays(first, second):
    return first.keys() == second.keys() and all(
        first[name].tobytes() == second[name].tobytes() for name in first
    )


def flags(**settings):
    words = []
    for name, value in settings.items():
        if isinstance(value, dict):
            value = tuple(f"{key}={item}" for key, item in value.items())
        values = value if isinstance(value, tuple) else (value,)
        words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return words


class Command:
    """Python in a process and session of its own, with its output in a file.

    `prefix` is a command that runs it, as on another host.
    """

    def __init__(self, folder, *arguments, env=None, prefix=()):
        self._log = Path(folder) / f"output-{time.monotonic_ns()}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
                start_new_session=True,
            )
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(f"== {self.process.args[-12:]}\n{self.output[-3000:]}")
        self.kill()

    def kill(self):
        self.descendants()
        self.process.kill()
        self.process.wait()
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        return self._seen

    def survivors(self):
        return [process for process in self._seen if _is_alive(process)]

    def wait_until(self, condition):
        def check():
            has_ended = self.process.poll() is not None
            assert condition() or not has_ended, self.output
            return condition()

        wait_for(check)
        self.descendants()

    def finish(self):
        wait_for(lambda: (self.descendants(), self.process.poll())[1] is not None)
        return self.process.returncode


def qfleet_command(folder, *arguments, **settings):
    return Command(folder, "-m", "qfleet", *arguments, *flags(**settings))


def wait_for(condition, seconds=PATIENCE, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def layout_of(spec, **settings):
    return make_layout(make_algorithm(new_config(None, {"env": "unused"} | settings), spec))
