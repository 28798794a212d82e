"""A table that cannot fit is refused before the run starts."""

import pytest

import qfleet
from qfleet.config.layers import new_config
from qfleet.replay import capacity
from qfleet.replay.table import ItemKind, Layout

LAYOUT = Layout({"x": ("uint8", (1000,))}, {"s_tm1": 1, "s_t": 1}, {})


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """A container's limit of 200 MB."""
    monkeypatch.setattr(capacity, "_CONTROL_GROUP", tmp_path)
    (tmp_path / "memory.max").write_text("200000000\n")
    return tmp_path / "memory.max"


def config_of(**settings):
    return new_config("cartpole", {"steps": 10**6, "max_replay_size": 10**6} | settings)


def test_a_containers_limit_counts(limit):
    with pytest.raises(qfleet.InputError, match=r"needs 1\.0 GB, and this machine has 0\.2 GB"):
        capacity.check_memory(config_of(), LAYOUT)
    limit.write_text("max\n")
    capacity.check_memory(config_of(), LAYOUT)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"steps": 1000}, "too small to fill it"), ({"replay_compression": True}, "as plain as")],
)
def test_a_table_that_may_yet_fit_gets_a_warning(limit, capsys, settings, words):
    capacity.check_memory(config_of(**settings), LAYOUT)
    assert words in capsys.readouterr().err


def test_a_table_that_is_allocated_whole_is_refused_whatever_the_budget(limit):
    footprint = capacity.Footprint(1000, is_preallocated=True)
    with pytest.raises(qfleet.InputError, match="Lower max_replay_size to 140,000"):
        capacity.check_memory(config_of(steps=1000), LAYOUT, footprint=footprint)


def test_rollouts_need_no_table(limit, capsys):
    layout = Layout(LAYOUT.observation, LAYOUT.pointers, {}, kind=ItemKind.ROLLOUT)
    capacity.check_memory(config_of(), layout)
    assert not capsys.readouterr().err
