"""One side of `gpu_check`: measures the learner on JAX's default device, and prints JSON."""

import argparse
import contextlib
import json
import tempfile
import time
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

import qfleet
from qfleet.actors.blocks import transition_layout
from qfleet.actors.variable_client import on_cpu
from qfleet.agents.assemble import run_algorithm
from qfleet.agents.tables import open_table
from qfleet.envs.spaces import make_spec
from qfleet.learners.learner import Learner
from qfleet.replay.table import Block
from qfleet.settings.layers import new_config

AGENTS = ("dqn", "rainbow")
SIZES = {"128x128, batch 64": (128, 64), "1024x1024, batch 1024": (1024, 1024)}
UPDATES_PER_CALL = 16
ITEMS = 50_000


def learner_on_random_data(agent: str, width: int, batch_size: int) -> Learner:
    settings = {"agent": agent, "hidden_sizes": [width] * 2, "batch_size": batch_size}
    # Uniform replay draws the same batches on every device, whatever the rounding.
    config = new_config(
        None, {"env": "-", "v_min": -9, "v_max": 9, "priority_exponent": 0} | settings
    )
    spec = make_spec(spaces.Box(-9, 9, (8,)), spaces.Discrete(4), {})
    random, numbers = np.random.default_rng(0), np.arange(ITEMS)[:, None]
    fields = {
        "a_tm1": random.integers(4, size=ITEMS),
        "r_t": random.normal(size=ITEMS),
        "discount_t": np.full(ITEMS, 0.9),
    }
    observations = {"observation": random.normal(size=(ITEMS + 1, 8))}
    table = open_table(config, transition_layout(spec, 1))
    table.insert(Block(0, 0, 0, observations, {"s_tm1": numbers, "s_t": numbers + 1}, fields, None))
    return Learner(run_algorithm(config, spec), table, config, UPDATES_PER_CALL * batch_size)


def first_losses(learner: Learner) -> list[float]:
    losses = []
    for _ in range(2):
        learner.step(0)
        learner.finish()
        losses.append(learner.metrics["loss"])
    return losses


def updates_per_second(learner: Learner, seconds: float) -> float:
    started, version = time.perf_counter(), learner.snapshot.version
    while time.perf_counter() - started < seconds:
        learner.step(0)
    learner.finish()
    return (learner.snapshot.version - version) / (time.perf_counter() - started)


def platform_of(params: Any) -> str:
    return str(jax.tree.leaves(params)[0].device.platform)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", action="store_true", help="Also trains CartPole.")
    parser.add_argument("--brief", action="store_true", help="The smallest size only.")
    options = parser.parse_args()
    result: dict[str, Any] = {"speeds": {}, "losses": {}, "scores": {}}
    result |= {"default_platform": jax.default_backend(), "device": jax.devices()[0].device_kind}
    if options.train and result["default_platform"] == "cpu":
        print(json.dumps(result))
        return
    for agent in AGENTS:
        for name, (width, batch_size) in list(SIZES.items())[: 1 if options.brief else None]:
            with contextlib.closing(learner_on_random_data(agent, width, batch_size)) as learner:
                result["losses"].setdefault(agent, first_losses(learner))
                speed = updates_per_second(learner, 0.2 if options.brief else 5)
                result["speeds"][f"{agent}, {name}"] = speed * batch_size
                result["learner_platform"] = platform_of(learner.snapshot.params)
                result["actor_platform"] = platform_of(on_cpu(learner.snapshot.params))
        if options.train:
            with tempfile.TemporaryDirectory() as run_dir:
                run = qfleet.train("cartpole", agent=agent, run_dir=run_dir, progress=False)
                result["scores"][agent] = run.summary["eval_return"]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
