"""How sure a run is of its score, when it stops early, and what it says has gone wrong."""

import pytest
from scipy import stats

import qfleet
from qfleet.actors.scores import Score
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.config.presets import PRESETS
from qfleet.config.settings import Config
from qfleet.runs.diagnosis import Diagnosis
from qfleet.runs.selection import Outcome
from tests.envs.quirky import Cue, train_cue
from tests.support import LAUNCHPAD, LOCAL, RAY, flags, in_full_only, rows_of, train_tiny

COMPILED = pytest.param({"launch": "compiled"}, id="compiled")


def test_the_interval_is_students():
    returns = [1.0, 4.0, 2.0, 9.0]
    assert Score.of(returns).interval == pytest.approx(
        stats.t.interval(0.95, 3, 4, stats.sem(returns))
    )
    assert Score.of([1.0]).interval is None


class Coin(Cue):
    """One step, which pays 1 or -1. The best action is worth 0.2, and random play -0.2."""

    steps = 0

    def step(self, action):
        Coin.steps += 1
        return (
            self.show(),
            2.0 * (self.np_random.random() < 0.3 + 0.3 * (action == self.cue)) - 1,
            True,
            False,
            {},
        )


def test_a_noisy_score_gets_many_episodes_within_a_share_of_the_steps(run_dir, capsys):
    Coin.steps = 0
    summary = train_cue(
        run_dir,
        Coin,
        steps=20_000,
        eval_every=...,
        eval_episodes=...,
        envs_per_actor=16,
        samples_per_insert=2,
    ).summary
    assert summary["eval_episodes"] >= 900
    assert summary["eval_interval"][0] < 0.2 < summary["eval_interval"][1] < 0.33
    assert summary["random_interval"][0] < -0.2 < summary["random_interval"][1] < 0
    assert Coin.steps == summary["simulator_steps"] <= 20_000 * 1.3
    assert (summary["diagnoses"], capsys.readouterr().err) == ([], "")


def tiny_for(pairing, run_dir, **settings):
    if pairing.get("launch") == "compiled":
        pytest.importorskip("gymnax")
    return train_tiny(run_dir, steps=10**6, eval_every=400, eval_max_steps=5, **pairing | settings)


@pytest.mark.parametrize(
    "pairing", [LOCAL, in_full_only(COMPILED), in_full_only(RAY), in_full_only(LAUNCHPAD)]
)
def test_stop_at_return(run_dir, pairing):
    summary = tiny_for(pairing, run_dir, stop_at_return=5).summary
    assert (summary["stopped_by"], summary["eval_return"]) == ("stop_at_return", 5)
    assert qfleet.resume(run_dir).summary == summary
    more = summary["env_steps"] + 200
    assert qfleet.resume(run_dir, stop_at_return=6, steps=more).summary["env_steps"] >= more


@pytest.mark.parametrize("pairing", [LOCAL, *map(in_full_only, (RAY, COMPILED, LAUNCHPAD))])
def test_on_metrics_can_end_a_run_which_a_resume_continues(run_dir, pairing):
    def stop(row):
        if row["learner_steps"]:
            raise qfleet.StopTraining

    summary = tiny_for(pairing, run_dir, on_metrics=stop).summary
    assert (summary["stopped_by"], summary["eval_return"]) == ("on_metrics", 5)
    assert summary["env_steps"] == rows_of(run_dir)[-1]["env_steps"] < 10**6
    assert not (run_dir / ".stop").exists()
    if not pairing:
        assert qfleet.resume(run_dir, on_metrics=stop).summary["env_steps"] > summary["env_steps"]


@pytest.mark.parametrize(
    ("kept", "last", "updates", "rewards", "findings"),
    [
        (10, 9, 5, (0, 1), []),
        (10, 6, 5, (0, 1), []),
        (10, 2, 5, (0, 1), ["collapse"]),
        (1, 1, 5, (0, 1), ["no_better_than_random"]),
        (0, 0, 5, (0, 0), ["no_reward"]),
        (0, 0, 0, (0, 1), ["no_update"]),
    ],
)
def test_what_the_end_of_a_run_shows(capsys, kept, last, updates, rewards, findings):
    diagnosis = Diagnosis(Config(env="any"))
    outcome = Outcome(*(Score(mean, 1, 50) for mean in (kept, last, 0)))
    diagnosis.check_end({"env_steps": 100, "learner_steps": updates}, rewards, outcome)
    assert diagnosis.findings == findings
    assert capsys.readouterr().err.count("\n") == len(findings)


@pytest.mark.parametrize(
    ("values", "is_said"),
    [([100] * 9, False), ([900, 900, 100] * 3, False), ([900] * 3, True), ([-200] * 3, True)],
)
def test_values_that_stay_beyond_what_the_rewards_allow(values, is_said):
    diagnosis = Diagnosis(Config(env="any", discount=0.9, time_unit=None, reward_scale=10))
    for value in values:
        diagnosis.check_row({"env_steps": 1, "learner_steps": 1000, "value": value}, (0, 1))
    assert diagnosis.findings == ["values_out_of_bounds"] * is_said


@pytest.mark.parametrize(("value", "is_said"), [(14, False), (16, True)])
def test_the_bounds_of_values_are_those_of_the_clipped_rewards(value, is_said):
    diagnosis = Diagnosis(Config(env="any", discount=0.9, time_unit=None, reward_clip=1.0))
    for _ in range(3):
        diagnosis.check_row({"env_steps": 1, "learner_steps": 1000, "value": value}, (0.0, 50.0))
    assert diagnosis.findings == ["values_out_of_bounds"] * is_said


@pytest.mark.parametrize("preset", PRESETS)
def test_the_values_of_every_preset_can_be_checked(preset):
    diagnosis = Diagnosis(new_config(preset, {"env": "any"}))
    for _ in range(3):
        diagnosis.check_row({"env_steps": 1, "learner_steps": 1000, "value": 0.5}, (-1.0, 1.0))
    assert not diagnosis.findings


@pytest.mark.parametrize(
    ("settings", "findings", "remedy"),
    [
        ({}, [], ""),
        ({"env_kwargs": {"reward": 0}}, ["no_reward"], "exploration_hold"),
        ({"env_kwargs": {"scale": 0}}, ["no_better_than_random"], "memory"),
        (
            {
                "env_kwargs": {"scale": 1e6},
                "normalize_observations": False,
                "layer_norm": False,
                "learning_rate_schedule": "constant",
            },
            ["values_out_of_bounds"],
            "normalize_observations=auto",
        ),
    ],
)
def test_real_runs_are_diagnosed(run_dir, capsys, settings, findings, remedy):
    summary = train_cue(run_dir, "InUnits", eval_episodes=20, **settings).summary
    assert summary["diagnoses"][:1] == findings
    said = capsys.readouterr().err
    assert remedy in said if remedy else not said


def test_a_command_that_never_learned_fails_and_a_short_one_learns(tmp_path, capsys):
    command = ["train", "--env", "CartPole-v1", "--steps", "600", "--hidden-sizes", "16"]
    assert main([*command, *flags(run_dir=tmp_path / "a", min_replay_size=5000)]) == 1
    assert "No update was made" in capsys.readouterr().err
    assert main([*command, *flags(run_dir=tmp_path / "b")]) == 0
