"""W1's ceiling: environments stepped in one thread, and qfleet's own updates in another."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import numpy as np

from benchmarks.peers import w1_common as w1
from qfleet.config.layers import new_config
from qfleet.config.presets import PLAIN
from qfleet.learners.devices import Devices, compile_call
from qfleet.learners.learner import first_state
from qfleet.learners.update import Update
from qfleet.replay.items import Transitions
from qfleet.runs.task import Task
from qfleet.system.backends import start_without_async_dispatch

UPDATES, SECONDS = 64, 10
STEPS = UPDATES * w1.ENV_STEPS_PER_UPDATE
SETTINGS = {
    "env": w1.ENV_ID,
    "hidden_sizes": w1.HIDDEN_SIZES,
    "batch_size": w1.BATCH_SIZE,
    "target_update_period": w1.TARGET_UPDATE_PERIOD,
    "max_gradient_norm": None,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    start_without_async_dispatch()
    config = new_config(PLAIN, SETTINGS)
    algorithm, random = Task.of(config).algorithm, np.random.default_rng(seed)
    update, shape = Update(algorithm, config), (UPDATES, w1.BATCH_SIZE)
    state = jax.tree.map(np.array, first_state(update, seed))
    call = compile_call(update, state.params, config.batch_size, Devices(config))
    s_tm1, s_t = ({"observation": random.random((*shape, 1, 4), "f4")} for _ in range(2))
    ones = np.ones(shape, np.float32)
    batches = Transitions(s_tm1, random.integers(2, size=shape, dtype="i4"), ones, 0.9 * ones, s_t)
    inputs = jax.device_put((batches, ones, np.float32([0.4, 1])))
    envs = [gymnasium.make(w1.ENV_ID, disable_env_checker=True) for _ in range(w1.NUM_ENVS)]
    for index, env in enumerate(envs):
        env.reset(seed=w1.NUM_ENVS * seed + index)

    state, steps = call(state, *inputs)[0], 0
    with ThreadPoolExecutor(1) as pool:
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < SECONDS:
            learning = pool.submit(lambda state: jax.block_until_ready(call(state, *inputs)), state)
            time.sleep(0)  # Lets that thread start before this one holds on to the interpreter.
            for actions in random.integers(2, size=(STEPS // w1.NUM_ENVS, w1.NUM_ENVS)).tolist():
                for env, action in zip(envs, actions, strict=True):
                    if any(env.step(action)[2:4]):
                        env.reset()
            state, steps = learning.result()[0], steps + STEPS
    print(json.dumps({"steps_per_second": steps / elapsed}))


if __name__ == "__main__":
    main()
