"""W1 from the parts of Acme's DQN builder.

The ready-made `dqn.DQN` has the same parts, but can neither group updates nor stop logging, and
its actor takes one environment. Here the policy acts for all of W1's at once, each with an adder.
"""

import argparse
import itertools
from collections.abc import Iterator

import dm_env
import gymnasium
import haiku as hk
import jax
import numpy as np
import reverb
import w1_common as w1
from acme import adders, datasets, specs
from acme.agents.jax import dqn
from acme.jax.networks import FeedForwardNetwork
from acme.utils import loggers


def build_dqn(options: argparse.Namespace) -> w1.RunRound:
    """Sets Acme's policy, Reverb table and learner up for W1, in this process."""
    envs = [gymnasium.make(w1.ENV_ID, disable_env_checker=True) for _ in range(w1.NUM_ENVS)]
    spec = specs.EnvironmentSpec(
        observations=specs.Array(envs[0].observation_space.shape, np.float32),
        actions=specs.DiscreteArray(int(envs[0].action_space.n)),
        rewards=specs.Array((), np.float32),
        discounts=specs.BoundedArray((), np.float32, 0.0, 1.0),
    )
    config = dqn.DQNConfig(
        epsilon=w1.EPSILON,
        learning_rate=w1.LEARNING_RATE,
        discount=w1.DISCOUNT,
        n_step=w1.N_STEP,
        target_update_period=w1.TARGET_UPDATE_PERIOD,
        batch_size=w1.BATCH_SIZE,
        min_replay_size=w1.MIN_REPLAY_SIZE,
        max_replay_size=w1.MAX_REPLAY_SIZE,
        samples_per_insert=w1.SAMPLES_PER_INSERT,
        # One thread acts and learns, and holds the ratio, so a limiter could only deadlock it.
        samples_per_insert_tolerance_rate=1e6,
        num_sgd_steps_per_step=options.updates_per_group,
    )
    # By default the loss clips the n-step sum to 1, which the other peers do not.
    loss = dqn.PrioritizedDoubleQLearning(discount=w1.DISCOUNT, max_abs_reward=np.inf)
    builder = dqn.DQNBuilder(config, loss, logger_fn=loggers.NoOpLogger)

    (table,) = builder.make_replay_tables(spec)
    server = reverb.Server([table])
    client = reverb.Client(f"localhost:{server.port}")
    batches = datasets.make_reverb_dataset(
        client.server_address,
        batch_size=w1.BATCH_SIZE * options.updates_per_group,
        num_parallel_calls=1,  # The builder's 12 are no faster, and hold far staler batches.
    )

    network = _make_network(spec)
    learner_key, actor_key = jax.random.split(jax.random.PRNGKey(options.seed))
    learner = builder.make_learner(learner_key, network, batches.as_numpy_iterator(), client)
    policy = dqn.behavior_policy(network)

    @jax.jit
    def act(params: hk.Params, count: int, observations: np.ndarray) -> jax.Array:
        return policy(params, jax.random.fold_in(actor_key, count), observations, w1.EPSILON)

    def step_and_learn() -> Iterator[int]:
        writers = [builder.make_adder(client) for _ in envs]
        observations = np.stack(
            [
                _reset(env, adder, seed=options.seed * len(envs) + index)
                for index, (env, adder) in enumerate(zip(envs, writers, strict=True))
            ]
        )
        steps_per_group = options.updates_per_group * w1.ENV_STEPS_PER_UPDATE
        (params,) = learner.get_variables([""])
        for env_steps in itertools.count(len(envs), len(envs)):
            actions = np.asarray(act(params, env_steps, observations))
            observations = np.stack(list(map(_step, envs, writers, actions)))
            # With a margin for the items that adders still hold, which the learner would wait for.
            if env_steps >= 2 * w1.MIN_REPLAY_SIZE and env_steps % steps_per_group == 0:
                learner.step()
                (params,) = learner.get_variables([""])
            yield env_steps

    steps = step_and_learn()

    def run_round() -> w1.Counts:
        for _ in range(w1.ENV_STEPS_PER_ROUND // len(envs)):
            env_steps = next(steps)
        # Asking through `server` keeps it alive: it stops once nothing refers to it.
        limiter = server.localhost_client().server_info()[table.name].rate_limiter_info
        return w1.Counts(
            env_steps=env_steps,
            learner_steps=int(learner.save().steps),  # Waits for the last update.
            inserts=limiter.insert_stats.completed,
        )

    return run_round


def _make_network(spec: specs.EnvironmentSpec) -> FeedForwardNetwork:
    sizes = [*w1.HIDDEN_SIZES, spec.actions.num_values]
    mlp = hk.without_apply_rng(hk.transform(lambda observations: hk.nets.MLP(sizes)(observations)))
    example = spec.observations.generate_value()[None]
    return FeedForwardNetwork(init=lambda key: mlp.init(key, example), apply=mlp.apply)


def _reset(env: gymnasium.Env, adder: adders.Adder, seed: int | None = None) -> np.ndarray:
    observation, _ = env.reset(seed=seed)
    adder.add_first(dm_env.restart(observation))
    return observation


def _step(env: gymnasium.Env, adder: adders.Adder, action: np.ndarray) -> np.ndarray:
    """Gives the observation to act on next."""
    observation, reward, terminated, truncated, _ = env.step(int(action))
    timestep = dm_env.TimeStep(
        step_type=dm_env.StepType.LAST if terminated or truncated else dm_env.StepType.MID,
        reward=np.float32(reward),
        discount=np.float32(not terminated),
        observation=observation,
    )
    adder.add(action, timestep)
    return _reset(env, adder) if timestep.last() else observation
