"""A resume on a task that has changed, and runs that are scored by different yardsticks."""

import argparse
import functools
import random
import shutil
import sys
import threading

import gymnasium
import jax
import numpy as np
import pytest
from scipy import stats

import qfleet
from qfleet.cli import main
from qfleet.config import references
from qfleet.config.config_file import read_config
from qfleet.config.layers import new_config
from qfleet.launch.planner import plan_new
from qfleet.runs.directory import write_config
from qfleet.runs.task_identity import resumed_id, run_id_of
from tests.envs.quirky import Cue
from tests.support import LAUNCHPAD, LOCAL, RAY, ROOT, TINY, in_full_only, rows_of, train_tiny
from tests.toy_envs import Bandit

ONE_DIFFERS = 1.0 * (np.arange(9999) != 5000)  # Where the text of an array is left out.


def id_of(**settings):
    return run_id_of("run", new_config(None, {"env": "tests.toy_envs:Bandit"} | settings))


def paying(amount):
    return lambda: Bandit(pays=amount)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({}, {"env": Bandit, "steps": 7, "eval_epsilon": 0.5, "learning_rate": 0.1}, True),
        ({"env_kwargs": {"a": 1, "b": 2}}, {"env_kwargs": {"b": 2, "a": 1}}, True),
        ({"env": paying(1)}, {"env": paying(1)}, True),
        ({"env": paying(1)}, {"env": paying(2)}, False),
        ({"env": lambda: Bandit(best=0)}, {"env": lambda: Bandit(best=1)}, False),
        (
            {"env_kwargs": {"a": np.ones(9999)}},
            {"env_kwargs": {"a": ONE_DIFFERS}},
            False,
        ),
        ({}, {"env_kwargs": {"pays": 2}}, False),
        ({}, {"wrappers": [gymnasium.wrappers.ClipReward]}, False),
        ({}, {"noop_max": 3}, False),
        ({}, {"terminal_on_life_loss": True}, False),
    ],
)
def test_what_makes_another_task(first, second, is_same):
    assert (id_of(**first) == id_of(**second)) == is_same


@pytest.mark.parametrize(
    "cell",
    [
        "class Mine(Bandit): price = {}",
        "class Mine(Bandit): price = property(lambda self: {})",
        "def Mine(*, pays={}): return Bandit(pays=pays)",
        "PAYS = {}\ndef Mine(): return Bandit(pays=sum(PAYS for _ in 'a'))",
        "args = Namespace(pays={}, steps=random())\nMine = lambda: Bandit(pays=args.pays)",
        "Mine = partial(Bandit, pays=poisson({}))",
        "Mine = partial(Bandit, pays=[jax.random.key(0), Lock(), {}])",
    ],
)
def test_what_a_notebook_defines_counts_by_its_contents(cell):
    def defined(number):
        scope = {"__name__": "__main__", "Bandit": Bandit, "partial": functools.partial}
        scope |= {"Namespace": argparse.Namespace, "random": random.random, "jax": jax}
        scope |= {"poisson": stats.poisson, "Lock": threading.Lock}
        exec(cell.format(number), scope)
        return id_of(env=scope["Mine"])

    assert defined(5) == defined(5) != defined(6)


def test_the_source_counts_with_its_imports_but_not_its_comments(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a_shop.py").write_text("def make(): import a_demand")
    ids = []
    for text in ("MEAN = 5", "MEAN  =  5  # A day.", "MEAN = 6"):
        (tmp_path / "a_demand.py").write_text(text)
        references.import_module("a_shop")
        ids.append(id_of(env="a_shop:make"))
    del sys.modules["a_shop"]
    assert ids[0] == ids[1] != ids[2]


def test_an_id_with_no_digest_goes_by_the_settings():
    config = new_config(None, {"env": "any"})
    assert resumed_id("ab12", config, False) == "ab12" != resumed_id("ab12", config, True)


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(RAY), in_full_only(LAUNCHPAD)])
def test_a_resume_learns_the_new_task_alone_and_keeps_the_old_policy(run_dir, pairing):
    settings = {"steps": 3000, "learning_rate": 0.02, "epsilon": 1, "env_kwargs": {"best": 1}}
    steady = {
        "learning_rate_schedule": "constant",
        "samples_per_insert": 8,
        "max_replay_size": 5000,
    }
    train_tiny(run_dir, "tests.toy_envs:Bandit", **settings | steady | pairing)
    qfleet.resume(run_dir, steps=3200)
    assert rows_of(run_dir)[-1]["replay_size"] > 3000
    summary = qfleet.resume(run_dir, steps=4400, env_kwargs={"best": 0}).summary
    assert rows_of(run_dir)[-1]["replay_size"] < 1400
    assert (summary["eval_return"], qfleet.load(run_dir)(np.ones(1))) == (1, 0)
    assert {qfleet.load(path)(np.ones(1)) for path in run_dir.glob("policy-*")} == {1}


