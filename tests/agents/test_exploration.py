"""Deep exploration: the ensemble and the novelty bonus."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from qfleet.actors.carry import LAST_ACTION, STATE
from qfleet.actors.forward import Forward
from qfleet.agents.novelty import bonuses
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.replay.items import Transitions
from qfleet.runs.task import Task
from tests.agents.fitting import allowed_values, drawn_params, fit
from tests.agents.test_family import exported, learn
from tests.support import (
    LAUNCHPAD,
    RAY,
    in_full_only,
    rows_of,
    toy,
    train_tiny,
)

RAW = {"normalize_observations": False, "normalize_rewards": False}
LOCK = f"{__name__}:Lock"
CODE = [2, 0, 1, 1, 2, 0, 2, 1, 0, 0]


class Lock(gymnasium.Env):
    """Pays 1 for ten right digits, and ends at a wrong one. Chance needs 88,572 steps."""

    observation_space, action_space = spaces.Discrete(len(CODE) + 1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self._place = 0
        return 0, {}

    def step(self, action):
        is_right = bool(action == CODE[self._place])
        self._place += is_right
        is_open = self._place == len(CODE)
        return self._place, float(is_open), is_open or not is_right, False, {}


WAYS = {
    "boot-dqn": {"agent": "boot-dqn"},
    "novelty": {"novelty_bonus": 1},
    "novelty-r2d2": {"novelty_bonus": 1, "agent": "r2d2"},
}


@pytest.mark.parametrize(
    ("way", "pairing"),
    [
        ("novelty", {}),
        in_full_only(pytest.param("boot-dqn", {})),
        in_full_only(pytest.param("novelty-r2d2", {})),
        in_full_only(pytest.param("novelty", *RAY.values, marks=RAY.marks)),
        in_full_only(pytest.param("novelty", *LAUNCHPAD.values, marks=LAUNCHPAD.marks)),
    ],
    ids=str,
)
def test_a_lock_is_opened_across_a_resume(run_dir, way, pairing):
    learn(run_dir, LOCK, **WAYS[way] | pairing, steps=1000, learning_rate_schedule="constant")
    result = qfleet.resume(run_dir, steps=12_000, eval_every=1000, stop_at_return=1)
    assert result.summary["eval_return"] == 1
    assert all(0 <= row.get("episode_return", 0) <= 1 for row in rows_of(run_dir))


@pytest.mark.full
def test_plain_dqn_never_opens_it_and_is_told_what_would(run_dir, capsys):
    assert learn(run_dir, LOCK, steps=12_000, epsilon=1).summary["diagnoses"] == ["no_reward"]
    said = capsys.readouterr().err
    assert all(name in said for name in ("boot-dqn", "novelty_bonus", "ez_greedy"))


def test_an_environment_follows_one_member_until_its_episode_ends():
    config = new_config(None, {"env": LOCK, "agent": "boot-dqn", "ensemble_size": 3} | RAW)
    algorithm = Task.of(config).algorithm
    params, forward = drawn_params(algorithm, 0), Forward(algorithm, seed=0)
    shown = {name: np.repeat(x, 64, axis=0) for name, x in algorithm.example().items()}
    first = forward(params, shown | {LAST_ACTION: shown[LAST_ACTION] - 1})
    later = forward(params, shown | {STATE: first.state})
    np.testing.assert_array_equal(later.scores, first.scores)
    members = np.unique(first.scores, axis=0)
    assert len(members) == 3
    greedy = Forward(algorithm)(params, shown)
    np.testing.assert_allclose(greedy.scores[0], members.mean(axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "fixed"),
    [({"agent": "boot-dqn"}, "prior"), ({"agent": "dqn", "novelty_bonus": 5}, "novelty_random")],
)
def test_a_policy_has_the_true_values_and_no_state_and_random_networks_stay(
    run_dir, settings, fixed
):
    fitted = fit(l2_weight=1e-6, **settings)
    np.testing.assert_allclose(allowed_values(fitted.policy(run_dir)), [[2, 1]] * 3, atol=0.1)
    assert {each.name for each in exported(run_dir).get_inputs()} == {"observation", "action_mask"}
    assert jax.tree.leaves(fitted.first[fixed])
    np.testing.assert_equal(fitted.params[fixed], fitted.first[fixed])


@pytest.mark.parametrize(
    ("first_visits", "wanted"), [([1, 1, 1], [0, 1, 0]), ([0, 1, 1], [0, 1.5, 0]), ([0] * 3,) * 2]
)
def test_bonuses_pay_first_visits_have_no_units_and_ignore_padding(first_visits, wanted):
    errors, is_valid = np.float32([1, 9, 1e6]), np.array([True, True, False])
    for unit in (1e-8, 1, 1e8):
        paid = bonuses(errors * unit, np.float32(first_visits), is_valid)
        np.testing.assert_allclose(paid, wanted, rtol=1e-5)
    assert not bonuses(np.ones(3), np.ones(3), is_valid).any()


def test_beside_a_support_the_bonus_has_the_size_of_a_usual_reward():
    config = new_config(None, {"env": LOCK, "agent": "c51", "novelty_bonus": 1})
    algorithm, key = Task.of(config).algorithm, jax.random.key(0)
    first, shown = jax.jit(algorithm.init)(key), algorithm.example()

    @jax.jit
    def bonus(reward):
        params = algorithm.observe(first, Transitions(shown, None, reward, None, shown))
        choice = algorithm.choose(params, key, shown)
        return choice.scores - choice.values

    small, large = (bonus(np.float32([reward])) for reward in (1, 5000))
    assert abs(small).min() > 0
    np.testing.assert_allclose(large, 5000 * small, rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_init_from_may_add_or_drop_the_bonus(tmp_path, before, after):
    old = train_tiny(tmp_path / "old", toy("Fork"), novelty_bonus=before).run_dir
    new = train_tiny(
        tmp_path / "new", toy("Fork"), novelty_bonus=after, init_from=str(old), learning_rate=0
    ).run_dir
    np.testing.assert_array_equal(*(qfleet.load(x).q_values(np.arange(5)) for x in (old, new)))


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"agent": "rainbow"},
        {"agent": "sac-discrete"},
        {"agent": "boot-dqn"},
        {"agent": "bdq", "env": "tests.agents.tasks:Dials"},
        {"env": "tests.agents.tasks:Pair"},
        {"launch": "compiled"},
        {"vectorization": "workers", "frame_stack": 2, "replay_compression": True},
    ],
    ids=str,
)
def test_the_predictor_learns_beside_any_agent(run_dir, settings):
    train_tiny(run_dir, novelty_bonus=1, steps=2000, **settings)
    errors = [row["novelty"] for row in rows_of(run_dir) if "novelty" in row]
    assert errors[-1] < errors[0] / 2


@pytest.mark.full
def test_a_bonus_goes_with_demonstrations(tmp_path):
    teacher, file = learn(tmp_path / "teacher", toy("Chain")), tmp_path / "shown.safetensors"
    assert main(["eval", str(teacher.run_dir), "--record", str(file)]) == 0
    settings = {"demonstrations": file, "pretraining_steps": 200, "steps": 200, "novelty_bonus": 1}
    pupil = learn(tmp_path / "pupil", toy("Chain"), "dqfd", **settings)
    assert pupil.summary["eval_return"] == teacher.summary["eval_return"]


def test_a_bonus_needs_replay(run_dir):
    with pytest.raises(qfleet.InputError, match="no replay, where novelty_bonus is computed"):
        train_tiny(run_dir, agent="pqn", novelty_bonus=1)
