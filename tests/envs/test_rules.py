"""A rule that is asked beside a batch of environments, and `evaluate` of a rule."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import qfleet
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.envs.rules import NOT_ASKED, RULE_ACTION
from qfleet.logs.episodes import read_episodes
from qfleet.runs.task import Task
from tests.agents import games
from tests.agents.tasks import Pair
from tests.support import in_full_only
from tests.toy_envs import Bandit, Counting, Masked


class Hinting(gymnasium.Env):
    """The action that pays is shown only in ways that a run does not keep."""

    observation_space = spaces.Dict(fine=spaces.Box(0, 2, (1,), np.float64), word=spaces.Text(1))
    action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._shown()

    def step(self, action):
        reward, self.steps = float(action == self.paying), self.steps + 1
        observation, info = self._shown()
        return observation, reward, self.steps == 4, False, info

    def _shown(self):
        self.paying = int(self.np_random.integers(5, 8))
        observation = {"fine": np.array([1 + self.paying * 1e-12]), "word": str(self.paying)}
        return observation, {"hint": self.paying}


def by_word(observation):
    return int(observation["word"])


class Alternating:
    """Remembers its steps, and fails on an episode's last observation."""

    def __init__(self):
        self.calls = 0

    def __call__(self, observation):
        assert observation[2] == self.calls < 3
        self.calls += 1
        observation[:] = -1
        return self.calls % 2


def counting_vector(mode):
    return SyncVectorEnv([lambda: Counting(reuses_array=False)] * 2, autoreset_mode=mode)


def task_of(env, rule=None, **settings):
    return Task.of(new_config(None, {"env": env, "rule": rule, "envs_per_actor": 2} | settings))


@pytest.mark.parametrize(
    "rule",
    [
        by_word,
        lambda observation: round((observation["fine"][0] - 1) * 1e12),
        lambda observation, info: np.array([info["hint"]]),
    ],
)
def test_a_rule_sees_the_environments_own_observation_and_info(rule):
    assert qfleet.evaluate(rule, env=Hinting, episodes=5)["returns"] == [4] * 5


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Counting},
        in_full_only({"env": Counting, "vectorization": "subprocess"}),
        *({"env": functools.partial(counting_vector, mode)} for mode in AutoresetMode),
    ],
)
def test_a_class_is_made_for_each_episode_and_cannot_change_what_the_run_sees(settings):
    with contextlib.closing(task_of(rule=Alternating, **settings).evaluation_envs()) as envs:
        shown = [envs.reset(0)]
        for _ in range(9):
            step = envs.step(np.zeros(envs.count, int))
            shown += filter(None, [step.observation, step.final_observation])
    seen = {(x["observation"][0, 2].item(), x[RULE_ACTION][0].item()) for x in shown}
    assert seen == {(0, 1), (1, 0), (2, 1), (3, NOT_ASKED)}


class Nested(Bandit):
    def __init__(self):
        self.action_space = spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiDiscrete([2, 4]))

    def step(self, action):
        return self.reset()[0], action["a"] + 10 * action["b"][1], True, False, {}


@pytest.mark.parametrize(
    ("env", "rule", "earned"),
    [
        (Nested, lambda _: {"a": 2, "b": np.array([0, 3])}, 32),
        (Pair, lambda cue: cue, 0.5),  # Only the step that `left` takes alone pays, half the team.
    ],
)
def test_a_rule_plays_a_nest_of_actions_and_a_team(env, rule, earned):
    assert qfleet.evaluate(rule, env=env, episodes=2)["returns"] == [earned] * 2


def test_a_rule_plays_a_jax_environment():
    pytest.importorskip("flax")
    ladder = "tests.launch.jax_envs:Ladder"
    played = qfleet.evaluate(lambda step: int(step[0]) % 2, env=ladder, episodes=2)
    assert played["returns"] == [10, 10]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda _: 0, "returned 0, which the mask forbids"),
        (lambda _: 3, "returned 3, which is not an action. The actions go from 0 to 2"),
        (lambda _: 1.5, "returned 1.5, which is not an action"),
        (lambda _: float("nan"), "returned nan, which is not an action"),
        (lambda _: "left", "returned 'left', which is not an action"),
        (lambda _: [1, 2], r"returned \[1, 2\], which is not an action"),
        (lambda _: None, "returned None"),
        (lambda: 1, "cannot be called as a rule"),
        (lambda x: 1 // (1 - x), r"raised ZeroDivisionError.*test_rules.py:\d+, on the obs.* 1\."),
    ],
)
def test_a_faulty_rule_is_named(rule, message):
    with pytest.raises(qfleet.InputError, match=message):
        qfleet.evaluate(rule, env=Masked)


def test_self_play_has_an_opponent_in_place_of_a_rule():
    with pytest.raises(qfleet.InputError, match="give it as opponent"):
        task_of(games.Stones, games.perfect)


def test_the_command_records_a_rules_episodes(tmp_path):
    path, env = tmp_path / "rule.safetensors", f"{__name__}:Hinting"
    main(["eval", f"{__name__}:by_word", "--env", env, "--episodes", "3", "--record", str(path)])
    episodes = read_episodes(path, task_of(Hinting).spec)
    assert [episode.rewards.tolist() for episode in episodes] == [[1] * 4] * 3
    assert len({tuple(episode.actions) for episode in episodes}) > 1
