"""One run on CartPole, during which processes chosen at random get SIGKILL. Prints JSON.

The kills fall at steps drawn evenly from the budget, so some come while another process is still
starting. A command that is killed is run again, as a scheduler would.
"""

import argparse
import collections
import contextlib
import json
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import qfleet
from benchmarks import curves

STEPS, ACTORS = 200_000, 2
SETTINGS = f"""
    --env benchmarks.slow_env:SlowCartPole --steps {STEPS} --actors {ACTORS}
    --checkpoint-every 2 --max-restarts 100 --progress false
"""
LOSSES = ("rewound_steps", "dropped_transitions", "dropped_blocks")
_RAYS_ROLES = ("learner", "evaluator", "actor")


def commands_for(engine: str, folder: Path, seed: int) -> list[str]:
    """The arguments of each command that the run needs. The first ends when the run does."""
    run = f"{SETTINGS} --seed {seed} --run-dir {folder}/run"
    if engine == "ray":
        return [f"train --resume --launch ray {run}"]
    (folder / "secret").write_text(secrets.token_hex())
    (folder / "secret").chmod(0o600)
    joining = [f"replay --run-dir {folder}/run", "evaluator", *["actor"] * ACTORS]
    nodes = [f"learner {run}", *(f"{role} --learner localhost" for role in joining)]
    return [f"node {node} --secret-file {folder}/secret" for node in nodes]


class Command:
    """A command of qfleet that starts again after SIGKILL."""

    def __init__(self, arguments: str) -> None:
        self._words = arguments.split()
        self._start()

    def has_ended(self) -> bool:
        return self._process.poll() == 0

    def restart_if_killed(self) -> None:
        status = self._process.poll()
        if status == -signal.SIGKILL:
            self._start()
        elif status:
            raise SystemExit(f"qfleet {' '.join(self._words)} ended with status {status}.")

    def victims(self) -> list[tuple[str, psutil.Process]]:
        """The command's own process and those of its roles, each with what it is."""
        found = [("command", psutil.Process(self._process.pid))]
        for process in found[0][1].children(recursive=True):
            with contextlib.suppress(psutil.Error):
                title = "".join(process.cmdline()).lower()
                if self._words[0] == "node":
                    found.append((self._words[1], process))
                found += [(x, process) for x in _RAYS_ROLES if title.startswith(f"ray::{x}")]
        return found

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _start(self) -> None:
        command = [sys.executable, "-m", "qfleet", *self._words]
        self._process = subprocess.Popen(command, stdout=sys.stderr)


def kill_during(run_dir: Path, commands: list[Command], count: int, seed: int) -> dict[str, int]:
    """Waits for the run's end, and gives how many processes of each kind were killed."""
    draw, killed = random.Random(seed), collections.Counter[str]()
    due = sorted(draw.uniform(0, 0.95 * STEPS) for _ in range(count))
    while not commands[0].has_ended():
        for command in commands:
            command.restart_if_killed()
        if due and curves.last_row(run_dir).get("env_steps", 0) > due[0]:
            with contextlib.suppress(psutil.NoSuchProcess):
                kind, process = draw.choice([x for each in commands for x in each.victims()])
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    killed[kind] += 1
                    due.pop(0)
        time.sleep(0.2)
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["ray", "nodes"])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        run_dir = Path(folder, "run")
        commands = [
            stack.enter_context(contextlib.closing(Command(arguments)))
            for arguments in commands_for(options.engine, Path(folder), options.seed)
        ]
        killed = kill_during(run_dir, commands, options.kills, options.seed)
        summary = json.loads((run_dir / "summary.json").read_text())
        played = qfleet.evaluate(run_dir, env="CartPole-v1", episodes=100)
    figures = {name: summary[name] for name in ("env_steps", *LOSSES)}
    print(json.dumps(figures | {"killed": killed, "score": played["mean_return"]}))


if __name__ == "__main__":
    main()
