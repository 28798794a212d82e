"""A table that cannot fit is refused before the run starts."""

import pytest

import qfleet
from qfleet.replay import capacity
from qfleet.runs.plan import plan_new


def test_a_containers_limit_counts(tmp_path, run_dir, monkeypatch):
    monkeypatch.setattr(capacity, "_CONTROL_GROUP", tmp_path)
    plan = plan_new("cartpole", {"run_dir": run_dir, "steps": 10**7, "max_replay_size": 10**7})
    (tmp_path / "memory.max").write_text("max\n")
    plan.with_table()
    (tmp_path / "memory.max").write_text("200000000\n")
    with pytest.raises(qfleet.InputError, match=r"this machine has 0\.2 GB"):
        plan.with_table()
