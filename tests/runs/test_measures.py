"""Measures: their texts, their arithmetic, and each place in which they show."""

import json

import gymnasium
import numpy as np
import pytest
from scipy import stats

import qfleet
from qfleet.actors.measuring import score_of
from qfleet.cli import main
from qfleet.config.measures import Limit, Quantity
from qfleet.messages import Measure
from tests.runs.roads import Road, cautious, tenders
from tests.support import LAUNCHPAD, RAY, in_full_only, last_state, same_arrays, train_tiny

MEASURES = ("wear", "fast", "wear/stretches")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("lost/demand<=0.02", (("lost", "demand"), 1, 0.02)),
        (" lost sales / demand ≤ 2 % ", (("lost sales", "demand"), 1, 0.02)),
        ("served>=-1e3", (("served", None), -1, -1000)),
    ],
)
def test_a_limit_is_read_as_people_write_it(text, limit):
    assert Limit.parse(text) == limit


@pytest.mark.parametrize("text", ["lost", "lost=1", "a/b/c<=1", "<=1", "lost<=nan", "1<=a<=2"])
def test_any_other_limit_is_refused(run_dir, text):
    with pytest.raises(qfleet.InputError, match="must be a measure, then <= or >="):
        train_tiny(run_dir, Road, limits=text)
    assert not run_dir.exists()


def test_a_ratios_interval_is_the_bootstraps():
    random = np.random.default_rng(0)
    demand = random.gamma(2, 10, 800)
    lost = demand * random.beta(1, 9, 800)
    score = score_of(Quantity("a", "b"), {"a": list(lost), "b": list(demand)}, Measure())
    resampled = stats.bootstrap(
        (lost, demand), lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, n_resamples=2000
    )
    assert score.mean == pytest.approx(lost.sum() / demand.sum())
    assert score.margin == pytest.approx(1.96 * resampled.standard_error, rel=0.1)
    assert score_of(Quantity("a", "b"), {"a": [1, 2], "b": [0, 0]}, Measure()) is None


def in_a_vector():
    return gymnasium.vector.SyncVectorEnv([Road] * 4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        in_full_only(pytest.param({"vectorization": "workers", "actors": 2})),
        in_full_only(pytest.param({"env": in_a_vector})),
        in_full_only(pytest.param({"agent": "pqn"})),
        in_full_only(LAUNCHPAD),
        in_full_only(RAY),
    ],
)
def test_each_player_is_measured(run_dir, settings):
    own = {"env": Road, "run_dir": run_dir, "steps": 1000, "progress": False, "eval_episodes": 200}
    summary = qfleet.train(**own | settings, measures=MEASURES, rule=cautious).summary
    for prefix, player in (("", "eval"), ("rule_", "rule"), ("random_", "random")):
        means = {name: x["mean"] for name, x in summary[f"{prefix}measures"].items()}
        assert means["fast"] == pytest.approx(summary[f"{player}_return"])
        assert means["wear/stretches"] == pytest.approx(means["wear"] / 10)
    for prefix, wear in (("rule_", 5 * 0.3**2), ("random_", 2.5)):
        low, high = summary[f"{prefix}measures"]["wear"]["interval"]
        assert abs((low + high) / 2 - wear) < high - low < wear


def test_they_show_wherever_the_return_does_and_change_no_training(run_dir, tmp_path, capsys):
    settings = {"eval_every": 200, "eval_episodes": 5, "eval_epsilon": 0.5}
    plain = train_tiny(tmp_path / "plain", Road, **settings)
    assert "measures" not in plain.summary
    result = train_tiny(run_dir, Road, measures=MEASURES, progress=True, **settings)
    assert same_arrays(last_state(run_dir), last_state(plain.run_dir))
    assert "wear/stretches" in capsys.readouterr().err
    np.testing.assert_equal(result.metrics["measure/fast"], result.metrics["eval_return"])
    assert "wear/stretches" in qfleet.plot(result, output=tmp_path / "x.svg").read_text()

    played = qfleet.evaluate(plain, measures=["fast"], episodes=7)
    assert played["measures"]["fast"]["mean"] == pytest.approx(played["mean_return"])
    assert "fast per episode: " in repr(played)
    compared = qfleet.compare(result, cautious, episodes=7)
    assert "wear/stretches" in repr(compared)
    assert "wear/stretches" in compared._repr_html_()
    assert main(["eval", str(run_dir), "--env", "tests.runs.roads:Road", "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["measures"]) == set(MEASURES)


def test_a_simulation_gives_its_own(run_dir):
    summary = train_tiny(run_dir, tenders, measures="smoke", eval_episodes=100).summary
    assert summary["random_measures"]["smoke"]["mean"] == pytest.approx(5, abs=0.5)


def test_a_name_that_is_absent_or_no_number_is_refused(run_dir):
    with pytest.raises(qfleet.InputError, match="is measured, but info had no such name"):
        train_tiny(run_dir, Road, measures="waer")
    with pytest.raises(qfleet.InputError, match="must be one finite number"):
        train_tiny(run_dir, Road, measures="note")
