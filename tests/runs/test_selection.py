"""Which policy a run keeps."""

import numpy as np
import pytest

import qfleet
from qfleet.config.settings import Config
from qfleet.messages import Snapshot
from qfleet.runs.selection import PolicySelection, mean_of_worst
from qfleet.system.tensors import read_tensors, write_tensors
from tests.support import train_tiny

SAFE, RISKY = [0.5] * 4, [-1.0, 1.0, 2.0, 3.0]


@pytest.mark.parametrize(
    ("share", "expected"), [(1, 1.25), (0.5, 0), (0.375, -1 / 3), (0.25, -1), (0.01, -1)]
)
def test_the_mean_of_the_worst_share(share, expected):
    assert mean_of_worst(RISKY[::-1], share) == pytest.approx(expected)


@pytest.mark.parametrize("evaluations", [(SAFE, RISKY), (RISKY, SAFE)])
@pytest.mark.parametrize(("cvar", "kept"), [(1, RISKY), (0.25, SAFE)])
def test_the_best_is_by_the_measure_that_the_policy_acts_on(tmp_path, evaluations, cvar, kept):
    config, path = (
        Config(env="any", agent="iqn", own={"cvar": cvar}),
        tmp_path / "policy.safetensors",
    )
    selection = PolicySelection(config, path, {}, Snapshot(0, {"w": np.zeros(1)}), steps=0)
    for version, returns in enumerate(evaluations):
        selection.offer(Snapshot(version, {"w": np.zeros(1)}), returns)
    about = read_tensors(path).about
    assert about["learner_steps"] == evaluations.index(kept)
    assert about["eval_return"] == np.mean(kept)


@pytest.mark.full
def test_a_resume_with_a_new_cvar_saves_the_policy_that_it_scores(run_dir):
    sizes = dict.fromkeys(["num_quantiles", "target_quantiles", "acting_quantiles", "cosines"], 4)
    train_tiny(run_dir, "tests.agents.tasks:Gamble", agent="iqn", cvar=0.25, steps=200, **sizes)
    path = run_dir / "policy.safetensors"
    saved = read_tensors(path)
    params = {name.removeprefix("params/"): x for name, x in saved.arrays.items()}
    write_tensors(path, {"params": params}, saved.about | {"eval_return": 100})  # None can beat it.
    qfleet.resume(run_dir, steps=600, cvar=1)
    assert read_tensors(path).about["settings"]["cvar"] == 1


@pytest.mark.parametrize(
    ("against_random", "against_kept", "is_kept"),
    [
        ([1, 1, 1, 0], [1, -1], True),
        ([1] * 79 + [0] * 21, [1] * 24 + [-1] * 26, True),  # No worse than chance would make it.
        ([1, 0], [1, -1], False),
        ([1], [0, -1], False),
    ],
)
def test_in_self_play_the_newest_is_kept_unless_it_is_surely_worse(
    tmp_path, against_random, against_kept, is_kept
):
    path, params = tmp_path / "policy.safetensors", {"w": np.zeros(1)}
    selection = PolicySelection(Config(env="any"), path, {}, Snapshot(0, params), 0, True)
    selection.offer(Snapshot(1, params), [1, 1, 1, 1, 0])
    games = ((x * 200)[:200] for x in (against_random, against_kept))
    selection.offer(Snapshot(2, params), *games)
    assert read_tensors(path).about["learner_steps"] == 1 + is_kept
