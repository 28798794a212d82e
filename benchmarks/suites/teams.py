"""A team that shares a network and a reward, beside random play, on MPE's simple_spread."""

import statistics
from functools import partial

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

EPISODES = 200
SETTINGS = f"""
    {harness.PLAIN} --epsilon-decay-steps 12000
    --env mpe2.simple_spread_v4:parallel_env --env-kwargs local_ratio=0.0
    --steps 60000 --discount 0.9 --samples-per-insert 8 --eval-every 0
"""
RAINBOW = "--dueling --epsilon 0 --v-min -40 --v-max 0 --num-atoms 31 --hidden-sizes 64 64"
AGENTS = {"dqn": "", "rainbow": RAINBOW}


def random_return(seed: int) -> float:
    from mpe2 import simple_spread_v4

    env, total = simple_spread_v4.parallel_env(local_ratio=0.0), 0.0
    env.reset(seed=seed)
    for number, agent in enumerate(env.agents):
        env.action_space(agent).seed(10 * seed + number)
    while env.agents:
        rewards = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1]
        total += statistics.fmean(rewards.values())
    return total


def measure(agent: str, seed: int) -> Figures:
    if agent in AGENTS:
        run_dir = harness.RUNS / f"team-{agent}"
        arguments = f"{SETTINGS} --agent {agent} {AGENTS[agent]} --seed {seed}"
        harness.train(harness.PYTHON, arguments, run_dir)
        returns = harness.evaluate(harness.PYTHON, run_dir, EPISODES)["returns"]
    else:
        returns = [random_return(episode) for episode in range(EPISODES)]
    return {
        "mean_return": statistics.fmean(returns),
        "error": statistics.stdev(returns) / EPISODES**0.5,
        "versions": harness.versions_in(harness.PYTHON),
    }


def table(results: Results) -> str:
    scores = [f"{x['mean_return'][0]:.1f} ± {x['error'][0]:.1f}" for x in results.values()]
    return tables.markdown([CONTENDERS[key].label for key in results], [scores])


CONTENDERS = {
    "random": Contender(partial(measure, "random"), "Random play"),
    **{agent: Contender(partial(measure, agent), f"`{agent}`") for agent in AGENTS},
}
SUITE = Suite(CONTENDERS, 1, table)
