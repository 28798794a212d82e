"""Ape-X on Pong on docker/compose.yaml, through the death of an actor and of the learner.

It stops at the first evaluation that reaches the goal. Times are by this process's clock from `up`,
because the run's own goes back with a checkpoint.
"""

import json
import os
import shutil
import subprocess
import time
from typing import Any

import psutil

from benchmarks import curves, harness, plots, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.runs.metrics import read_rows

GOAL, EPISODES, ACTORS = 15, 30, 4
ARGUMENTS = "pong --exploration ladder --steps 1000000 --eval-every 25000"
KILL_AT_STEP = {"actor": 40_000, "learner": 80_000}
PROJECT = "qfleet-pong"
FOLDER = harness.RUNS / "pong-cluster"  # The run's files and the containers' output are kept here.
_SECONDS_BETWEEN_LOOKS = 5


def measure(seed: int) -> Figures:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    _compose(seed, "down", "--volumes", "--timeout=0")
    _compose(seed, "build")
    try:
        started = time.monotonic()
        _compose(seed, "up", "--detach")
        figures = _follow(started)
        _compose(seed, "stop")
        for name in ("policy.safetensors", "config.toml", "metrics.jsonl"):
            _fetch(name)
        play = ["qfleet", "eval", "/runs/default", "--json", "--episodes", str(EPISODES)]
        played = _compose(seed, "run", "--rm", "--no-deps", "--no-TTY", "learner", *play)
    finally:
        (FOLDER / "containers.log").write_text(_compose(seed, "logs", "--timestamps"))
        _compose(seed, "down", "--volumes", "--timeout=0")
    score = json.loads(played.splitlines()[-1])["mean_return"]
    return figures | {"mean_return": score, "versions": _versions()}


def _follow(started: float) -> Figures:
    """Each point is steps, seconds and a return. Those that a restart takes back stay."""
    training, evaluations, kills, seen = [], [], {}, set()
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        has_ended = _state("learner")["Status"] == "exited"
        rows = list(read_rows(FOLDER / "metrics.jsonl")) if _fetch("metrics.jsonl") else []
        seconds = time.monotonic() - started
        new = [row for row in rows if (row["env_steps"], row["wall_seconds"]) not in seen]
        seen |= {(row["env_steps"], row["wall_seconds"]) for row in new}
        if any("episode_return" in row for row in new):
            mean = curves.rolling_returns(FOLDER, EPISODES)[-1][2]
            training.append((rows[-1]["env_steps"], seconds, mean))
        for row in (row for row in new if "eval_return" in row):
            evaluations.append((row["env_steps"], seconds, row["eval_return"]))
            print("step {:,}, {:.0f} s: evaluates at {:+.1f}".format(*evaluations[-1]), flush=True)
        # Only an evaluation that comes after both kills counts.
        has_won = any(row["eval_return"] >= GOAL for row in new if "eval_return" in row)
        if has_ended or (has_won and kills.keys() == KILL_AT_STEP.keys()):
            break
        for service, step in KILL_AT_STEP.items():
            if service not in kills and rows and rows[-1]["env_steps"] >= step:
                _kill_main_process(service)
                kills[service] = seconds
                print(f"step {rows[-1]['env_steps']:,}: killed the {service}", flush=True)
    if has_ended and _state("learner")["ExitCode"]:
        raise SystemExit(f"The learner failed. See {FOLDER / 'containers.log'}.")
    return {
        "reached": evaluations[-1] if has_won else None,
        "training": training[:: 1 + len(training) // 100],
        "evaluations": evaluations,
        "kills": kills,
        "rewound_steps": rows[-1]["rewound_steps"],
    }


def _kill_main_process(service: str) -> None:
    """Not `docker kill`, which counts as a manual stop, after which nothing is restarted."""
    init = psutil.Process(_state(service)["Pid"] or -1)
    min(init.children(), key=psutil.Process.create_time).kill()


def _state(service: str) -> dict[str, Any]:
    return json.loads(_output_of("docker", "inspect", f"{PROJECT}-{service}-1"))[0]["State"]


def _fetch(name: str) -> bool:
    command = ["docker", "cp", f"{PROJECT}-learner-1:/runs/default/{name}", FOLDER]
    return subprocess.run(command, capture_output=True).returncode == 0


def _versions() -> dict[str, str]:
    freeze = ["docker", "run", "--rm", "--network=none", f"{PROJECT}-node", "uv", "pip", "freeze"]
    pins = dict(line.split("==") for line in _output_of(*freeze).splitlines() if "==" in line)
    engine = _output_of("docker", "version", "--format={{.Server.Version}}").strip()
    return {name: pins[name] for name in ("jax", "ale-py", "dm-reverb")} | {"docker": engine}


def _compose(seed: int, *arguments: str) -> str:
    program = _output_of("scripts/find-tool", "docker-compose").strip()
    options = ["--file=docker/compose.yaml", f"--env-file={os.devnull}", f"-p={PROJECT}"]
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("QFLEET_")}
    variables = inherited | {
        "QFLEET_ARGS": f"{ARGUMENTS} --seed {seed}",
        "QFLEET_ACTORS": str(ACTORS),
        "QFLEET_PACKAGES": "ale-py",
    }
    return _output_of(program, *options, *arguments, env=variables)


def _output_of(*command: str, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command, cwd=harness.ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr}")
    return done.stdout


def table(results: Results) -> str:
    names = ("reached", "rewound_steps", "mean_return")
    rows = [
        (
            str(seed),
            f"{reached[1] / 60:.1f} minutes, {reached[0]:,} steps" if reached else "Never",
            f"{rewound:,}",
            f"{score:+.1f}",
        )
        for seed, (reached, rewound, score) in enumerate(
            zip(*(results["pong-cluster"][name] for name in names), strict=True)
        )
    ]
    header = [
        "Seed",
        f"Evaluation reaches +{GOAL}",
        "Steps done again",
        f"Its policy's score over {EPISODES} games",
    ]
    picture = "![Returns against time](benchmarks/pong-cluster.png)"
    return f"{picture}\n\n{tables.markdown(header, rows)}"


def draw(results: Results) -> None:
    figure, [axes] = plots.panels(1, 6, 3.6)
    first = {name: x[0] for name, x in results["pong-cluster"].items() if isinstance(x, list)}
    lines = (
        ("evaluations", "Evaluation", "o"),
        ("training", f"Last {EPISODES} training games, all epsilons", ""),
    )
    for name, label, marker in lines:
        minutes = [seconds / 60 for _, seconds, _ in first[name]]
        axes.plot(minutes, [score for *_, score in first[name]], label=label, marker=marker)
    for service, seconds in first["kills"].items():
        axes.axvline(seconds / 60, color="firebrick", linestyle="--", linewidth=1)
        axes.text(seconds / 60, 0, f"{service} killed", rotation=90, ha="right", color="firebrick")
    axes.axhline(GOAL, color="grey", linestyle=":")
    axes.set(xlabel="Minutes on two cores", ylabel="Return", xlim=0, ylim=(-22, 22))
    axes.set(title=f"Ape-X on Pong, {ACTORS} actor containers")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    plots.save(figure, "pong-cluster")


SUITE = Suite({"pong-cluster": Contender(measure, "pong-cluster")}, 1, table, draw)
