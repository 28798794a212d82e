"""Choosing an engine, and what each refuses before anything is made."""

import pytest

import qfleet
from qfleet.agents.algorithm import Algorithm
from qfleet.launch.engine import ENGINES
from qfleet.training import resolved_config
from tests.support import TINY, Command, toy, train_tiny

BANDIT = TINY | {"env": toy("Bandit")}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"launch": "locl"}, "Did you mean 'local'"),
        ({"launch": "ray", "replay": "reverb"}, "launch=ray cannot use replay=reverb"),
        ({"replay": "flashbax"}, "Use replay=embedded or reverb"),
        ({"agent": "pqn", "replay": "reverb"}, "keeps no replay. Leave out replay=reverb"),
        ({"data": "log.csv", "replay": "reverb"}, "only a learner, so no replay=reverb"),
        ({"address": "auto"}, "address names a Ray cluster"),
        ({"private_network": True}, "private_network needs"),
        ({"launch": "compiled", "discounts": (0.5, 0.9)}, "cannot have discounts"),
        ({"data": "log.csv", "launch": "ray"}, "only a learner, so no launch=ray"),
        ({"data": "log.csv", "actors": 2}, "only a learner, so no several actors"),
        ({"data": "log.csv", "env": None, "stop_at_return": 1}, "stop_at_return needs an env"),
    ],
)
def test_an_engine_refuses_what_it_cannot_do(settings, words):
    with pytest.raises(qfleet.InputError, match=words):
        resolved_config(None, BANDIT | settings)


@pytest.mark.parametrize(
    ("launch", "table"), [("local", "embedded"), ("ray", "embedded"), ("launchpad", "reverb")]
)
def test_a_dry_run_needs_no_engine_installed_and_writes_nothing(run_dir, launch, table):
    assert resolved_config(None, BANDIT | {"launch": launch, "run_dir": run_dir}).replay == table
    assert not run_dir.exists()


def test_a_start_traces_the_networks_shapes_only_once(run_dir, monkeypatch):
    keys, init = [], Algorithm.init
    monkeypatch.setattr(Algorithm, "init", lambda self, key: keys.append(key) or init(self, key))
    train_tiny(run_dir, steps=200)
    assert len(keys) == 2  # For the shapes, and for the learner's first parameters.


def test_the_engines_are_listed_without_importing_one(tmp_path):
    modules = {"jax", *(entry.engine.partition(":")[0] for entry in ENGINES.values())}
    script = f"import sys, qfleet.launch.engine; assert not {modules} & sys.modules.keys()"
    with Command(tmp_path, "-c", script) as command:
        assert command.finish() == 0, command.output
