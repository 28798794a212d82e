import pytest

from tests.support import LAUNCHPAD, LOCAL, RAY, REVERB, in_full_only, rows_of, toy, train_tiny

CORNERS = [(1, 32, 8, 1), (256, 0.25, 1, 1), (256, 32, 1, 100), (1, 0.25, 8, 100)]
GRID = [
    pytest.param(*case, marks=[] if case in CORNERS else [pytest.mark.full])
    for case in (
        (batch, ratio, envs, min_size)
        for batch in (1, 32, 256)
        for ratio in (0.25, 1, 32)
        for envs in (1, 8)
        for min_size in (1, 100)
    )
]


def check_ratio(run_dir, batch, ratio, envs, min_size, **settings):
    # One-step episodes, so that every step is an item and the count owed is exact.
    summary = train_tiny(
        run_dir,
        toy("Bandit"),
        steps=min_size + max(200, int(4.1 * batch / ratio)),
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
@pytest.mark.parametrize(("batch", "ratio", "envs", "min_size"), GRID)
def test_every_shape_finishes_at_its_ratio(run_dir, batch, ratio, envs, min_size, pairing):
    check_ratio(run_dir, batch, ratio, envs, min_size, **pairing)


@pytest.mark.parametrize("pairing", [in_full_only(LAUNCHPAD), in_full_only(RAY)])
@pytest.mark.parametrize("corner", CORNERS)
def test_across_processes(run_dir, corner, pairing):
    check_ratio(run_dir, *corner, actors=2, **pairing)


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_a_run_with_no_limit_learns_and_ends(run_dir, pairing):
    summary = train_tiny(run_dir, samples_per_insert=None, steps=3000, **pairing).summary
    assert summary["learner_steps"] > 0
    assert 3000 <= summary["env_steps"] < 3000 + 32
