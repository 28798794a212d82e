"""Whole runs on tasks whose true action values are known."""

import numpy as np
import pytest

import qfleet
from tests.launch.faults import leaving_nothing
from tests.support import (
    PAIRINGS,
    in_full_only,
    rows_of,
    toy,
    train_tiny,
)
from tests.toy_envs import Chain, Fork

SETTINGS = {
    "steps": 8000,
    "batch_size": 64,
    "samples_per_insert": 16,
    "hidden_sizes": (32,),
    "learning_rate": 3e-3,
    "target_update_period": 25,
    "epsilon": 0.5,
    "v_min": 0,
    "num_atoms": 41,
}
FILES = {"checkpoints", "config.toml", "metrics.jsonl", "policy.safetensors", "summary.json"}
FILES.add("events.out.tfevents.qfleet")


def check_values(result, env, tolerance):
    values = qfleet.load(result.run_dir).q_values(np.arange(len(env.VALUES)))
    np.testing.assert_allclose(values, env.VALUES, atol=tolerance)


def check_fork(run_dir, **settings):
    settings = SETTINGS | {"steps": 4000} | settings  # The errors are then a tenth of the bound.
    result = train_tiny(run_dir, toy("Fork"), discount=0.8, v_max=8, **settings)
    check_values(result, Fork, 0.15)
    assert result.summary["eval_return"] == 4
    assert result.summary["samples_per_insert"] == pytest.approx(16, rel=0.02)
    assert {path.name for path in run_dir.iterdir()} == FILES
    return result


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_dqn_with_two_actors_learns_values_across_terminations_and_time_limits(run_dir, pairing):
    with leaving_nothing() as on_metrics:
        result = check_fork(run_dir, actors=2, on_metrics=on_metrics, **pairing)
    assert 4000 <= result.summary["env_steps"] <= 4000 + 2 * 32
    assert all("policy_lag" in row for row in rows_of(run_dir)[:-1])
    if pairing.get("launch") != "ray":  # There, the second run of this process is Rainbow's.
        with leaving_nothing() as on_metrics:
            result = qfleet.resume(run_dir, steps=4200, on_metrics=on_metrics)
        assert result.summary["env_steps"] >= 4200


@pytest.mark.full
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_rainbow_learns_them_too(run_dir, pairing):
    with leaving_nothing() as on_metrics:
        check_fork(run_dir, agent="rainbow", on_metrics=on_metrics, **pairing)


@pytest.mark.parametrize(
    ("agent", "pairing"),
    [
        ("dqn", {}),
        pytest.param("c51", {}, marks=pytest.mark.full),
        pytest.param(
            "dqn", {"launch": "launchpad"}, marks=[pytest.mark.full, pytest.mark.launchpad]
        ),
        pytest.param("c51", {"replay": "reverb"}, marks=[pytest.mark.full, pytest.mark.launchpad]),
    ],
    ids=["dqn", "c51", "dqn-launchpad", "c51-reverb"],
)
def test_values_are_those_of_the_best_policy_not_of_the_exploring_one(run_dir, agent, pairing):
    settings = SETTINGS | {"epsilon": 1, "n_step": 1, "discount": 0.5, "v_max": 1}
    check_values(train_tiny(run_dir, toy("Chain"), agent=agent, **settings, **pairing), Chain, 0.04)


@pytest.mark.parametrize("agent", ["dqn", pytest.param("rainbow", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "preset",
    ["lunar-lander", *map(in_full_only, ("cartpole", "acrobot", "mountain-car", "pendulum"))],
)
def test_each_preset_runs_with_either_agent(run_dir, preset, agent):
    short = {"steps": 800, "min_replay_size": 400, "eval_episodes": 1, "progress": False}
    result = qfleet.train(preset, agent=agent, run_dir=run_dir, **short)
    assert result.summary["learner_steps"] > 0


@pytest.mark.full
@pytest.mark.parametrize(("agent", "actors"), [("dqn", 1), ("rainbow", 1), ("dqn", 4)])
def test_cartpole_is_solved(run_dir, agent, actors):
    result = qfleet.train(
        "cartpole", agent=agent, actors=actors, run_dir=run_dir, stop_at_return=495
    )
    assert result.summary["eval_return"] >= 475
