"""Limits: the best policy that keeps them, and plain words where none does."""

import numpy as np
import onnxruntime
import pytest

import qfleet
from qfleet.actors.scores import Score
from qfleet.cli import main
from qfleet.config.measures import Limit
from qfleet.messages import Measure
from qfleet.runs.calibration import Calibration
from tests.runs.roads import Road, cautious, fast_share_and_wear, tenders
from tests.support import LAUNCHPAD, RAY, REVERB, flags, summary_of, train_tiny

QUICK = {"steps": 8000, "samples_per_insert": 8, "hidden_sizes": (16,), "progress": False}


def assert_near_the_best(policy):
    share, wear = fast_share_and_wear(policy)
    assert share > 0.38  # The best has 0.5 and the rule 0.3. So few episodes need a wide margin.
    assert wear < 0.13


def test_the_best_policy_within_a_limit_is_found_and_exported(run_dir):
    result = qfleet.train(env=Road, run_dir=run_dir, limits="wear<=1.25", **QUICK)
    assert result.summary["keeps_limits"]
    assert not result.summary["random_keeps_limits"]
    assert_near_the_best(result.policy)
    session = onnxruntime.InferenceSession(qfleet.export(result))
    assert_near_the_best(lambda x: session.run(["action"], {"observation": x})[0])


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"limits": "wear<=1.25e6", "env_kwargs": {"unit": 1e6}}, id="large"),
        pytest.param({"limits": "wear>=-1.25e-5", "env_kwargs": {"unit": -1e-5}}, id="small"),
        pytest.param({"limits": "wear/stretches<=12.5%"}, id="ratio"),
        pytest.param({"limits": ("wear<=1.25", "fast<=9")}, id="slack"),
        pytest.param({"limits": "wear<=0.125", "env_kwargs": {"length": 0}}, id="endless"),
        pytest.param({"rule": cautious}, id="rule"),
        pytest.param({"agent": "rainbow"}, id="rainbow"),
        pytest.param({"agent": "qr-dqn", "num_quantiles": 8}, id="quantiles"),
        pytest.param({"vectorization": "workers", "actors": 2}, id="workers"),
        REVERB,
        LAUNCHPAD,
        RAY,
    ],
)
def test_it_is_found_in_any_units_by_any_engine_through_a_resume(run_dir, settings):
    qfleet.train(env=Road, run_dir=run_dir, **QUICK | {"limits": "wear<=1.25"} | settings)
    result = qfleet.resume(run_dir, steps=12_000)
    assert result.summary["keeps_limits"]
    assert_near_the_best(result.policy)


@pytest.mark.full
def test_it_is_found_among_candidates(run_dir):
    """The most pay for a smoke of 3.5 is 7.5. The best-paid tenders smoke 5, the cleanest pay 5."""
    result = qfleet.train(env=tenders, run_dir=run_dir, limits="smoke<=3.5", **QUICK)
    fresh = qfleet.evaluate(result, episodes=500)
    assert fresh["measures"]["smoke"]["mean"] < 3.6
    assert fresh["mean_return"] > 7.2


def test_a_limit_that_cannot_be_kept_is_no_success(run_dir, capsys):
    settings = QUICK | {"steps": 2000, "env_kwargs": {"wear": 0.5}, "progress": True}
    words = flags(env="tests.runs.roads:Road", run_dir=run_dir, limits="wear<=3", **settings)
    assert main(["train", *words]) == 1
    summary = summary_of(run_dir)
    assert summary["limits"]["wear<=3"]["miss"] == pytest.approx(2)
    assert "limit_missed" in summary["diagnoses"]
    assert "missed by 2" in "".join(capsys.readouterr())
    assert qfleet.report(run_dir).answer == "The policy does not keep its limits."


def test_calibration_finds_where_a_noisy_excess_ends():
    calibration, random = Calibration([Limit.parse("x<=1")]), np.random.default_rng(0)
    for _ in range(10):
        values = np.exp(0.7 - calibration.shift[0]) + random.normal(0, 0.2, 100)
        calibration.add({"x": Score.of(values.tolist(), Measure())}, 100)
        calibration.move(1000)
    assert calibration.shift[0] == pytest.approx(0.71, abs=0.04)


@pytest.mark.parametrize("settings", [{"memory": "gru"}, {"agent": "pqn"}])
def test_what_cannot_keep_a_limit_refuses_it(run_dir, settings):
    with pytest.raises(qfleet.InputError, match="limits"):
        qfleet.train(env=Road, run_dir=run_dir, limits="wear<=1", **settings)


@pytest.mark.full
def test_a_policy_goes_on_under_other_limits_or_none(tmp_path):
    first = train_tiny(tmp_path / "first", Road, limits="wear<=1.25")
    for name, limits in {"same": "wear<=1.25", "more": ("wear<=1", "fast<=4"), "none": ()}.items():
        summary = train_tiny(tmp_path / name, Road, init_from=first, limits=limits).summary
        assert len(summary.get("limits", ())) == {"same": 1, "more": 2, "none": 0}[name]
