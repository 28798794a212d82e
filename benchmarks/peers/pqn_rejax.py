"""Rejax's PQN on gymnax's CartPole: its speed, or when it first averages 475. Prints JSON."""

import argparse
import json
import time
from importlib.metadata import version
from typing import Any

import jax
from rejax import PQN
from rejax.evaluate import evaluate

ENVS, ROLLOUT, EPOCHS, GOAL, EPISODES, PERIOD = 128, 32, 2, 475, 16, 32_768


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "solve"])
    parser.add_argument("settings", nargs="*", metavar="name=JSON")
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    settings = {k: json.loads(x) for k, x in (each.split("=") for each in options.settings)}
    agent = PQN.create(
        env="CartPole-v1", num_envs=ENVS, num_steps=ROLLOUT, num_epochs=EPOCHS, **settings
    )

    @jax.jit
    def train(state: Any) -> Any:
        iterations = PERIOD // (ENVS * ROLLOUT)
        return jax.lax.fori_loop(0, iterations, lambda _, x: agent.train_iteration(x), state)

    @jax.jit
    def score(state: Any) -> Any:
        def act(observation: Any, key: Any) -> Any:  # Its own would still explore a little.
            if agent.normalize_observations:
                observation = agent.normalize_obs(state.obs_rms_state, observation)
            return agent.agent.apply(state.q_ts.params, observation[None]).argmax()

        return evaluate(act, state.rng, agent.env, agent.env_params, EPISODES, 500)[1].mean()

    # A Python number in the state would have `train` compiled twice.
    state = jax.jit(agent.init_state)(jax.random.PRNGKey(options.seed))
    state = jax.device_get(state)
    moments = jax.tree.map(lambda x: x.astype("float32"), state.rew_rms_state)
    state = jax.device_put(state.replace(rew_rms_state=moments))
    state, started = jax.block_until_ready(train(state)), time.perf_counter()
    figures: dict[str, Any] = {"solved_at": None, "steps": None}
    for steps in range(2 * PERIOD, agent.total_timesteps + 1, PERIOD):
        if options.measure == "solve" and score(state) >= GOAL:
            figures = {"solved_at": time.time(), "steps": steps - PERIOD}
            break
        state = train(state)
    if options.measure == "speed":
        jax.block_until_ready(state)
        figures = {"steps_per_second": (steps - PERIOD) / (time.perf_counter() - started)}
    print(json.dumps(figures | {"versions": {name: version(name) for name in ("rejax", "jax")}}))


if __name__ == "__main__":
    main()