def halved(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward / 2)


def negated_view(env):
    return gymnasium.wrappers.TransformObservation(env, np.negative, None)


class Advised(Cue):
    """It gives a mask, and takes any action."""

    def info(self):
        return {"action_mask": np.array([1, 1, 0], np.int8)}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("run"), Advised, steps=200).run_dir


@pytest.mark.parametrize(
    ("setting", "value", "is_refused"),
    [
        ("noop_max", 3, True),
        ("frame_skip", 2, True),
        ("action_mask", "none", True),
        ("eval_epsilon", 0.5, True),
        ("wrappers", f"{__name__}:halved", True),
        ("wrappers", f"{__name__}:negated_view", False),
        ("learning_rate", 0.5, False),
    ],
)
def test_compare_needs_one_yardstick(first_run, tmp_path, capsys, setting, value, is_refused):
    if setting == "action_mask":  # It changes the policy too, and the others only the config.
        other = train_tiny(tmp_path, Advised, steps=200, action_mask=value).run_dir
    else:
        other = shutil.copytree(first_run, tmp_path / "other")
        plan = plan_new(None, TINY | {"env": Advised, "steps": 200, setting: value})
        write_config(other / "config.toml", plan.config_toml)
    status = main(["compare", str(first_run), str(other), "--episodes", "2"])
    assert status == (2 if is_refused else 0)
    assert (f"--{setting.replace('_', '-')}" in capsys.readouterr().err) == is_refused


def test_an_older_config_loses_its_default_cut_and_keeps_its_team(tmp_path):
    stored = shutil.copy(ROOT / "tests/data/format-1/embedded/config.toml", tmp_path)
    assert "eval_max_steps = 10000" in (tmp_path / stored).read_text()
    assert read_config(tmp_path / stored)["eval_max_steps"] is None
    assert read_config(tmp_path / stored)["cooperative"]
    (tmp_path / "mine.toml").write_text("eval_max_steps = 10000")
    assert read_config(tmp_path / "mine.toml")["eval_max_steps"] == 10_000


@pytest.mark.parametrize(("given", "expected"), [({}, 2400), ({"max_replay_size": 2000}, 2000)])
def test_a_table_that_was_sized_by_the_budget_grows_with_it(run_dir, given, expected):
    env = "benchmarks.operations.tuning:LostSales"
    assert train_tiny(run_dir, env, steps=2000, **given).config.max_replay_size == 2000
    qfleet.resume(run_dir, steps=2200)
    qfleet.resume(run_dir, steps=2400)
    assert rows_of(run_dir)[-1]["replay_size"] == pytest.approx(expected, abs=50)


def test_such_a_table_also_grows_with_a_cap_that_sets_the_budget(run_dir):
    env = "benchmarks.operations.tuning:LostSales"
    first = train_tiny(run_dir, env, steps="auto", max_simulator_steps=2000).config
    assert (first.steps, first.max_replay_size) == (1700, 1700)
    resumed = qfleet.resume(run_dir, max_simulator_steps=4000).config
    assert (resumed.steps, resumed.max_replay_size) == (3400, 3400)


@pytest.mark.launchpad
def test_such_a_table_keeps_its_size_in_reverb_so_that_the_run_can_go_on(run_dir):
    env = "benchmarks.operations.tuning:LostSales"
    first = train_tiny(run_dir, env, steps=1500, replay="reverb").config
    assert qfleet.resume(run_dir, steps=2000).config.max_replay_size == first.max_replay_size
