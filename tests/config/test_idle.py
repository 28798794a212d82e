"""A setting that can have no effect is named, wherever it was given."""

import pytest

import qfleet
from qfleet.config.config_file import config_text
from qfleet.config.idle import conditions, report_idle
from qfleet.config.layers import new_config
from qfleet.config.resolve import NO_FACTS
from qfleet.config.settings import GENERAL
from tests.support import train_tiny


@pytest.mark.parametrize(
    ("name", "value", "idle_with", "used_with"),
    [
        ("max_restarts", 5, {}, {"launch": "ray"}),
        ("stop_at_return", 5, {"eval_every": 0}, {"eval_every": 100}),
        ("sigma_zero", 0.1, {}, {"noisy": True}),
        ("double", False, {"agent": "m-dqn"}, {}),
        ("huber_loss_parameter", 5, {"agent": "qr-dqn"}, {}),
        ("epsilon_end", 0.2, {"epsilon": 0.1}, {"actors": 4}),
        ("epsilon_start", 1, {"actors": 4}, {}),
        ("importance_sampling_exponent", 1, {"priority_exponent": 0}, {}),
        ("sticky_actions", 0.5, {}, {"env": "MinAtar/Breakout-v0"}),
        ("min_replay_size", 5, {"agent": "pqn"}, {"agent": "pqn", "actors": 2}),
        ("block_steps", 5, {"data": "log.csv"}, {}),
        ("memory_size", 5, {}, {"agent": "mine:Agent"}),
    ],
)
def test_it_is_named_only_where_it_is_idle(capsys, name, value, idle_with, used_with):
    for others, is_idle in ((idle_with, True), (used_with, False)):
        report_idle(new_config(None, {"env": "CartPole-v1", name: value} | others), NO_FACTS)
        assert (f"{name} has no effect" in capsys.readouterr().err) == is_idle


def test_every_condition_is_needed_and_every_need_is_a_condition():
    needs = {need for declared in GENERAL.values() for need in declared.needs}
    assert needs == conditions(new_config("cartpole", {}), NO_FACTS).keys()


def test_of_a_runs_own_file_only_what_was_given_is_named(tmp_path, capsys):
    path = tmp_path / "mine.toml"
    path.write_text(config_text(new_config("cartpole", {"v_max": 5})))
    report_idle(new_config(path, {}), NO_FACTS)
    assert capsys.readouterr().err.count("has no effect") == 1


def test_a_run_says_so_and_a_resume_only_of_what_it_changes(run_dir, capsys):
    train_tiny(run_dir, steps=64, min_replay_size=100, epsilon=0.1, epsilon_end=0.2)
    assert "epsilon_end has no effect beside epsilon" in capsys.readouterr().err
    qfleet.resume(run_dir, steps=96, max_restarts=1)
    assert capsys.readouterr().err.count("has no effect") == 1
