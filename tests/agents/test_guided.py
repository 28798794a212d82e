"""Runs that start from a rule."""

import shutil
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from benchmarks.operations.exact import Model
from benchmarks.operations.problem import Problem
from qfleet.config.layers import new_config
from tests.agents.tasks import Pair
from tests.agents.test_family import exported
from tests.support import LAUNCHPAD, RAY, train_tiny

CUES = np.arange(4, dtype=np.int32)
MASKS = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 1, 1]], bool)
BEST = [1, 2, 1, 2]  # One of many best policies, and the rule.
SHORT = {
    "steps": 2000,
    "samples_per_insert": 8,
    "batch_size": 32,
    "learning_rate": 0.01,
    "advantage_decay": 0,
}
# The agent's values stand still, so only the imitation can find the actions that pay.
ONLY_IMITATING = {"learning_rate": 1e-9, "env_kwargs": {"others": 0}}


class Offers(gymnasium.Env):
    """One decision on one of four cues. By default all pays 50 but action 1 on cue 2: 100.

    Under the noise, the other actions are equal, so only a guess would leave the rule for them.
    """

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    def __init__(self, others=50):
        self.others = others

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(4))
        return self.cue, {"action_mask": MASKS[self.cue]}

    def step(self, action):
        assert MASKS[self.cue, action]
        mean = (50, 50, 100, 50)[self.cue] if action == BEST[self.cue] else self.others
        reward = self.np_random.normal(mean, 20)
        return self.cue, reward, True, False, {"action_mask": np.zeros(3, bool)}


def by_table(cue):
    return BEST[cue]


def train(run_dir, rule=f"{__name__}:by_table", **settings):
    return train_tiny(run_dir, Offers, rule=rule, **SHORT | settings)


def actions_of(run):
    return qfleet.load(run, last=True)(CUES, MASKS).tolist()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return train(tmp_path_factory.mktemp("guided"), lambda cue: BEST[cue])


def test_noise_does_not_make_the_policy_leave_the_rule(result):
    assert actions_of(result) == BEST


@pytest.mark.full
def test_the_policy_leaves_the_rule_where_that_gains(run_dir):
    assert actions_of(train(run_dir, lambda cue: [1, 2, 0, 2][cue]))[2] == 1


def test_the_policy_needs_no_rule_to_play_or_export_and_has_the_rewards_units(result):
    played = qfleet.evaluate(result.run_dir, episodes=400)
    assert played["mean_return"] == pytest.approx(62.5, abs=5)
    values = qfleet.load(result.run_dir).q_values(CUES, MASKS)
    np.testing.assert_allclose(values[CUES, BEST], [50, 50, 100, 50], atol=8)
    shown = {"observation": CUES, "action_mask": MASKS}
    exported_values, actions = exported(result.run_dir).run(["q_values", "action"], shown)
    np.testing.assert_allclose(exported_values, values, rtol=1e-4)
    assert actions.tolist() == BEST


class Put(Problem):
    """An option with 40 days to run. Exercise ends the episode, so trying it hides later days."""

    start, highest, actions = (40, 0), (40, 250), 2

    def observe(self, state):
        return state[0], 100 * 1.02 ** state[1]

    def outcomes(self, state, action):
        days, level = state
        if action or not days:
            yield 1, None, max(100 - 100 * 1.02**level, 0) * 0.997 ** (40 - days)
        else:
            for chance, move in ((0.27, -1), (0.36, 0), (0.37, 1)):
                yield chance, (days - 1, level + move), 0

    @classmethod
    def rule(cls, observation):
        return int(observation[1] < 99.5 - 1.1 * observation[0] ** 0.5)


@pytest.mark.full
def test_tries_that_end_episodes_do_not_spoil_a_stopping_rule(tmp_path, optimised):
    model, gaps = Model(Put), []
    for seed in range(3):
        settings = {"max_simulator_steps": 10_000, "seed": seed, "progress": False}
        result = qfleet.train(env=Put, rule=Put.rule, run_dir=tmp_path / str(seed), **settings)
        gaps.append(model.gap(model.choices_of(result.policy)))
    assert np.mean(gaps) < model.gap(model.rule_choices()) + 1


@pytest.mark.full
def test_a_resume_asks_for_a_rule_that_no_file_can_name(result):
    with pytest.raises(qfleet.InputError, match=r"rule was a function .* Give it again"):
        qfleet.resume(result.run_dir, steps=2200)
    assert actions_of(qfleet.resume(result, steps=2200)) == BEST


def test_a_stored_rule_is_imported_only_to_train_and_only_if_agreed(result, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("def rule(cue): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    copy = shutil.copytree(result.run_dir, tmp_path / "run")
    text = (copy / "config.toml").read_text()
    (copy / "config.toml").write_text(text.replace("<given in Python>", "theirs:rule"))
    with pytest.raises(qfleet.InputError, match=r"name it yourself: .*rule=.theirs:rule"):
        qfleet.resume(copy, steps=4000)
    qfleet.evaluate(copy)
    assert "theirs" not in sys.modules


@pytest.mark.parametrize(
    "settings", [{"memory": "gru"}, {"agent": "pqn"}, {"agent": "bdq"}, {"launch": "compiled"}]
)
def test_what_cannot_learn_from_a_rule_is_only_compared_with_it(settings):
    settings = settings | {"env": "CartPole-v1", "rule": by_table}
    assert not new_config(None, settings).start_from_rule
    with pytest.raises(qfleet.InputError, match="cannot start from a rule"):
        new_config(None, settings | {"start_from_rule": True})


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"vectorization": "workers"}, id="workers"),
        pytest.param({"agent": "qr-dqn"}, id="quantiles"),
        LAUNCHPAD,
        RAY,
    ],
)
def test_other_agents_and_engines_start_from_a_rule_too(run_dir, settings):
    assert actions_of(train(run_dir, actors=2, **ONLY_IMITATING | settings)) == BEST


@pytest.mark.full
def test_a_rule_that_is_changed_on_resume_takes_the_old_ones_place(run_dir):
    train(run_dir)
    new_rule = [0, 1, 1, 0]  # As good as the old one, from which it differs on three cues.
    qfleet.resume(run_dir, steps=4000, rule=lambda cue: new_rule[cue])
    # Noise passes the margin of 2.5 standard errors on some cue in about one run of ten.
    assert np.not_equal(actions_of(run_dir), new_rule).sum() <= 1


@pytest.mark.full
def test_init_from_keeps_the_imitation_without_the_rule(result, run_dir):
    assert actions_of(train(run_dir, rule=None, init_from=result.run_dir, steps=1000)) == BEST


@pytest.mark.full
def test_a_rule_that_cannot_be_imitated_is_warned_of(run_dir, capsys):
    train(run_dir, rule=lambda cue: 1 if cue < 2 else np.random.randint(3))
    assert "imitates the rule wrongly" in capsys.readouterr().err


@pytest.mark.full
def test_each_member_of_a_team_keeps_or_leaves_the_rule(run_dir):
    train_tiny(run_dir, Pair, rule=lambda cue: cue, **SHORT)
    masks = dict.fromkeys(["left", "right"], np.array([0, 1, 1]))
    assert qfleet.load(run_dir)({"left": 1, "right": 1}, masks) == {"left": 1, "right": 2}
