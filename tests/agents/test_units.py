"""Learning does not depend on the units of rewards and observations."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qfleet
from qfleet.config.layers import new_config, resumed_config
from qfleet.envs.spec import Field, Spec
from qfleet.launch.planner import plan_resumed
from qfleet.losses.scaling import NOTHING_SEEN, updated_size
from qfleet.networks import normalizer
from qfleet.policy.export import export_policy
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from tests.envs import quirky
from tests.envs.quirky import played, train_cue
from tests.support import LAUNCHPAD, RAY, ROOT, in_full_only, last_state, toy, train_tiny

HUGE, MINUTE = {"reward": 1e6, "offset": 1e12}, {"reward": 1e-6, "scale": 1e-9}


@given(
    st.lists(st.lists(st.integers(-3, 3), max_size=9), max_size=9),
    st.sampled_from([1e-25, 1, 1e25]),
)
def test_the_size_of_a_reward_is_the_root_mean_square(batches, unit):
    size, rewards = NOTHING_SEEN, [x for batch in batches for x in batch]
    for batch in batches:
        size = updated_size(size, np.float32(batch) * np.float32(unit))
    expected = unit * np.sqrt(np.mean(np.square(rewards))) if any(rewards) else 1
    assert size["size"] / expected == pytest.approx(1, 1e-5)


def test_a_rare_reward_is_made_no_larger_than_ten():
    assert updated_size(NOTHING_SEEN, np.float32([0] * 9999 + [70]))["size"] == pytest.approx(7)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-25, 0), (1e25, 0), (1, 1e5)])
@pytest.mark.parametrize(
    ("shape", "axes"), [((3,), 0), ((5, 5, 3), (0, 1, 2)), ((3, 5, 5), (0, 2, 3))]
)
def test_observations_are_standardised_and_images_by_channel(shape, axes, scale, offset):
    plain = np.random.default_rng(0).integers(9, size=(60, *shape)) + (np.arange(60) // 20).reshape(
        -1, *[1] * len(shape)
    )
    x = np.float32(plain * scale + offset)
    statistics = normalizer.initial_statistics(
        Spec((Field((), shape, "float32"),), None), "auto", False
    )
    for part in np.split(x, [10, 45]):
        statistics = normalizer.update_statistics(statistics, {"observation": part})
    expected = (plain - plain.mean(axes, keepdims=True)) / plain.std(axes, keepdims=True)
    np.testing.assert_allclose(
        normalizer.normalize(statistics, {"observation": x})["observation"], expected, atol=5e-3
    )


@pytest.mark.parametrize("agent", ["dqn", *map(in_full_only, ["r2d2", "qr-dqn", "q-lambda"])])
def test_powers_of_two_change_not_a_bit_of_what_is_learned(tmp_path, agent):
    def weights(reward, scale):
        folder, keywords = tmp_path / f"{reward}", {"reward": reward, "scale": scale}
        # Until the first update the last reward is unscaled, so it must not choose an action.
        train_cue(folder, "InUnits", env_kwargs=keywords, agent=agent, epsilon=1)
        return {name: x for name, x in last_state(folder).items() if name.startswith("params/head")}

    usual = weights(1, 1)
    for reward, scale in ((2**20, 2**-30), (2**-20, 2**70)):
        np.testing.assert_equal(weights(reward, scale), usual)


@pytest.mark.parametrize(
    ("units", "pairing"),
    [
        (HUGE, {"actors": 2}),
        (MINUTE, {"actors": 2}),
        in_full_only(pytest.param(HUGE, *RAY.values, marks=RAY.marks)),
        in_full_only(pytest.param(MINUTE, *LAUNCHPAD.values, marks=LAUNCHPAD.marks)),
    ],
    ids=str,
)
def test_values_stay_in_the_rewards_units_in_onnx_too(run_dir, pairing, units):
    onnxruntime = pytest.importorskip("onnxruntime")
    train_cue(run_dir, "InUnits", env_kwargs=units, discount=0, steps=3000, **pairing)
    policy, env = qfleet.load(run_dir, last=True), quirky.InUnits(**units)
    observations = np.eye(3) * env.scale + env.offset
    np.testing.assert_allclose(policy.q_values(observations) / env.reward, np.eye(3), atol=0.1)
    export_policy(SavedPolicy.read(run_dir, last=True), run_dir / "policy.onnx")
    session = onnxruntime.InferenceSession(run_dir / "policy.onnx")
    given = observations.astype(np.float64 if env.offset else np.float32)
    np.testing.assert_allclose(
        session.run(["q_values"], {"observation": given})[0] / env.reward, np.eye(3), atol=0.1
    )


@pytest.mark.full
@pytest.mark.parametrize("keywords", [{"top": 1e-4}, {"shape": [16, 16], "top": 255.0}])
def test_images_may_be_floats(run_dir, keywords):
    train_cue(run_dir, "Picture", env_kwargs=keywords)
    assert played(qfleet.load(run_dir), quirky.Picture(**keywords)) == 10
    assert any("conv" in name for name in last_state(run_dir))


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 2 / 3, 0.5, 0.01]),
        ("cosine", [1, 0.75, 0.5, 0.01]),
    ],
)
def test_the_learning_rates_schedule(schedule, factors):
    config = new_config(None, {"env": "any", "steps": 600, "learning_rate_schedule": schedule})
    assert [config.learning_rate_factor(x) for x in (0, 200, 300, 600)] == pytest.approx(factors)


@pytest.mark.parametrize(
    ("given", "rewards", "observations"),
    [
        ({}, True, "auto"),
        ({"reward_scale": 0.1}, False, "auto"),
        ({"reward_scale": 0.1, "normalize_rewards": True}, True, "auto"),
        ({"normalize_observations": False}, True, False),
        ({"torso": toy("own_torso")}, True, "auto"),
    ],
)
def test_what_the_user_gives_wins(given, rewards, observations):
    config = new_config(None, {"env": "CartPole-v1"} | given)
    assert (config.normalize_rewards, config.normalize_observations) == (rewards, observations)


def test_a_config_that_an_earlier_release_stored_keeps_its_meaning(run_dir):
    shutil.copytree(ROOT / "tests/data/format-1/dqn", run_dir)
    config = new_config(run_dir / "config.toml", {})
    assert (config.normalize_rewards, config.learning_rate_schedule, config.action_mask) == (
        False,
        "constant",
        "action_mask",
    )


@pytest.mark.full
@pytest.mark.parametrize("seed", [100, 101])
@pytest.mark.usefixtures("optimised")
def test_the_last_policy_on_inventory_beats_the_rule(run_dir, seed):
    from benchmarks import tasks

    result = qfleet.train(env="examples.inventory:Inventory", run_dir=run_dir, seed=seed)
    assert not result.summary["diagnoses"]
    assert tasks.score(tasks.Inventory, qfleet.load(run_dir, last=True), 100) > 235_000


@pytest.mark.parametrize(
    ("steps", "pace"),
    [(4096, (10, 64, 256)), (50_000, (25, 16, 1000)), (10**7, (100, 16, 1000))],
)
def test_the_pace_follows_the_budget(steps, pace):
    config = new_config(None, {"env": "any", "steps": steps})
    assert (config.target_update_period, config.samples_per_insert, config.min_replay_size) == pace


def test_a_short_run_that_is_made_long_is_told_of_its_pace(run_dir, capsys):
    train_tiny(run_dir)
    plan_resumed(directory := RunDirectory(run_dir), resumed_config(directory.read_config(), {}))
    assert "pace" not in capsys.readouterr().err
    plan_resumed(directory, resumed_config(directory.read_config(), {"steps": 10**6}))
    assert "target_update_period=100 is usual" in capsys.readouterr().err
