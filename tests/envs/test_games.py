"""Atari and MinAtar, against their own libraries."""

import contextlib
import pickle
import sys
import threading

import cloudpickle
import gymnasium
import jax
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from PIL import Image

import qfleet
from qfleet.cli import main
from qfleet.config.presets import GAMES
from qfleet.config.settings import Config
from qfleet.envs.adapters.atari import _seeds
from qfleet.errors import InputError
from qfleet.launch.planner import plan_new
from qfleet.launch.tables import open_table
from qfleet.learners.coordinator import Coordinator
from qfleet.messages import Snapshot
from qfleet.replay.limiter import RateLimiter
from qfleet.runs.directory import RunDirectory
from qfleet.runs.task import Task
from tests.envs.stepping import inspected
from tests.support import LAUNCHPAD, RAY, TABLES, in_full_only, train_tiny

BRIEF = {"steps": 120, "envs_per_actor": 2, "min_replay_size": 60, "batch_size": 4}
BRIEF |= {"samples_per_insert": 1, "eval_episodes": 1, "eval_max_steps": 3, "progress": False}


def envs_of(count=1, vectorization="auto", **settings):
    found = inspected(**settings)
    return found.factory.make_batched(found.spec, count, vectorization, 0)


def test_a_game_is_whole_and_raw_and_each_lost_life_ends_only_the_return():
    envs = envs_of(env="ALE/SpaceInvaders-v5", terminal_on_life_loss=True)
    standard = {"repeat_action_probability": 0.25, "use_fire_reset": False}
    bare = AtariVectorEnv("space_invaders", 1, reward_clipping=False, **standard)
    envs.reset(7)
    lives = bare.reset(seed=_seeds(7, 1))[1]["lives"]
    random, steps = np.random.default_rng(0), []
    while not (steps and steps[-1].ended[0]):
        steps.append(step := envs.step(action := random.integers(6, size=1)))
        stack, reward, terminated, _, info = bare.step(action)
        np.testing.assert_array_equal(step.observation["observation"], stack[:, -1])
        assert (step.reward, step.ended) == (reward, terminated)
        assert step.discount == (info["lives"] == lives) & ~terminated
        lives = info["lives"]
    assert max(step.reward for step in steps) >= 5
    assert sum(step.discount == 0 for step in steps[:-1]) >= 2


def test_games_in_subprocesses_have_discounts_and_end_apart():
    random = np.random.default_rng(0)
    with contextlib.closing(envs_of(2, "subprocess", env="ALE/Breakout-v5")) as envs:
        envs.reset(0)
        steps = [envs.step(random.integers(4, size=2)) for _ in range(400)]
    assert any(step.ended.sum() == 1 for step in steps)
    assert {*np.ravel([step.discount for step in steps])} == {0, 1}


class ThreeLives(gymnasium.Env):
    """Each life lasts one step, and pays 10."""

    observation_space = gymnasium.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.lives = 3
        return np.full((16, 16), 3, np.uint8), {}

    def step(self, action):
        self.lives -= 1
        return np.full((16, 16), self.lives, np.uint8), 10, self.lives == 0, False, {}


@pytest.mark.parametrize("replay", TABLES)
def test_each_reward_is_clipped_before_the_sum_and_the_score_is_raw(replay, run_dir):
    settings = {"reward_clip": 1, "n_step": 3, "discount": 0.5, "replay": replay}
    task = Task.of(Config(env=ThreeLives, block_steps=6, hidden_sizes=(4,), **settings))
    params = task.algorithm.init(jax.random.key(0))
    limiter = RateLimiter(None, 1, 1, 0)
    link = Coordinator(budget=96, actors=1, limiter=limiter, snapshot=Snapshot(0, params))
    with contextlib.closing(open_table(task.config, task.layout)) as table:
        task.actor(0, table, link, remote=False).step(timeout=1)
        data = table.sample(200).data
    lives = data["s_tm1"]["observation"][:, 0, 0, 0]
    assert set(zip(lives.tolist(), data["r_t"].tolist(), strict=True)) == {
        (3, 1.75),
        (2, 1.5),
        (1, 1),
    }
    assert link.take_reports()[0].episode_returns == [30] * 32
    assert (
        train_tiny(run_dir, ThreeLives, steps=50, hidden_sizes=(4,), **settings).summary[
            "eval_return"
        ]
        == 30
    )


