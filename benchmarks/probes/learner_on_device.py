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
from qfleet.actors.forward import Forward
from qfleet.agents.assemble import make_algorithm, make_layout
from qfleet.config.layers import new_config
from qfleet.config.presets import PLAIN
from qfleet.envs.spaces import make_spec
from qfleet.launch.tables import open_table
from qfleet.learners.learner import Learner, ReplayBatches
from qfleet.replay.table import Block
from qfleet.runs.task import Task

AGENTS = ("dqn", "rainbow")
VECTOR, FRAME = spaces.Box(-9, 9, (8,)), spaces.Box(0, 255, (84, 84), np.uint8)
ATARI = {"frame_stack": 4, "hidden_sizes": [512], "learning_rate": 1e-5, "updates_per_call": 4}
SIZES: dict[str, tuple[spaces.Box, dict[str, Any]]] = {
    "128x128, batch 64": (VECTOR, {"batch_size": 64}),
    "Nature CNN, batch 32": (FRAME, ATARI | {"batch_size": 32}),
    "Nature CNN, batch 32, bfloat16": (
        FRAME,
        ATARI | {"batch_size": 32, "compute_dtype": "bfloat16"},
    ),
}
LOOPS = {
    "CartPole, 32 environments": ("cartpole", {}),
    "MinAtar, 1,024 environments": (
        "minatar",
        {"envs_per_actor": 1024, "batch_size": 1024, "steps": 200_000},
    ),
}
ITEMS = 20_000


def learner_on_random_data(agent: str, space: spaces.Box, settings: dict[str, Any]) -> Learner:
    # Uniform replay draws the same batches on every device, whatever the rounding.
    usual = {"env": "-", "v_min": -9, "v_max": 9, "priority_exponent": 0, "updates_per_call": 16}
    config = new_config(PLAIN, usual | {"agent": agent} | settings)
    spec, random = make_spec(space, spaces.Discrete(4), {}), np.random.default_rng(0)
    stacks = np.arange(ITEMS)[:, None] + np.arange(config.frame_stack)
    fields = {
        "a_tm1": random.integers(4, size=ITEMS),
        "r_t": random.normal(size=ITEMS),
        "discount_t": np.full(ITEMS, 0.9),
    }
    shape = (ITEMS + config.frame_stack, *space.shape)
    shown = (
        random.integers(256, size=shape, dtype="u1")
        if space is FRAME
        else random.normal(size=shape)
    )
    algorithm = make_algorithm(config, spec)
    layout = make_layout(algorithm)
    table = open_table(config, layout)
    pointers = {"s_tm1": stacks, "s_t": stacks + 1}
    table.insert(Block(0, 0, 0, {"observation": shown}, pointers, fields, None))
    samples_per_call = config.updates_per_call * config.batch_size
    batches = ReplayBatches(table, layout, config.frame_stack)
    return Learner(algorithm, batches, config, samples_per_call)


def trained(preset: str, **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run_dir:
        return qfleet.train(preset, run_dir=run_dir, progress=False, **settings).summary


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
    parser.add_argument("--brief", action="store_true", help="The smallest sizes only.")
    options = parser.parse_args()
    result: dict[str, Any] = {"speeds": {}, "losses": {}, "scores": {}}
    result |= {"default_platform": jax.default_backend(), "device": jax.devices()[0].device_kind}
    acting = Forward(Task.of(new_config("cartpole", {})).algorithm)
    for agent in AGENTS:
        for name, (space, settings) in list(SIZES.items())[: 2 if options.brief else None]:
            with contextlib.closing(learner_on_random_data(agent, space, settings)) as learner:
                result["losses"][f"{agent}, {name}"] = first_losses(learner)
                speed = updates_per_second(learner, 0.2 if options.brief else 1)
                result["speeds"][f"{agent}, {name}"] = speed * settings["batch_size"]
                result["learner_platform"] = platform_of(learner.snapshot.params)
                result["actor_platform"] = platform_of(acting.place(learner.snapshot.params))
        if options.train:
            result["scores"][agent] = trained("cartpole", agent=agent)["eval_return"]
    for name, (preset, settings) in list(LOOPS.items())[: 1 if options.brief else None]:
        settings = settings | ({"steps": 3000} if options.brief else {})
        try:
            summary = trained(
                preset, launch="compiled", eval_every=0 if settings else 5000, **settings
            )
        except qfleet.InputError as error:  # It lacks the extra.
            result["not_checked"] = f"the compiled loop. {error}"
            break
        speed = summary["steps_per_second"] * summary["samples_per_insert"]
        result["speeds"][f"compiled, {name}"] = speed
        if options.train and preset == "cartpole":
            result["scores"]["the compiled loop"] = summary["eval_return"]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
