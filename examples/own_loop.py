"""A local agent with a network of your own, in a loop that you control."""

import statistics

import gymnasium
import haiku as hk
import jax

import qfleet


def network(observations: jax.Array) -> jax.Array:
    return hk.nets.MLP([64, 64, 2])(observations)


env = gymnasium.make("CartPole-v1")
env.reset(seed=0)
spec = qfleet.make_environment_spec(env)
agent = qfleet.agents.DQN(spec, network, batch_size=64)
episodes = qfleet.EnvironmentLoop(env, agent).run(num_steps=10_000)
agent.close()
print(f"Mean of the last 5 returns: {statistics.fmean(e['episode_return'] for e in episodes[-5:])}")