@pytest.mark.full
def test_an_id_alone_gets_the_protocol_and_its_run_can_be_resumed_and_filmed(run_dir, tmp_path):
    settings = BRIEF | {"screen_size": 40, "hidden_sizes": (8,)}
    qfleet.train(env="ALE/Breakout-v5", run_dir=run_dir, **settings)
    stored = RunDirectory(run_dir).read_config()
    assert (stored["frame_stack"], stored["reward_clip"]) == (4, 1)
    assert qfleet.resume(run_dir, steps=130).summary["dropped_transitions"] <= 4
    assert qfleet.load(run_dir).q_values(np.zeros((40, 40), np.uint8)).shape == (4,)
    assert plan_new(None, {"env": "ALE/Breakout-v5", "init_from": run_dir}).config.screen_size == 40
    assert main(["eval", str(run_dir), "--video", str(tmp_path / "game.gif")]) == 0
    with Image.open(tmp_path / "game.gif") as clip:
        red, _, blue = np.array(clip.convert("RGB")).T
    assert red.shape == (320, 420)
    assert (red != blue).any()


def test_a_presets_torso_gives_way_where_there_are_no_images():
    flat = {"wrappers": ["gymnasium.wrappers:FlattenObservation"]}
    assert plan_new("minatar", flat).config.torso is None
    with pytest.raises(InputError, match="glimpse torso is for images"):
        plan_new("minatar", flat | {"torso": "glimpse"})


def test_a_starting_policy_keeps_its_automatic_torso_under_a_preset_that_names_one(run_dir):
    qfleet.train("minatar", torso=None, run_dir=run_dir, **BRIEF | {"steps": 20})
    assert plan_new("minatar", {}).config.torso == "glimpse"
    assert plan_new("minatar", {"init_from": run_dir}).config.torso is None


@pytest.mark.full
@pytest.mark.parametrize("preset", GAMES)
def test_every_preset_learns_on_the_game_that_env_picks(preset, run_dir):
    env = "MinAtar/Seaquest-v0" if preset == "minatar" else "ALE/Breakout-v5"
    alone = {"launch": "local", "actors": 2, "max_replay_size": 1000, "n_step": 3}
    result = qfleet.train(preset, env=env, run_dir=run_dir, **BRIEF | alone)
    assert result.summary["learner_steps"] > 0
    assert RunDirectory(run_dir).read_config()["env"] == env


@pytest.mark.parametrize("engine", [in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_atari_on_each_engine(engine, run_dir):
    rows, lock = [], threading.Lock()

    def collect(row):  # It cannot be pickled, so it must stay behind when the game is sent.
        with lock:
            rows.append(row)

    settings = BRIEF | {"steps": 600, "actors": 2, "max_replay_size": 200} | engine
    result = qfleet.train("pong", run_dir=run_dir, on_metrics=collect, **settings)
    assert result.summary["learner_steps"] > 50
    assert rows[-1]["env_steps"] >= 600
    assert qfleet.resume(run_dir, steps=700).summary["env_steps"] >= 700


@pytest.mark.parametrize(("sticky", "moves"), [(0, True), (1, False)])
def test_minatar_is_found_by_its_id_and_takes_sticky_actions(sticky, moves):
    envs = envs_of(env="MinAtar/Breakout-v0", sticky_actions=sticky)
    paddle = envs.reset(0)["observation"][..., 0]
    assert (paddle != envs.step(np.array([1])).observation["observation"][..., 0]).any() == moves


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": "ALE/Brekout-v5"}, "Did you mean 'ALE/Breakout-v5'"),
        ({"env": "ALE/Pong-v5", "env_kwargs": {"frameskip": 2}}, "Use the setting frame_skip"),
        ({"env": "ALE/Pong-v5", "env_kwargs": {"speed": 2}}, "no keyword 'speed'"),
        ({"env": "ALE/Pong-v5", "env_kwargs": {"num_threads": "x"}}, "type of a value"),
        ({"env": "PongNoFrameskip-v9"}, "use ALE/Pong-v5"),
        ({"env": "CartPole-v1", "torso": "nature"}, "is for images"),
        ({"env": "MinAtar/Breakout-v0", "torso": "natur"}, "Did you mean 'nature'"),
        ({"env": "MinAtar/Breakout-v0", "torso": "nature"}, "36x36 or more"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run_dir, settings, words):
    with pytest.raises(qfleet.InputError, match=words):
        train_tiny(run_dir, **settings)
    assert not run_dir.exists()


def test_a_missing_extra_is_named(run_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(qfleet.InputError, match=r'pip install "\.\[atari\]"'):
        qfleet.train("pong", run_dir=run_dir)


def test_a_games_factory_leaves_behind_a_callback_that_cannot_be_pickled():
    lock = threading.Lock()
    found = inspected("ALE/Breakout-v5", on_metrics=lambda row: lock.locked(), screen_size=36)
    factory = pickle.loads(cloudpickle.dumps(found.factory))
    assert factory.blueprint.maker.single.args[1].screen_size == 36
