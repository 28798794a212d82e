"""What a team is paid, and which agents make none."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import qfleet
from qfleet.envs.games import Team
from tests.envs.quirky import name_the_cue, planned, train_cue
from tests.envs.stepping import inspected, random_play, tried
from tests.support import in_full_only


class Crew(ParallelEnv):
    """Each agent is shown a cue of its own. `pay` is told who named theirs."""

    def __init__(self, pay=lambda right, luck: right, size=2, length=10):
        self.metadata, self.possible_agents = {}, ["ann", "bob", "cy"][:size]
        self.pay, self.length = pay, length

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self.show(), self.infos()

    def step(self, actions):
        self.time += 1
        rewards, observations, infos = self.rewards(actions), self.show(), self.infos()
        done = {x: self.time == self.length or self.quits(x, actions[x]) for x in actions}
        self.agents = [agent for agent in self.agents if not done[agent]]
        return observations, rewards, done, dict.fromkeys(actions, False), infos

    def rewards(self, actions):
        right = np.float64([action == self.cues[agent] for agent, action in actions.items()])
        return dict(zip(actions, self.pay(right, self.random.random(len(right))), strict=True))

    def quits(self, agent, action):
        return False

    def show(self):
        self.cues = {agent: self.random.integers(3) for agent in self.agents}
        return {agent: np.eye(3, dtype=np.float32)[cue] for agent, cue in self.cues.items()}

    def infos(self):
        return {agent: {} for agent in self.agents}


class MayQuit(Crew):
    """Ann earns 1 a step, and Bob 0.5 until he quits, by action 0, for a `gift`."""

    def __init__(self, gift=0):
        super().__init__()
        self.gift = gift

    def rewards(self, actions):
        return {x: 1 if x == "ann" else 0.5 if actions[x] else self.gift for x in actions}

    def quits(self, agent, action):
        return agent == "bob" and action == 0


def duel(right, luck):
    """Naming one's cue takes 1 from each other agent."""
    return len(right) * right - right.sum()


@pytest.mark.parametrize(("days", "mean"), [(10, 7.5), (4, 6), (0, 5)])
def test_the_return_is_the_mean_of_each_agents_own(days, mean):
    (team := Team(MayQuit())).reset(seed=0)
    assert sum(team.step([1, int(day < days)])[1] for day in range(10)) == mean


def test_nobody_learns_to_quit_even_for_a_parting_gift(run_dir):
    """It is worth less than staying, though more than a day's wage."""
    train_cue(run_dir, lambda: MayQuit(gift=0.9), discount=0.9, n_step=1, steps=2500)
    cues = np.eye(3, dtype=np.float32)
    policy = qfleet.load(run_dir, last=True)
    assert all(policy({"ann": cue, "bob": cue})["bob"] != 0 for cue in cues)


@pytest.mark.parametrize(
    ("pay", "size"),
    [
        (duel, 2),
        (duel, 3),
        (lambda right, luck: duel(right, luck) - 0.1 * right, 2),
        (lambda right, luck: duel(right, luck) + 2, 2),
        (lambda right, luck: duel(right, luck) + 5 * luck - 2, 2),
    ],
    ids=["zero-sum", "three", "effort", "constant sum", "luck"],
)
def test_opposed_agents_are_no_team_unless_the_user_says_so(pay, size):
    with pytest.raises(qfleet.InputError, match=r"rewards are opposed.*seat=.*cooperative=true"):
        tried(lambda: Crew(pay, size))
    assert len(tried(lambda: Crew(pay, size), cooperative=True).agents) == size


def test_a_new_run_makes_that_trial():
    assert planned(lambda: Crew(duel)).config.own_rewards


@pytest.mark.full
def test_a_worker_tries_them_if_workers_are_to_step_them():
    with pytest.raises(qfleet.InputError, match="rewards are opposed"):
        tried(lambda: Crew(duel), vectorization="workers")


@pytest.mark.parametrize(
    "env",
    [
        Crew,
        MayQuit,
        lambda: Crew(lambda right, luck: np.full(2, right.sum() - 1)),
        lambda: Crew(lambda right, luck: right + np.where(luck == luck.max(), 10, -10)),
        lambda: Crew(size=1),
        in_full_only("mpe2.simple_spread_v4:parallel_env"),
    ],
    ids=["own", "may quit", "shared", "a wage by lot", "alone", "spread"],
)
def test_teams_are_accepted(env):
    assert tried(env).agents


class LatePay(Crew):
    """Naming one's cue is an effort, and `prizes` for how often each did come at the last step."""

    def __init__(self, prizes, length):
        super().__init__(length=length)
        self.prizes = prizes

    def rewards(self, actions):
        right = np.float64(list(super().rewards(actions).values()))
        self.scores = right if self.time == 1 else self.scores + right
        prizes = self.prizes(self.scores) if self.time == self.length else 0
        return dict(zip(actions, prizes - 0.01 * right, strict=True))


@pytest.mark.parametrize("length", [60, 300])
def test_a_contest_that_is_decided_at_its_end_is_no_team(length):
    with pytest.raises(qfleet.InputError, match="rewards are opposed"):
        tried(lambda: LatePay(lambda scores: np.sign(scores - scores[::-1]), length))
    assert tried(lambda: LatePay(lambda scores: np.sign(scores - length / 3), length))


def test_a_team_without_an_end_is_tried_briefly():
    steps = []

    def pay(right, luck):
        steps.append(None)
        return right + np.array([5, -5])

    assert tried(lambda: Crew(pay, length=None))
    assert len(steps) <= 2100


def test_a_contest_that_pays_after_the_trials_is_refused_as_it_is_played():
    class Late(Crew):
        def rewards(self, actions):
            return {"ann": 1, "bob": -1} if self.time > 1000 else {}

    assert tried(lambda: Late(length=None))
    with pytest.raises(qfleet.InputError, match="rewards are opposed"):
        random_play(inspected(lambda: Late(length=None)), copies=1, steps=1010)


def test_one_of_them_can_take_a_seat():
    env = inspected(lambda: Crew(duel), seat="bob", opponent=lambda _: 0).factory.make(0)
    (observation, _), rewards, expected = env.reset(seed=0), [], []
    for _ in range(10):
        expected.append(1 - (env.unwrapped.adapted.unwrapped.cues["ann"] == 0))
        observation, reward, terminated, _, _ = env.step(name_the_cue(observation))
        rewards.append(reward)
    assert (rewards, terminated) == (expected, True)


def test_a_teams_lists_of_actions_are_refused():
    class Listing(Crew):
        def infos(self):
            return {agent: {"legal_actions": [0, 2]} for agent in self.agents}

    with pytest.raises(qfleet.InputError, match="gives legal_actions"):
        tried(Listing)
    assert tried(Listing, action_mask=None).agents


def test_a_teams_masks_are_found_under_other_names():
    class Guarded(Crew):
        def infos(self):
            return {agent: {"action_masks": [1, 0, agent == "bob"]} for agent in self.agents}

    shown, *_ = random_play(inspected(Guarded), copies=1, steps=0)
    assert shown["action_mask"].tolist() == [[[1, 0, 0], [1, 0, 1]]]
