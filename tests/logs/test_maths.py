"""Losses, batches and estimators, against cases worked out on paper and against exact values."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from qfleet import losses
from qfleet.actors.scores import Score
from qfleet.agents.assemble import agent_class, make_agent, make_algorithm
from qfleet.agents.offline import Constrained
from qfleet.config.layers import new_config
from qfleet.envs.spaces import actions_of, make_spec
from qfleet.launch.log.log_selection import is_surely_worse
from qfleet.logs.batches import LogBatches
from qfleet.logs.estimators.methods import Decisions, ImportanceWeights, PolicySteps, fitted_chances
from qfleet.logs.estimators.policy_value import estimate_value
from qfleet.logs.log import Log
from qfleet.replay.items import Transitions
from tests.logs import tabular
from tests.support import in_full_only

LOG_1_2_5 = np.log(np.float32([[1, 2, 5]]))


def test_cloning_is_the_cross_entropy_among_allowed_actions():
    np.testing.assert_allclose(losses.cloning(LOG_1_2_5, np.array([1])), np.log(8 / 2), rtol=1e-6)
    masked = np.where([True, True, False], LOG_1_2_5, -np.inf)
    np.testing.assert_allclose(losses.cloning(masked, np.array([1])), np.log(3 / 2), rtol=1e-6)


@pytest.mark.parametrize(("threshold", "best"), [(0, 0), (0.3, 1), (0.5, 2), (1, 2)])
def test_bcq_selects_among_likely_actions(threshold, best):
    assert losses.bcq_selector(np.float32([[9, 8, 7]]), LOG_1_2_5, threshold).argmax() == best


def loss_of(agent, online, target, mask=None, **settings):
    """Of action 1 with reward 3 and discount 0.5, under outputs that are alike in every state."""
    config = new_config(None, {"data": "any", "agent": agent} | settings)
    actions = actions_of(spaces.Discrete(3))
    head = make_agent(agent_class(agent), SimpleNamespace(**config.flat()), actions)
    s = {} if mask is None else {"action_mask": np.array([[mask]], bool)}
    batch = Transitions(s, np.array([1]), np.float32([3]), np.float32([0.5]), dict(s))
    return head.loss(lambda _: online, lambda _: target, batch).loss.item()


@pytest.mark.parametrize(("mask", "next_value", "total"), [(None, 6, 8), ([1, 1, 0], 4, 3)])
def test_cql_adds_its_penalty_to_double_q_learning(mask, next_value, total):
    error = 3 + next_value / 2 - np.log(2)
    loss = loss_of("cql", LOG_1_2_5, np.float32([[10, 4, 6]]), mask, cql_weight=0.25)
    assert loss == pytest.approx(error**2 / 2 + np.log(total / 2) / 4)


def test_cql_on_quantiles_penalises_their_mean():
    online, target = LOG_1_2_5[..., None] + [-1, 1], np.float32([[[9, 9], [9, 9], [6, 6]]])
    # Both quantiles are below the target of 6, so they cost 1/4 and 3/4 of their distances.
    pinball = (7 - np.log(2)) / 4 + (5 - np.log(2)) * 3 / 4
    loss = loss_of("qr-cql", online, target, cql_weight=0.5, num_quantiles=2, kappa=0)
    assert loss == pytest.approx(pinball + np.log(4) / 2)


@pytest.mark.parametrize(("mask", "next_value", "total"), [(None, 4, 8), ([1, 1, 0], 10, 3)])
def test_bcq_bootstraps_among_the_likely_of_the_allowed_actions(mask, next_value, total):
    online = Constrained(np.float32([[9, 8, 7]]), LOG_1_2_5)
    target = Constrained(np.float32([[10, 4, 6]]), -LOG_1_2_5)
    loss = loss_of("bcq", online, target, mask, bcq_threshold=0.3)
    assert loss == pytest.approx((3 + next_value / 2 - 8) ** 2 / 2 + np.log(total / 2))


def log_of(lengths, rewards, terminated):
    """Each observation is its row's number."""
    rows, count = sum(lengths), len(lengths)
    return Log(
        make_spec(spaces.Box(0, 99, ()), spaces.Discrete(2), {}),
        {"observation": np.arange(rows, dtype=np.float32)},
        np.arange(rows, dtype=np.int32) % 2,
        np.array(rewards, float),
        np.cumsum([0, *lengths]),
        np.array(terminated),
        np.zeros(count, bool),
        np.arange(count, dtype=np.uint32),
        np.ones(count, bool),
    )


