"""The support of C51 and HL-Gauss, which follows the returns unless it is given."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from qfleet.config.layers import new_config
from qfleet.learners.update import Update
from qfleet.replay.items import Transitions
from qfleet.runs.directory import RunDirectory
from qfleet.runs.task import Task
from tests.agents.test_family import exported, learn
from tests.support import LAUNCHPAD, RAY, in_full_only, last_state, rows_of

C51, HL_GAUSS = {"agent": "c51"}, {"agent": "dqn", "hl_gauss": True}


class Climb(gymnasium.Env):
    """Each of eight right moves pays 1, the last but one 100. A wrong one ends the episode.

    Random play needs 22,000 steps to find the 100.
    """

    REWARDS = (1, 1, 1, 1, 1, 1, 100, 1)
    observation_space = spaces.Discrete(len(REWARDS) + 1)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.place, {}

    def step(self, action):
        if action != self.place % 4:
            return self.place, 0.0, True, False, {}
        self.place += 1
        return self.place, self.REWARDS[self.place - 1], self.place == len(self.REWARDS), False, {}


def discounted(rewards, discount=0.99):
    """The return from each step."""
    return [np.polyval(rewards[start:][::-1], discount) for start in range(len(rewards))]


def updater(**settings):
    """A first state, and a function that makes one update on items with these rewards."""
    config = new_config(None, {"env": Climb, "hidden_sizes": (8,)} | settings)
    algorithm = Task.of(config).algorithm
    update, shown = Update(algorithm, config), algorithm.example()

    @jax.jit
    def step(state, reward, discount):
        batch = Transitions(shown, np.zeros(1, "i4"), reward[None], discount[None], shown)
        batches = jax.tree.map(lambda x: x[None], batch)
        state, prepared = update.begin(state, batches, np.ones((1, 1)), (1.0, 1.0))
        return update.step(state, batches, prepared, 0)

    return jax.jit(update.init)(jax.random.key(0)), step


def reach_of(state):
    return state.params["head"]["support"]["reach"]


@pytest.mark.parametrize("head", [C51, HL_GAUSS], ids=["c51", "hl_gauss"])
def test_a_support_widens_to_its_targets_but_does_not_feed_on_itself(head):
    state, step = updater(**head)
    for reward, wanted in [(0.002, 0.002), (-30.0, 30), (5.0, 30)]:
        state, output = step(state, reward, 0.0)
        assert reach_of(state) == pytest.approx(wanted, rel=1e-4)
    for _ in range(5):  # The target network still has the first support, so its values are 0.
        state, output = step(state, 40.0, 1.0)
    assert reach_of(state) == pytest.approx(40, rel=1e-4)
    assert "edge_mass" not in output.metrics


@pytest.mark.parametrize("head", [C51, in_full_only(pytest.param(HL_GAUSS))], ids=str)
def test_a_given_end_holds_while_the_other_follows(head):
    state, step = updater(**head, v_min=-1)
    state, output = step(state, -30.0, 0.0)
    assert (reach_of(state), output.metrics["edge_mass"]) == (1, pytest.approx(1))
    state, output = step(state, 30.0, 0.0)
    assert (reach_of(state), output.metrics["edge_mass"]) == (pytest.approx(30), 0)


@pytest.mark.parametrize(
    "settings",
    [
        C51,
        in_full_only(pytest.param({"agent": "rainbow"})),
        in_full_only(pytest.param(HL_GAUSS)),
        in_full_only(pytest.param(C51 | {"v_min": 0})),
        in_full_only(pytest.param(C51 | RAY.values[0], marks=RAY.marks)),
        in_full_only(pytest.param(C51 | LAUNCHPAD.values[0], marks=LAUNCHPAD.marks)),
    ],
    ids=str,
)
def test_values_are_right_where_only_trained_play_finds_the_prize(run_dir, capsys, settings):
    settings = settings | {"epsilon": 0.2, "n_step": 1, "learning_rate_schedule": "constant"}
    learn(run_dir, f"{__name__}:Climb", steps=200, **settings)
    assert last_state(run_dir)["params/head/support/reach"] < 10
    qfleet.resume(run_dir, steps=12_000)
    places = np.arange(len(Climb.REWARDS), dtype=np.int32)
    values = qfleet.load(run_dir).q_values(places)
    np.testing.assert_allclose(values.max(axis=1), discounted(Climb.REWARDS), atol=3)
    [in_onnx] = exported(run_dir).run(["q_values"], {"observation": places})
    np.testing.assert_allclose(in_onnx, values, atol=1e-3)
    assert RunDirectory(run_dir).read_config()["v_max"] is None
    assert "support" not in capsys.readouterr().err.replace(str(run_dir), "")


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [C51, HL_GAUSS | {"agent": "pqn"}, HL_GAUSS | {"value_rescale": True}],
    ids=str,
)
def test_each_compiled_seed_has_a_support_that_follows(run_dir, settings):
    pytest.importorskip("flashbax")
    settings = settings | {"env": "tests.launch.jax_envs:Ladder", "launch": "compiled"}
    for result in qfleet.train(seeds=[0, 1], steps=20_000, run_dir=run_dir, **settings):
        values = qfleet.load(result.run_dir).q_values(np.float32([[0], [1], [2], [3]]))
        np.testing.assert_allclose(values.max(axis=1), discounted([1, 2, 3, 4]), atol=0.2)
        assert rows_of(result.run_dir)[-1]["support_growth"] == pytest.approx(1, abs=1e-3)
