"""Plays a saved policy as a user would, by `policy(observation)` alone."""

import argparse
import json

import gymnasium

import qfleet

EPISODES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("env")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    policy, env, total = qfleet.load(options.run_dir), gymnasium.make(options.env), 0.0
    for episode in range(EPISODES):
        policy.reset()
        observation, ended = env.reset(seed=EPISODES * options.seed + episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, ended = total + float(reward), terminated or truncated
    print(json.dumps({"score": total / EPISODES}))


if __name__ == "__main__":
    main()
