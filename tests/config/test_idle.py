"""A setting that can have no effect is named, wherever it was given."""

import pytest

import qfleet
from qfleet.runs.plan import plan_new
from tests.support import train_tiny


@pytest.mark.parametrize(
    ("name", "value", "idle_with", "used_with"),
    [
        ("max_restarts", 5, {}, {"launch": "ray"}),
        ("stop_at_return", 5, {"eval_every": 0}, {"eval_every": 100}),
        ("sigma_zero", 0.1, {}, {"noisy": True}),
        ("double", False, {"agent": "m-dqn"}, {}),
        ("huber_loss_parameter", 5, {"agent": "qr-dqn"}, {}),
        ("epsilon_end", 0.2, {"epsilon": 0.1}, {}),
        ("importance_sampling_exponent", 1, {"priority_exponent": 0}, {}),
        ("sticky_actions", 0.5, {}, {"env": "MinAtar/Breakout-v0"}),
    ],
)
def test_it_is_named_only_where_it_is_idle(run_dir, capsys, name, value, idle_with, used_with):
    for others, is_idle in ((idle_with, True), (used_with, False)):
        plan_new(None, {"env": "CartPole-v1", "run_dir": run_dir, name: value} | others)
        assert (f"{name} has no effect" in capsys.readouterr().err) == is_idle


@pytest.mark.slow
def test_in_a_file_and_on_resume_too_but_not_for_a_runs_own_defaults(run_dir, tmp_path, capsys):
    (tmp_path / "mine.toml").write_text('env = "CartPole-v1"\nv_max = 5')
    plan_new(tmp_path / "mine.toml", {"run_dir": run_dir})
    assert "v_max has no effect" in capsys.readouterr().err
    train_tiny(run_dir, epsilon=0.1, epsilon_end=0.2)
    capsys.readouterr()
    plan_new(run_dir / "config.toml", {"run_dir": tmp_path / "again"})
    assert "no effect" not in capsys.readouterr().err
    qfleet.resume(run_dir, steps=700, max_restarts=1)
    assert capsys.readouterr().err.count("has no effect") == 1
