"""The operations benchmark's exact figures, against published ones and against simulation."""

import inspect
import math

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import optimize, sparse, stats

from benchmarks.operations import PROBLEMS, tuning, unseen
from benchmarks.operations.exact import Model, model_of
from benchmarks.operations.problem import Problem
from benchmarks.probes.operations import measure

each_problem = pytest.mark.parametrize("kind", PROBLEMS.values(), ids=PROBLEMS)


class DearerLostSales(tuning.LostSales):
    penalty = 9


class EndlessAdmission(unseen.Admission):
    time_limit = None


class Fork(Problem):
    """Action 1 leads, one time in four, to a cycle that pays 6 every other step."""

    start, highest, actions, is_endless = (0,), (3,), 2, True

    def outcomes(self, state, action):
        if state == (0,):
            yield from [(0.75, (1,), 100), (0.25, (2,), 100)] if action else [(1, (1,), 0)]
        else:
            yield {1: (1, (1,), 1), 2: (1, (3,), 6), 3: (1, (2,), 0)}[state[0]]

    @classmethod
    def rule(cls, observation):
        return 1


def simulated(env, act, steps):
    """Returns of whole episodes; or if none ends, mean rewards over long stretches."""
    observation, _ = env.reset(seed=0)
    returns, total = [], 0.0
    never_ends = env.is_endless and not env.time_limit
    for step in range(1, steps + 1):
        observation, reward, terminated, truncated, _ = env.step(act(observation))
        total += reward
        if terminated or truncated or (never_ends and step % 500 == 0):
            returns.append(total / 500 if never_ends else total)
            total = 0.0
        if terminated or truncated:
            observation, _ = env.reset()
    return returns


@pytest.mark.parametrize(("kind", "cost"), [(tuning.LostSales, 4.40), (DearerLostSales, 6.09)])
def test_the_optimum_of_lost_sales_is_zipkins(kind, cost):
    assert model_of(kind).optimum == pytest.approx(-cost, abs=0.005)


def test_the_optimum_of_an_endless_problem_is_that_of_its_linear_program():
    model = Model(EndlessAdmission)
    states, actions = model.rewards.shape
    leaving = sparse.kron(sparse.eye_array(states), np.ones((1, actions)))
    balance = sparse.vstack([leaving - model.moves.T, np.ones((1, states * actions))])
    best = optimize.linprog(-model.rewards.ravel(), A_eq=balance, b_eq=[*[0] * states, 1])
    assert model.optimum == pytest.approx(-best.fun, rel=1e-4)


def test_the_optimum_of_the_option_is_that_of_a_plain_lattice():
    rise, growth = math.exp(0.2 / math.sqrt(12)), math.exp(-0.05 / 12)
    up = (growth - 1 / rise) / (rise - 1 / rise)
    value = np.zeros((38, 38))
    for month in reversed(range(37)):
        value = up * value[1:] + (1 - up) * value[:-1]
        value = up * value[:, 1:] + (1 - up) * value[:, :-1]
        prices = 100 * rise ** np.arange(-month, month + 1, 2)
        value = np.maximum(value * math.exp(-0.05 / 12), np.maximum.outer(prices, prices) - 100)
    assert model_of(unseen.OptionExercise).optimum == pytest.approx(value.item())


def test_a_chain_that_splits_and_cycles_is_worth_its_long_run_mean():
    model = Model(Fork)
    assert model.worth([0, 0, 0, 0]) == pytest.approx(1, rel=1e-5)
    assert model.worth(model.rule_choices()) == pytest.approx(0.75 * 1 + 0.25 * 3, rel=1e-5)


def test_an_episode_that_is_cut_is_worth_its_own_steps():
    class CutFork(Fork):
        time_limit = 4

    model = Model(CutFork)
    assert model.worth(model.rule_choices()) == 100 + 0.75 * (1 + 1 + 1) + 0.25 * (6 + 0 + 6)


@each_problem
def test_the_simulator_gives_a_rule_its_exact_worth(kind):
    model, returns = model_of(kind), simulated(kind(), kind.rule, 25_000)
    worth = model.worth(model.rule_choices())
    assert abs(np.mean(returns) - worth) < 4 * stats.sem(returns) < 0.2 * abs(worth)
    assert worth < model.optimum


@each_problem
def test_a_problem_is_a_sound_environment_that_hides_nothing(kind):
    model, env = model_of(kind), kind()
    assert len(np.unique(model.observations, axis=0)) == len(model.observations)
    assert env.observation_space.contains(model.observations.min(axis=0))
    assert env.observation_space.contains(model.observations.max(axis=0))
    totals = model.moves.sum(axis=1)[model.masks.ravel()]
    assert np.allclose(totals, 1) if kind.is_endless else totals.max() < 1 + 1e-9
    if model.masks.all():
        check_env(env, skip_render_check=True)


def test_an_action_that_is_masked_is_refused():
    model, env = model_of(unseen.Storage), unseen.Storage()
    env.reset(seed=0)
    assert env.action_masks().tolist() == [False, False, True, True, True]
    with pytest.raises(ValueError, match="not allowed"):
        env.step(0)
    with pytest.raises(ValueError, match="not allowed"):
        model.worth(np.zeros(len(model.masks), int))


@pytest.mark.full
@each_problem
def test_a_rule_has_the_best_parameters_of_its_grid(kind):
    parameters = inspect.signature(kind.rule).parameters
    assert model_of(kind).tuned_rule() == {x: parameters[x].default for x in kind.rule_grid}


@pytest.mark.full
def test_the_probe_scores_a_run_with_masks():
    figures = measure("rental", seed=100, steps=1000)
    assert figures["simulator_steps"] >= 1000
    assert 0 < figures["gap"] < 100
