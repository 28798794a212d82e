"""A small problem with exact values, and logs of it."""

import csv
import functools
import random

import numpy as np

# A machine is new, worn or broken. Running it pays and wears it; mending it costs, and renews it.
STATES, ACTIONS = ("new", "worn", "broken"), ("mend", "run")
REWARDS = np.array([[-1.0, 3], [-1, 2], [-3, 0]])
MOVES = np.array(
    [[[1, 0, 0], [0.6, 0.4, 0]], [[1, 0, 0], [0, 0.3, 0.7]], [[0.8, 0, 0.2], [0, 0, 1]]]
)
BEST = np.array([1, 0, 0])
ALWAYS_RUN = np.array([1, 1, 1])
NAMES = {"episode": "customer", "action": "offer", "reward": "profit"}  # In `offers`.


def exact_return(policy, lengths, survival=1.0):
    """From a new machine, over episodes whose limit is any of `lengths`."""
    values, by_length = np.zeros(3), [0.0]
    for _ in range(max(lengths)):
        values = (REWARDS + survival * MOVES @ values)[np.arange(3), policy]
        by_length.append(values[0])
    return np.mean([by_length[length] for length in lengths])


def best_values(discount):
    q = np.zeros((3, 2))
    for _ in range(1000):
        q = REWARDS + discount * MOVES @ q.max(axis=1)
    return q


def play(episodes, lengths=(20,), favourite=ALWAYS_RUN, noise=0.6, seed=0, **ending):
    """`terminated` marks the limit so. With `survival`, an episode may terminate at any step."""
    draw, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state, length = 0, draw.choice(lengths)
        for step in range(length):
            action = draw.integers(2) if draw.random() < noise else favourite[state]
            dies = draw.random() > ending.get("survival", 1)
            rows.append(
                {
                    "episode": f"m{episode}",
                    "step": step,
                    "wear": STATES[state],
                    "action": ACTIONS[action],
                    "reward": round(REWARDS[state, action] + draw.normal(0, 0.5), 3),
                    "terminated": int(dies or (step == length - 1 and "terminated" in ending)),
                    "action_probability": noise / 2 + (1 - noise) * (action == favourite[state]),
                }
            )
            state = MOVES[state, action].cumsum().searchsorted(draw.random())
            if dies:
                break
    return rows


def offers(customers, seed=0):
    """As in examples/offers.py: offers pay, but tire a customer."""
    return [dict(row) for row in _offers(customers, seed)]


@functools.cache
def _offers(customers, seed):
    draw, rows = np.random.default_rng(seed), []
    tiring = {"nothing": -0.35, "mail": 0.12, "coupon": 0.25}
    margins = {"student": {"mail": 2, "coupon": 6}, "family": {"mail": 4, "coupon": 2}}
    for customer in range(customers):
        segment, fatigue = str(draw.choice(list(margins))), draw.random()
        for step in range(20):
            offer = str(draw.choice(list(tiring))) if draw.random() < 0.5 else "mail"
            profit = (1 - fatigue) * margins[segment].get(offer, 0) - 0.5 * (offer != "nothing")
            row = {"customer": f"C{customer}", "step": step, "segment": segment}
            row |= {"fatigue": round(fatigue, 2), "offer": offer}
            rows.append(row | {"profit": round(draw.normal(profit, 1), 2)})
            fatigue = min(1.0, max(0.0, draw.normal(fatigue + tiring[offer], 0.05)))
    return rows


def wearing(episodes=60):
    """A machine that pays its health and wears, or is repaired. Some break down for good."""
    draw, rows = random.Random(0), []
    for episode in range(episodes):
        x = draw.randrange(4)
        for step in range(12):
            action = draw.randrange(2)
            after, breaks = 3 if action else max(x - 1, 0), not (x or action or draw.randrange(3))
            rows.append(
                {"episode": episode, "step": step, "x": x, "action": action}
                | {"reward": -1 if action else x, "next_x": after}
                | {"terminated": int(breaks), "truncated": int(step == 11 and not breaks)}
            )
            if breaks:
                break
            x = after
    return rows


def shuffled(rows):
    return random.Random(1).sample(rows, len(rows))


def write(path, rows, **dialect):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def without(rows, *names):
    return [{name: x for name, x in row.items() if name not in names} for row in rows]


def read(source, **settings):
    from qfleet.config.layers import new_config
    from qfleet.logs.reading import read_log

    return read_log(new_config(None, {"data": source, **settings}), None)
