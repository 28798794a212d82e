"""Environments and simulations with lists of rows, durations or several decision makers."""

import gymnasium
import numpy as np
from gymnasium import spaces

import qfleet


class Largest(gymnasium.Env):
    """Five rounds of offers. An offer pays its size, or minus that if it is of kind 1."""

    def __init__(self, longest=10):
        self.longest = longest
        offer = spaces.Dict(size=spaces.Box(0, 1, ()), kind=spaces.Discrete(2))
        self.observation_space = spaces.Dict(offers=spaces.Sequence(offer))
        self.action_space = spaces.Discrete(longest)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        reward = worth(self.offers[action])
        return self.show(), reward, self.time == 5, False, {}

    def show(self):
        self.offers = offers(self.np_random, self.np_random.integers(2, self.longest + 1))
        return {"offers": self.offers}


def offers(random, count):
    return tuple({"size": random.random(), "kind": random.integers(2)} for _ in range(count))


def worth(offer):
    return offer["size"] * (1 - 2 * offer["kind"])


def best_offer(observation):
    return int(np.argmax([worth(offer) for offer in observation["offers"]]))


def regret(policy, count):
    """The mean loss beside the best offer, on lists of this length."""
    lists = [offers(np.random.default_rng(seed), count) for seed in range(50)]
    return np.mean([max(map(worth, x)) - worth(x[policy({"offers": x})]) for x in lists])


class Shown(gymnasium.Env):
    """Shows what `draw` gives for a generator, and pays nothing."""

    def __init__(self, space, actions, draw=None):
        self.observation_space, self.action_space = space, spaces.Discrete(actions)
        self.draw = draw or (lambda random: space.sample())
        space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(self.np_random), {}

    def step(self, action):
        return self.draw(self.np_random), 0.0, False, False, {}


class Neighbour(gymnasium.Env):
    """Pays for the node that the marked one points at, which only the edges tell."""

    observation_space = spaces.Graph(spaces.Discrete(2), None)
    action_space = spaces.Discrete(64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        graph, self.answer = ring(self.np_random, self.np_random.integers(3, 8))
        return graph, {}

    def step(self, action):
        reward = float(action == self.answer)
        return self.reset()[0], reward, True, False, {}


def ring(random, count):
    order = random.permutation(count)
    links = np.c_[order, np.roll(order, -1)]
    return spaces.GraphInstance(np.int64(np.arange(count) == order[0]), None, links), order[1]


class Timed(gymnasium.Env):
    """Has no end. Action 0 pays 3 in four units of time, and action 1 pays 1 in one."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        info = {"duration": (4, 1)[action] * self.unit}
        return self.np_random.random(1, np.float32), (3, 1)[action], False, False, info


@qfleet.simulation
def couriers(agent, seed, longest=6):
    """Ann is paid for the longest trip, and Bob, who joins late, for the shortest."""
    random = np.random.default_rng(seed)
    for time in range(8):
        who = "bob" if time > 2 and time % 2 else "ann"
        trips = [{"length": x} for x in random.random(random.integers(2, longest + 1))]
        trip = trips[agent.choose(trips, {"courier": who}, time=time, who=who)]
        agent.reward(trip["length"] if who == "ann" else 1 - trip["length"], who=who)


def best_trip(decision):
    lengths = decision["options"]["length"]
    return int(
        lengths.argmax() if decision["observation"]["courier"] == "ann" else lengths.argmin()
    )
