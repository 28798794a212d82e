"""A new run that failed with nothing learned or saved gives way to the mended call."""

import pytest

import qfleet
from qfleet.agents import Head
from tests.runs.simulators import ONE_ENV
from tests.support import checkpoints_of, rows_of, summary_of, train_tiny
from tests.toy_envs import Bandit


class Breaking(Bandit):
    """Raises `error` once it has taken so many steps."""

    def __init__(self, steps=0, error="failure"):
        super().__init__()
        self.steps_left, self.error = steps, error

    def step(self, action):
        if not self.steps_left:
            raise {"failure": ZeroDivisionError, "interrupt": KeyboardInterrupt}[self.error]
        self.steps_left -= 1
        return super().step(action)


class BrokenLoss(Head):
    def loss(self, online, target, batch):
        raise ZeroDivisionError


BREAKING = ONE_ENV | {"env": Breaking, "max_copies": 1, "steps": 200}
MENDED = ONE_ENV | {"steps": 200}


@pytest.mark.parametrize("broken", [BREAKING, MENDED | {"agent": BrokenLoss}], ids=["env", "loss"])
def test_the_mended_call_takes_its_place_and_leaves_other_files(run_dir, broken):
    with pytest.raises(ZeroDivisionError):
        train_tiny(run_dir, **broken)
    assert checkpoints_of(run_dir)
    (run_dir / "notes.txt").write_text("mine")
    result = train_tiny(run_dir, **MENDED)
    assert (result.config.agent, result.summary["rewound_steps"]) == ("dqn", 0)
    assert rows_of(run_dir)[0]["env_steps"] < 100
    assert (run_dir / "notes.txt").read_text() == "mine"
    with pytest.raises(qfleet.InputError, match="already holds a run"):
        train_tiny(run_dir, **MENDED)


def test_so_do_the_seeds_that_were_waiting(run_dir):
    with pytest.raises(ZeroDivisionError):
        train_tiny(run_dir, seeds=[0, 1], **BREAKING)
    train_tiny(run_dir, seeds=[0, 1], **MENDED)
    assert summary_of(run_dir / "seed-1")["env_steps"] == 200


@pytest.mark.parametrize(
    ("keywords", "error"),
    [({"steps": 50}, ZeroDivisionError), ({"error": "interrupt"}, KeyboardInterrupt)],
)
def test_a_run_that_saved_steps_or_was_only_stopped_is_kept(run_dir, keywords, error):
    with pytest.raises(error):
        train_tiny(run_dir, **BREAKING, env_kwargs=keywords)
    with pytest.raises(qfleet.InputError, match="already holds a run"):
        train_tiny(run_dir, **MENDED)


def test_a_mark_does_not_give_away_a_run_that_has_learned(copy):
    (copy / ".false-start").touch()
    with pytest.raises(qfleet.InputError, match="already holds a run"):
        train_tiny(copy, **MENDED)
