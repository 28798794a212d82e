"""Games of turns that are small enough to solve."""

import functools

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

PILE = 7


def after(pile, action):
    """The next pile, and whether the same player moves again. That follows taking two."""
    return pile - action - 1, action == 1


@functools.cache
def minimax(pile, action, gamma):
    """What a move is worth to its player. Whoever takes the last stone loses."""
    pile, moves_again = after(pile, action)
    if not pile:
        return -1
    best = max(minimax(pile, reply, gamma) for reply in range(min(3, pile)))
    return gamma * (best if moves_again else -best)


def shown(pile):
    return {"observation": pile, "action_mask": np.int8(np.arange(3) < pile)}


def perfect(observation):
    pile = int(observation["observation"])
    allowed = np.flatnonzero(observation["action_mask"])
    return max(allowed, key=lambda action: minimax(pile, action, 1))


def takes_one(observation):
    return 0


def takes_three(observation):
    return 2


class Stones(AECEnv):
    """Each move takes one, two or three. The others share `prize` when one player loses."""

    def __init__(self, players=2, prize=1, pile=PILE, limit=None):
        super().__init__()
        self.metadata = {}
        self.possible_agents = ["ann", "bob", "cy"][:players]
        self._prize, self._first_pile, self._limit = prize, pile, limit

    def observation_space(self, agent):
        mask = spaces.MultiBinary(3)
        return spaces.Dict({"observation": spaces.Discrete(PILE + 1), "action_mask": mask})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "ann"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}
        self._pile, self._moves = self._first_pile, 0

    def observe(self, agent):
        return shown(self._pile)

    def step(self, action):
        mover, agents = self.agent_selection, self.agents
        assert action < self._pile
        self._pile, moves_again = after(self._pile, action)
        self._moves += 1
        if not self._pile:
            self.rewards = dict.fromkeys(agents, self._prize / (len(agents) - 1)) | {mover: -1}
            self.terminations = dict.fromkeys(agents, True)
        elif self._moves == self._limit:
            self.truncations = dict.fromkeys(agents, True)
        self.agent_selection = agents[(agents.index(mover) + (not moves_again)) % len(agents)]


class Rope(AECEnv):
    """Six pulls in turn. Action 1 takes a point from `left` for `right`, and 0 the reverse."""

    def __init__(self):
        super().__init__()
        self.metadata, self.possible_agents = {}, ["left", "right"]
        self.random = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-6, 6, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection, self.time, self.knot = self.agents[self.random.integers(2)], 0, 0

    def observe(self, agent):
        return np.float32([self.time, agent == "right"])

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[mover] = 0
        pull = 1 if action else -1
        self.time, self.knot = self.time + 1, self.knot + pull
        self.terminations = dict.fromkeys(self.agents, self.time == 6)
        self.pay(pull)
        self.agent_selection = "left" if mover == "right" else "right"

    def pay(self, amount):
        self.rewards = {"left": -amount, "right": amount}
        self._accumulate_rewards()


class Folding(Rope):
    """If `left` begins, it gives up at once and pays 5."""

    def pay(self, amount):
        if self.time == 1 and self.agent_selection == "left":
            self.terminations, amount = dict.fromkeys(self.agents, True), 5
        super().pay(amount)


class OnlyLast(Rope):
    def pay(self, amount):
        super().pay(amount)
        self._clear_rewards()


class SameView(Rope):
    def observe(self, agent):
        return np.float32([self.time, 0])


class SameBoard(Rope):
    """Both see where the knot is, and only the end pays."""

    def observe(self, agent):
        return np.float32([self.time, self.knot])

    def pay(self, amount):
        super().pay(self.knot if self.time == 6 else 0)


class ByLuck(SameView):
    def pay(self, amount):
        super().pay(self.random.choice([-1, 1]))
