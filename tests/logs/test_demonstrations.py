"""DQfD, and the ways to give it demonstrations."""

import contextlib
import functools
import json

import gymnasium
import numpy as np
import pytest

import qfleet
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.config.settings import LearningSettings
from qfleet.launch.tables import open_table
from qfleet.logs.reading import read_demonstrations
from qfleet.replay.demonstrations import WithDemonstrations
from qfleet.runs.task import Task
from tests.accelerator.support import Screens
from tests.agents.tasks import Lock
from tests.agents.test_family import learn, task
from tests.replay.test_tables import LAYOUT, Harness
from tests.support import LAUNCHPAD, LOCAL, RAY, TABLES, in_full_only, rows_of, toy, train_tiny
from tests.toy_envs import Masked


@functools.cache
def spec_of(env):
    return Task.of(new_config(None, {"env": env})).spec


def opening(**changes):
    steps = len(Lock.CODE)
    last = np.arange(steps) == steps - 1
    episode = {"observations": np.arange(steps + 1), "actions": np.array(Lock.CODE)}
    return episode | {"rewards": 1.0 * last, "terminations": last} | changes


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_twenty_demonstrations_open_a_lock_and_outlast_the_table_and_a_resume(run_dir, pairing):
    settings = {
        "demonstrations": [opening()] * 20,
        "pretraining_steps": 200,
        "max_replay_size": 200,
    }
    summary = learn(run_dir, task("Lock"), "dqfd", **settings | pairing).summary
    assert summary["eval_return"] == 1
    rows = rows_of(run_dir)
    assert rows[0]["learner_steps"] >= 200
    assert next(row["episode_return"] for row in rows[5:] if "episode_return" in row) > 0.3
    resumed = qfleet.resume(run_dir, steps=4000).summary
    assert resumed["learner_steps"] - summary["learner_steps"] == pytest.approx(
        1000 * 8 / 32, abs=30
    )
    assert 0.5 < [row for row in rows_of(run_dir) if "loss" in row][-1]["demonstration_share"] <= 1


def test_dqn_does_not_open_it_on_the_same_budget(run_dir):
    assert learn(run_dir, task("Lock"), steps=4000).summary["eval_return"] == 0
    assert not any(row.get("episode_return") for row in rows_of(run_dir))


@pytest.mark.parametrize("replay", TABLES)
def test_demonstrations_and_play_are_sampled_as_one_table(replay):
    played, shown = (
        Harness(open_table(LearningSettings(replay=kind, priority_exponent=0.5), LAYOUT))
        for kind in (replay, "embedded")
    )
    both = WithDemonstrations(played.table, shown.table, exponent=0.5, seed=0)
    with contextlib.closing(played.table):
        shown.add([1, 4])
        assert both.sample(50).data["is_demo"].all()
        played.add([9, 16])
        for expected in ([0.3, 0.4, 0.1, 0.2], [0.125, 0.125, 0.375, 0.375]):
            keys, probabilities, data, *_ = both.sample(20_000)
            names = 2 * data["is_demo"] + data["name"]
            np.testing.assert_allclose(probabilities, np.take(expected, names))
            np.testing.assert_allclose(np.bincount(names) / 20_000, expected, atol=0.015)
            both.update_priorities(keys, np.where(data["is_demo"], 9.0, 1.0))


def test_recorded_episodes_are_the_evaluated_ones_and_follow_the_environments_rules(
    run_dir, tmp_path, capsys
):
    train_tiny(run_dir)
    file = tmp_path / "shown.safetensors"
    command = ["eval", str(run_dir), "--json", "--episodes", "7", "--record", str(file)]
    assert main(command) == 0
    episodes = read_demonstrations(str(file), spec_of("CartPole-v1"))
    assert [e.rewards.sum() for e in episodes] == json.loads(capsys.readouterr().out)["returns"]
    env = gymnasium.make("CartPole-v1").unwrapped
    for observations, actions, _, discounts in episodes:
        env.reset()
        env.state = observations["observation"][0]
        replayed = [env.step(action) for action in actions]
        np.testing.assert_allclose(
            [s[0] for s in replayed], observations["observation"][1:], atol=1e-3
        )
        assert discounts.tolist() == [not step[2] for step in replayed]

    assert main(command) == 2
    assert "exists already" in capsys.readouterr().err
    with pytest.raises(qfleet.InputError, match="another environment: observation differs"):
        read_demonstrations(str(file), spec_of("Acrobot-v1"))
    with pytest.raises(qfleet.InputError, match="holds no demonstrations"):
        read_demonstrations(str(run_dir / "policy.safetensors"), spec_of("CartPole-v1"))


