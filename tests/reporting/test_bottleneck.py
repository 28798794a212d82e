"""The closing line, on runs in which one part is made far slower than all the others."""

import time

import pytest

from qfleet.reporting.progress import bottleneck
from tests.agents.tasks import Steady
from tests.support import LAUNCHPAD, LOCAL, RAY, in_full_only, train_tiny

FLEETS = [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)]
STEADY = "tests.agents.tasks:Steady"


class Sleepy(Steady):
    def step(self, action):
        time.sleep(0.004)
        return super().step(action)


def line_of(run_dir, env, **settings):
    if settings.get("launch") not in ("ray", "launchpad"):  # A fleet needs more steps to start up.
        settings = {"steps": 240, **settings}
    result = train_tiny(run_dir, env, **settings)
    return bottleneck(result.config, result.summary)


@pytest.mark.parametrize("pairing", FLEETS)
def test_a_slow_environment(run_dir, pairing):
    assert "the actors" in line_of(run_dir, "tests.reporting.test_bottleneck:Sleepy", **pairing)


@pytest.mark.full
@pytest.mark.parametrize("pairing", FLEETS)
def test_a_large_network(run_dir, pairing):
    settings = {"hidden_sizes": (512, 512), "samples_per_insert": 32, "batch_size": 64}
    assert "the learner" in line_of(run_dir, STEADY, **settings | pairing)


@pytest.mark.full
def test_long_evaluations(run_dir):
    assert "the evaluator" in line_of(run_dir, STEADY, eval_every=100, eval_episodes=2000)


def test_a_slow_callback(run_dir):
    line = line_of(run_dir, STEADY, on_metrics=lambda row: time.sleep(0.05))
    assert "none of the roles" in line
    assert "on_metrics" in line


@pytest.mark.full
def test_the_compiled_loop_is_not_called_the_learner(run_dir):
    pytest.importorskip("gymnax")
    settings = {"hidden_sizes": (512, 512), "samples_per_insert": 64, "batch_size": 64}
    assert "the compiled loop" in line_of(run_dir, "CartPole-v1", launch="compiled", **settings)