def drawn(**settings):
    log = log_of([4, 2, 4], [1, 2, 3, 4, 100, 100, 1, 2, 3, 4], [True, True, False])
    config = new_config(None, {"data": "any", "discount": 0.5} | settings)
    batches = LogBatches(log, np.array([0, 2]), make_algorithm(config, log.spec))
    batches.seed(0)
    return batches.sample(200).data


def test_returns_stop_at_termination_and_bootstrap_at_a_cut():
    batch = drawn(n_step=3, frame_stack=2)
    before, after = batch.s_tm1["observation"], batch.s_t["observation"][:, 1]
    items = np.column_stack([before, batch.r_t, batch.discount_t, after * (batch.discount_t > 0)])
    assert np.unique(items, axis=0).tolist() == [
        [0, 0, 2.75, 0.125, 3],
        [0, 1, 4.5, 0, 0],
        [1, 2, 5, 0, 0],
        [2, 3, 4, 0, 0],
        [6, 6, 2.75, 0.125, 9],
        [6, 7, 3.5, 0.25, 9],
        [7, 8, 3, 0.5, 9],
    ]


def test_a_sequence_starts_with_an_episode_and_passes_over_held_out_ones():
    batch = drawn(memory="gru", sequence_length=8, burn_in=0)
    first = np.argmin(batch.s["observation"][:, 0, 0])
    assert set(batch.s["observation"][:, 0, 0]) == {0, 6}
    assert batch.s["observation"][first, :8, 0].tolist() == [0, 1, 2, 3, 6, 7, 8, 9]
    assert batch.s["last_action"][first, :8, 0].tolist() == [-1, 0, 1, 0, -1, 0, 1, 0]
    assert batch.is_valid[first].tolist() == [True] * 7 + [False]
    assert batch.discount_t[first, :7].tolist() == [0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5]
    assert batch.ended[first, :7].nonzero()[0].tolist() == [3, 6]


def test_importance_sampling_on_paper():
    log = log_of([2, 2, 1], [1, 10, 2, 20, 4], [True] * 3)
    ratios = np.array([2, 4, 2, 0, 4.0])
    steps = PolicySteps(log, Decisions(np.zeros((5, 1)), np.zeros(5, int), 1 * (ratios == 0)))
    importance, even = ImportanceWeights(steps, ratios), np.ones(3)
    # The weights are 2, 2, 4 and then 8, 0, 4: the short episode keeps its own.
    np.testing.assert_allclose(importance.effective_sizes, [64 / 24, 144 / 80])
    assert importance.per_decision(even) == pytest.approx(22 / 8 + 80 / 12)
    values = np.array([6, 9, 3, 12, 6.0])
    first = 15 / 3 + (2 * -5 + 2 * -1 + 4 * -2) / 8 + (2 * 9 + 2 * 12) / 8
    assert importance.doubly_robust(even, values) == pytest.approx(first + 8 * 1 / 12)
    assert importance.doubly_robust(even, values, fewest=2) == pytest.approx(first)


def decided(tmp_path, rows, policy=tabular.BEST):
    log = tabular.read(tabular.write(tmp_path / "log.csv", rows))
    states = np.array([*map(tabular.STATES.index, log.spec.columns[0].labels)])
    states = states[log.observations["observation"][:, 0].astype(int)]
    return log, Decisions(np.eye(3, dtype="f4")[states], policy[states], log.actions)


def worth_of(tmp_path, rows):
    log, decisions = decided(tmp_path, rows)
    return estimate_value(log, decisions, Score.of(log.returns))


@pytest.mark.parametrize(
    ("lengths", "ending"),
    [
        in_full_only(pytest.param((20,), {})),
        in_full_only(pytest.param((20,), {"terminated": True})),
        (range(5, 30), {}),
        in_full_only(pytest.param(range(5, 30), {"terminated": True})),
        ((15,), {"survival": 0.9}),
        ((200,), {"survival": 0.8}),
    ],
)
def test_the_interval_holds_the_exact_return_however_episodes_end(tmp_path, lengths, ending):
    worth = worth_of(tmp_path, tabular.play(600, lengths, **ending))
    exact = tabular.exact_return(tabular.BEST, lengths, ending.get("survival", 1))
    assert worth.logged_interval[1] < worth.interval[0] < exact < worth.interval[1]
    assert worth.estimate == pytest.approx(exact, rel=0.15)


