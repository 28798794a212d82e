"""Logs that meet an environment's own spaces, or that come from Minari."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from qfleet.envs.spaces import make_spec
from qfleet.envs.table_observations import in_environment
from qfleet.logs.reading import read_log_for
from tests.agents.tasks import Guarded
from tests.logs import tabular
from tests.logs.short_runs import exported, learn, output_of

NEST = spaces.Dict(speed=spaces.Box(-9e9, 9e9, (2,), np.float64), gear=spaces.Discrete(5))
ROWS = [
    {"speed_0": 1e9 + n, "speed_1": n, "gear": n, "action": 2 * n, "reward": 1, "terminated": 1}
    for n in range(2)
]


def test_a_dict_is_packed_as_the_log_had_its_columns(tmp_path):
    log = tabular.read(tabular.write(tmp_path / "log.csv", ROWS))
    spec = in_environment(log.spec, make_spec(NEST, spaces.Discrete(3), {}))
    shown = [{"gear": n, "speed": np.array([1e9 + n, n])} for n in range(2)]
    np.testing.assert_equal(spec.stack(shown, [{}]), {"observation": [[-0.5, 0, 0], [0.5, 1, 1]]})
    np.testing.assert_equal(spec.stack(shown, [{}]), log.observations)
    assert spec.actions.for_each_env(np.arange(2)) == [0, 2]
    with pytest.raises(qfleet.InputError, match="actions, 0, 2, are not all in the environment's"):
        in_environment(log.spec, make_spec(NEST, spaces.Discrete(2), {}))


def test_another_log_is_read_by_the_names_and_categories_of_the_first(tmp_path, capsys):
    rows = [row | {"site": site} for row, site in zip(ROWS, "ab", strict=True)]
    spec = tabular.read(tabular.write(tmp_path / "first.csv", rows)).spec
    other = [{"Site": site, "note": 1} | dict(reversed(ROWS[1].items())) for site in "bc"]
    log = read_log_for(spec, str(path := tabular.write(tmp_path / "other.csv", other)))
    np.testing.assert_equal(log.observations["observation"], [[0.5, 1, 1, 1], [0.5, 1, 1, np.nan]])
    assert "line 3: Site is 'c', which the policy does not know" in capsys.readouterr().err
    with pytest.raises(qfleet.InputError, match="no column gear, which the policy needs"):
        read_log_for(spec, str(tabular.write(path, tabular.without(other, "gear"))))


@pytest.mark.full
def test_masks_hold_from_a_log_into_its_environment(run_dir, tmp_path, capsys):
    random, rows = np.random.default_rng(0), []
    for index, cue in enumerate(random.integers(3, size=600)):
        allowed = [cue, (cue + 2) % 3]
        row = {"cue": cue, "allowed": "|".join(map(str, allowed)), "action": random.choice(allowed)}
        rows.append(row | {"reward": int(row["action"] == cue), "terminated": index % 3 == 2})
    path = tabular.write(tmp_path / "log.csv", rows)
    assert learn(run_dir, path, env=Guarded).summary["eval_return"] == 3
    assert qfleet.resume(run_dir, steps=700).summary["eval_return"] == 3
    policy = qfleet.load(run_dir)
    assert policy(1, [1, 0, 0]) == policy({"cue": 1}, [1, 0, 0]) == 0
    shown = {"observation": np.int32([1, 1]), "action_mask": np.array([[1, 1, 0], [1, 0, 0]], bool)}
    assert exported(run_dir).run(["action"], shown)[0].tolist() == [1, 0]
    assert "better than the logger." in output_of(capsys, "eval", run_dir, "--data", path).out


@pytest.mark.full
def test_a_minari_dataset_is_a_log(run_dir, tmp_path, monkeypatch, capsys):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env = gymnasium.make("FrozenLake-v1", desc=["SF", "HG"], is_slippery=False)
    collector, random = minari.DataCollector(env), np.random.default_rng(0)
    for seed in range(100):
        collector.reset(seed=seed)
        while not any(collector.step(random.integers(4))[2:4]):
            pass
    learn(run_dir, collector.create_dataset("lake/random-v0"), discount=0.8)
    qfleet.resume(run_dir, steps=700)
    assert qfleet.load(run_dir)(np.arange(2)).tolist() == [2, 1]
    worth = json.loads(output_of(capsys, "eval", run_dir, "--data", "lake/random-v0", "--json").out)
    assert worth["episodes"] == 20
    assert worth["interval"][0] < 1 < worth["interval"][1]


def test_a_minari_dataset_cannot_have_code_called(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    made = tmp_path / "made"
    spec = gymnasium.envs.registration.EnvSpec("A-v0", "os:mkdir", kwargs={"path": str(made)})
    (tmp_path / "set-v0/data").mkdir(parents=True)
    metadata = {"env_spec": spec.to_json(), "data_format": "hdf5"}
    (tmp_path / "set-v0/data/metadata.json").write_text(json.dumps(metadata))
    for name in ("set-v0", str(tmp_path / "set-v0")):
        with pytest.raises(qfleet.InputError, match="does not state its spaces"):
            tabular.read(name)
    assert not made.exists()


@pytest.mark.full
def test_a_small_log_trains_whole_for_each_seed_and_is_plotted(run_dir, tmp_path, capsys):
    path = tabular.write(tmp_path / "log.csv", tabular.play(20))
    out = output_of(capsys, "train", "--data", path, "--run-dir", run_dir, "--seeds", 0, 1).out
    assert out.count("cannot tell what the saved policy is worth") == 2
    assert "Wrote" in output_of(capsys, "plot", run_dir).out
    again = tmp_path / "again"
    output_of(capsys, "train", run_dir / "seed-1/config.toml", "--run-dir", again)
    shown = {"wear": "worn"}
    np.testing.assert_equal(*(qfleet.load(x).q_values(shown) for x in (again, run_dir / "seed-1")))
    learn(
        tmp_path / "next", path, init_from=again, steps=10, learning_rate=0, hidden_sizes=(64, 64)
    )
    np.testing.assert_allclose(
        *(qfleet.load(x).q_values(shown) for x in (again, tmp_path / "next"))
    )
