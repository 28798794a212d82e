"""A policy acts in a batch as it does alone, and a new size of batch costs no compilation."""

import gymnasium
import jax
import numpy as np
import pytest

import qfleet
from tests.support import train_tiny

SHARED = np.random.default_rng(0)
SEEDS = range(10_000, 10_020)


class InTheGlobals(gymnasium.Wrapper):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.random(), *rest


class InTheModule(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        SHARED.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, SHARED.random(), *rest


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("run"), steps=300).run_dir


def test_any_batch_has_the_values_of_its_rows_and_only_a_common_size_compiles(run, caplog):
    policy, rows = qfleet.load(run), np.random.default_rng(0).normal(size=(5000, 4))
    alone = np.array([policy.q_values(row) for row in rows])
    with jax.log_compiles():
        for size in (2, 7, 100):
            assert policy.q_values(rows[:size]) == pytest.approx(alone[:size], rel=1e-4)
        assert "Compiling" not in caplog.text
        assert policy.q_values(rows) == pytest.approx(alone, rel=1e-4, abs=1e-5)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("wrappers", [(), (InTheGlobals,), (InTheModule,)])
def test_episodes_played_side_by_side_are_those_that_a_rule_plays_alone(run, wrappers):
    policy = qfleet.load(run)
    result = qfleet.compare(run, lambda x: policy(x), episodes=len(SEEDS), wrappers=wrappers)
    in_batches, alone = (each["returns"] for each in result["contenders"])
    assert in_batches == alone
    assert len(set(alone)) > 1