def test_a_reward_at_the_last_step_counts(tmp_path):
    rows = tabular.play(500, (10,))
    for row in rows:
        row["reward"] += 50 * (row["step"] == 9 and row["wear"] == "new")
    chances = np.linalg.matrix_power(tabular.MOVES[np.arange(3), tabular.BEST], 9)[0]
    exact = tabular.exact_return(tabular.BEST, (10,)) + 50 * chances[0]
    assert worth_of(tmp_path, rows).estimate == pytest.approx(exact, rel=0.06)


@pytest.mark.parametrize("dropped", [(), ("action_probability",)])
def test_every_estimator_finds_the_exact_return_of_short_episodes(tmp_path, dropped):
    worth = worth_of(tmp_path, tabular.without(tabular.play(2000, (3,)), *dropped))
    assert worth.has_logged_probabilities != bool(dropped)
    for each in worth.estimators.values():
        assert each.mean == pytest.approx(tabular.exact_return(tabular.BEST, (3,)), abs=0.25)


def test_fitted_probabilities_are_the_loggers(tmp_path):
    log, decisions = decided(tmp_path, tabular.play(300))
    features = np.hstack([np.ones((len(log.rewards), 1), "f4"), decisions.inputs])
    chances = fitted_chances(PolicySteps(log, decisions), features)
    np.testing.assert_allclose(chances, decisions.inputs @ [0.7, 0.3, 0.3], atol=0.04)


def test_logged_probabilities_correct_for_a_cause_that_the_log_lacks():
    random = np.random.default_rng(0)
    is_keen = random.random(4000) < 0.5  # They pay 10 anyway, and were mostly given action 1.
    chances = np.where(is_keen, 0.9, 0.1)
    agrees = random.random(4000) < chances
    log = log_of([1] * 4000, 10.0 * is_keen, [True] * 4000)
    log = dataclasses.replace(log, probabilities=np.where(agrees, chances, 1 - chances))
    decisions = Decisions(random.normal(size=(4000, 1)), np.ones(4000, int), 1 * agrees)
    worth = estimate_value(log, decisions, Score.of(log.returns))
    assert worth.estimators["fitted_q"].mean == pytest.approx(9, abs=0.3)
    assert worth.estimate == pytest.approx(5, abs=0.5)
    assert worth.interval[0] < 5 < worth.interval[1]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (tabular.play(9), "needs 10 episodes"),
        (tabular.play(100, favourite=[1, 1, 0], noise=0), "what the log holds nothing like"),
    ],
    ids=["few", "never tried"],
)
def test_a_log_that_cannot_tell_says_so(tmp_path, rows, reason):
    worth = worth_of(tmp_path, rows)
    assert (worth.estimate, worth.interval) == (None, None)
    assert reason in worth.cannot_tell


@pytest.mark.full
def test_nine_in_ten_intervals_hold_the_exact_return(tmp_path):
    def holds(seed):
        low, high = worth_of(tmp_path, tabular.play(80, (10 + seed,), seed=seed)).interval
        return low <= tabular.exact_return(tabular.BEST, (10 + seed,)) <= high

    assert sum(map(holds, range(50))) >= 45


@pytest.mark.parametrize(
    ("is_tabular", "kept", "newest", "is_worse"),
    [
        (True, [99, 100, 101], [90, 90, 90], True),
        (True, [90, 100, 110], [90, 90, 90], False),  # 10 apart, with a deviation of 10.
        (False, [99, 100, 101], [40, 40, 40], False),  # Twice a third of the lead is 67.
        (False, [99, 100, 101], [30, 30, 30], True),
        (False, [-11, -10, -9], [-15, -15, -15], True),  # With no lead, only the spread counts.
    ],
)
def test_a_newer_policy_is_passed_over_only_beyond_the_error(is_tabular, kept, newest, is_worse):
    log = SimpleNamespace(is_tabular=is_tabular, returns=np.array([-5, 5]))
    assert is_surely_worse(np.array(newest), np.array(kept), log) == is_worse
