"""A team that shares a network and a reward, beside random play, on MPE's simple_spread."""

import json
import statistics

from mpe2 import simple_spread_v4

from benchmarks import harness

EPISODES = 200
SETTINGS = """
    --env mpe2.simple_spread_v4:parallel_env --env-kwargs local_ratio=0.0
    --steps 60000 --discount 0.9 --samples-per-insert 8 --eval-every 0
"""
AGENTS = {"dqn": "", "rainbow": "--v-min -40 --v-max 0 --num-atoms 31 --hidden-sizes 64 64"}


def random_return(seed: int) -> float:
    env, total = simple_spread_v4.parallel_env(local_ratio=0.0), 0.0
    env.reset(seed=seed)
    for number, agent in enumerate(env.agents):
        env.action_space(agent).seed(10 * seed + number)
    while env.agents:
        rewards = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1]
        total += statistics.fmean(rewards.values())
    return total


def main() -> None:
    returns = {"random": [random_return(seed) for seed in range(EPISODES)]}
    for agent, settings in AGENTS.items():
        run_dir = harness.RUNS / f"team-{agent}"
        harness.train(harness.PYTHON, f"{SETTINGS} --agent {agent} {settings}", run_dir)
        command = [harness.PYTHON, "-m", "qfleet", "eval", run_dir, "--json", "--episodes"]
        returns[agent] = json.loads(harness.output_of([*command, str(EPISODES)]))["returns"]
    results = {
        name: {"mean_return": statistics.fmean(x), "error": statistics.stdev(x) / EPISODES**0.5}
        for name, x in returns.items()
    }
    harness.store("teams", results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
