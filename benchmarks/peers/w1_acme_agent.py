"""W1 from the parts of Acme's DQN builder.

The ready-made `dqn.DQN` has the same parts, but can neither group updates nor stop logging.
"""

import argparse
from collections.abc import Iterator

import dm_env
import gymnasium
import haiku as hk
import jax
import numpy as np
import reverb
import w1_common as w1
from acme import datasets, specs
from acme.agents.agent import Agent
from acme.agents.jax import dqn
from acme.jax.networks import FeedForwardNetwork
from acme.utils import loggers


def build_dqn(options: argparse.Namespace) -> w1.RunRound:
    """Sets Acme's actor, Reverb table and learner up for W1, in this process."""
    env = gymnasium.make(w1.ENV_ID, disable_env_checker=True)
    env.reset(seed=options.seed)
    spec = specs.EnvironmentSpec(
        observations=specs.Array(env.observation_space.shape, np.float32),
        actions=specs.DiscreteArray(int(env.action_space.n)),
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
        # `Agent` holds the ratio. One thread acts and learns, so a limiter could only deadlock it.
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
    actor = builder.make_actor(actor_key, policy, builder.make_adder(client), learner)
    agent = Agent(
        actor,
        learner,
        min_observations=w1.MIN_REPLAY_SIZE,
        observations_per_step=options.updates_per_group * w1.ENV_STEPS_PER_UPDATE,
    )
    steps = _step_forever(env, agent)

    def run_round() -> w1.Counts:
        for _ in range(w1.ENV_STEPS_PER_ROUND):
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


def _step_forever(env: gymnasium.Env, agent: Agent) -> Iterator[int]:
    """Yields the step count after each step; Acme's own loop pauses only between episodes."""
    env_steps = 0
    while True:
        timestep = dm_env.restart(env.reset()[0])
        agent.observe_first(timestep)
        while not timestep.last():
            action = agent.select_action(timestep.observation)
            observation, reward, terminated, truncated, _ = env.step(int(action))
            timestep = dm_env.TimeStep(
                step_type=dm_env.StepType.LAST if terminated or truncated else dm_env.StepType.MID,
                reward=np.float32(reward),
                discount=np.float32(not terminated),
                observation=observation,
            )
            agent.observe(action, timestep)
            agent.update()
            env_steps += 1
            yield env_steps
