import itertools

import pytest

from qfleet.config.layers import new_config
from qfleet.learners.coordinator import Coordinator
from qfleet.learners.learner import make_limiter
from qfleet.messages import BlockReport, Snapshot
from qfleet.replay.table import Layout
from tests.support import LAUNCHPAD, LOCAL, RAY, REVERB, in_full_only, rows_of, toy, train_tiny

CORNERS = [(1, 32, 8, 1), (256, 0.25, 1, 1), (256, 32, 1, 100), (1, 0.25, 8, 100)]


@pytest.mark.parametrize(
    ("batch", "ratio", "envs", "min_size"),
    list(itertools.product((1, 32, 256), (0.25, 1, 32), (1, 8), (1, 100))),
)
def test_every_shape_finishes_at_its_ratio(batch, ratio, envs, min_size):
    """An actor and the learner take turns at the coordinator, as in a local run."""
    settings = {"batch_size": batch, "samples_per_insert": ratio, "min_replay_size": min_size}
    config = new_config(None, {"env": "any", "block_steps": 8} | settings)
    limiter = make_limiter(config, Layout({}, {}, {}), envs)
    budget = budget_for(batch, ratio, min_size)
    coordinator = Coordinator(budget=budget, actors=1, limiter=limiter, snapshot=Snapshot(0, None))
    actor, block = coordinator.join(0), BlockReport(8 * envs, 8 * envs, [], 0, 0, 0)
    while not coordinator.is_finished():
        permit = coordinator.request_permit(actor, timeout=0)
        if permit:
            coordinator.report_block(actor, block)
        has_learned = coordinator.claim_call(timeout=0)
        assert permit or has_learned
        assert coordinator.env_steps >= min_size or not has_learned
    earned = ratio * (coordinator.env_steps - min_size)
    assert 0 <= earned - limiter.samples < max(batch, ratio * 8 * envs)
    assert limiter.achieved_ratio == pytest.approx(ratio, rel=0.3)


def budget_for(batch, ratio, min_size):
    return min_size + max(200, int(4.1 * batch / ratio))


def check_ratio(run_dir, batch, ratio, envs, min_size, **settings):
    # One-step episodes, so that every step is an item and the count owed is exact.
    summary = train_tiny(
        run_dir,
        toy("Bandit"),
        steps=budget_for(batch, ratio, min_size),
        batch_size=batch,
        samples_per_insert=ratio,
        envs_per_actor=envs,
        min_replay_size=min_size,
        **settings,
    ).summary
    earned = ratio * (summary["env_steps"] - min_size)
    largest_call = max(batch, ratio * 8 * envs)
    assert 0 <= earned - summary["learner_steps"] * batch < largest_call
    assert summary["samples_per_insert"] == pytest.approx(ratio, rel=0.3)
    assert all(row["learner_steps"] == 0 for row in rows_of(run_dir) if row["env_steps"] < min_size)


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(REVERB)])
@pytest.mark.parametrize("corner", CORNERS[:2])
def test_in_one_process(run_dir, corner, pairing):
    check_ratio(run_dir, *corner, **pairing)


@pytest.mark.parametrize("pairing", [in_full_only(LAUNCHPAD), in_full_only(RAY)])
@pytest.mark.parametrize("corner", CORNERS)
def test_across_processes(run_dir, corner, pairing):
    check_ratio(run_dir, *corner, actors=2, **pairing)


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_a_run_with_no_limit_learns_and_ends(run_dir, pairing):
    summary = train_tiny(run_dir, samples_per_insert=None, steps=1000, **pairing).summary
    assert summary["learner_steps"] > 0
    assert 1000 <= summary["env_steps"] < 1000 + 32