def test_rows_of_a_npz_file_are_cut_into_episodes(tmp_path):
    rows = {"observations/step": [0, 1, 0, 0, 1], "next_observations/step": [1, 2, 1, 1, 2]}
    rows |= {f"{p}observations/action_mask": [[0, 1, 1]] * 5 for p in ("", "next_")}
    rows |= {"actions": [1, 2, 1, 2, 2], "rewards": range(5), "terminations": [0, 1, 0, 0, 0]}
    np.savez(tmp_path / "rows.npz", **rows)
    config = new_config(None, {"env": toy("Masked"), "env_kwargs": {"source": "observation"}})
    episodes = read_demonstrations(str(tmp_path / "rows.npz"), Task.of(config).spec)
    states = [episode.observations["observation/step"].tolist() for episode in episodes]
    assert states == [[0, 1, 2], [0, 1], [0, 1, 2]]
    assert [episode.discounts.tolist() for episode in episodes] == [[1, 0], [1], [1, 1]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.full
def test_a_minari_dataset_serves_by_its_id_or_as_it_is(run_dir, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    collector = minari.DataCollector(gymnasium.make("FrozenLake-v1", is_slippery=False))
    collector.reset(seed=0)
    for action in (1, 1, 2, 1, 2, 2):
        collector.step(action)
    dataset = collector.create_dataset("lake/path-v0")
    [episode] = read_demonstrations(dataset, spec_of("FrozenLake-v1"))
    assert episode.observations["observation"].tolist() == [0, 4, 8, 9, 13, 14, 15]
    settings = {"env_kwargs": {"is_slippery": False}, "pretraining_steps": 200, "steps": 10}
    result = learn(run_dir, "FrozenLake-v1", "dqfd", demonstrations="lake/path-v0", **settings)
    assert result.summary["eval_return"] == 1


@pytest.mark.parametrize(
    ("demonstrations", "message"),
    [
        ([opening(), opening(actions=[4] * 12)], "episode 1: action holds a value outside"),
        ([opening(actions=[0.5] * 12)], "action holds a value outside"),
        ([opening(actions=[0] * 11)], "actions has 11 rows, where the rewards call for 12"),
        ([opening(observations=np.arange(12))], r"observations \(observation\) has 12 rows"),
        ([opening(observations=np.zeros((13, 2)))], r"observation has shape \(2,\)"),
        ([opening(observations=np.arange(1, 14))], "observation holds a value outside"),
        ([opening(rewards=[np.nan] * 12)], "rewards is empty, or holds NaN"),
        ([opening(terminations=[1] * 12)], "terminations is set before the last step"),
        ([opening(truncations=[1] * 12)], "truncations is set before the last step"),
        ([opening(terminations=[np.nan] * 12, infos=np.ones(3))], "neither true nor false"),
        (opening(observations=np.arange(12)), "next_observations is missing"),
        ([3], "rewards is missing"),
        ([], "hold no episode"),
        ("absent.npz", "there is no such file"),
        ("absent/dataset-v0", "which is no file"),
    ],
)
def test_what_does_not_fit_is_refused_by_field(tmp_path, monkeypatch, demonstrations, message):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    with pytest.raises(qfleet.InputError, match=message):
        read_demonstrations(demonstrations, spec_of(task("Lock")))


def test_demonstrations_are_refused_before_anything_is_made(run_dir):
    with pytest.raises(qfleet.InputError, match="action holds a value outside"):
        train_tiny(run_dir, task("Lock"), agent="dqfd", demonstrations=[opening(actions=[4] * 12)])
    assert not run_dir.exists()


def test_a_demonstrated_action_that_its_mask_forbids_is_refused():
    episode = {"observations": [0, 1], "actions": [0], "rewards": [0], "terminations": [0]}
    episode["infos"] = {"action_mask": [[0, 1, 1]] * 2}
    with pytest.raises(qfleet.InputError, match="actions holds one that its action_mask forbids"):
        read_demonstrations([episode], spec_of(toy("Masked")))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.full
def test_what_minari_does_by_itself_is_named(tmp_path, monkeypatch, capsys):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for name, env in (("screens-v0", Screens()), ("masked-v0", Masked())):
        collector = minari.DataCollector(env)
        collector.reset(seed=0)
        collector.step(1)
        collector.create_dataset(name)
    screens = spec_of("tests.accelerator.support:Screens")
    read_demonstrations("screens-v0", screens)
    assert "JPEG" in capsys.readouterr().err
    with pytest.raises(qfleet.InputError, match="record_infos=True"):
        read_demonstrations("masked-v0", spec_of(toy("Masked")))
    about = tmp_path / "screens-v0/data/metadata.json"
    about.write_text(about.read_text().replace(minari.__version__, "0.1.0"))
    with pytest.raises(qfleet.InputError, match=r"Minari cannot read it.*does not support"):
        read_demonstrations("screens-v0", screens)
