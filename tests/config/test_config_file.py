"""Config files: those that people write, those that runs write, and those of earlier releases."""

import dataclasses
import re
import zlib

import pytest

from qfleet import InputError
from qfleet.agents.registry import AGENTS, SETTINGS
from qfleet.config import migrate, trust
from qfleet.config.config_file import config_text, dry_run_text, read_config, settings_text
from qfleet.config.layers import Layers, new_config, repeated_config, resumed_config, stored_config
from qfleet.config.presets import PRESETS
from qfleet.config.resolve import NO_FACTS, Facts
from qfleet.config.stored import read_policy_settings, restored_keywords, stored_form
from tests.support import ROOT

CLEAN = 'env = "CartPole-v1"\nsteps = 1000000\nn_step = 5\nsamples_per_insert = "none"\n'
STORED = ROOT / "tests/data/format-1"
FORK = {"env": "tests.toy_envs:Fork"}  # Stored code runs only if it is named again.


def saved(tmp_path, data):
    path = tmp_path / "run.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def from_file(tmp_path, data, facts=NO_FACTS, **given):
    return new_config(saved(tmp_path, data), given, facts)


def as_stored(tmp_path, config):
    return read_config(saved(tmp_path, config_text(config)))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("n_step", "n-step"),
        CLEAN.replace("none", "None"),
    ],
)
def test_files_as_people_save_them_give_the_same_run(tmp_path, data):
    config = from_file(tmp_path, data)
    assert config == from_file(tmp_path, CLEAN)
    assert (config.steps, config.n_step, config.samples_per_insert) == (10**6, 5, None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bach_size = 3", "line 5: Unknown setting 'bach_size'. Did you mean 'batch_size'"),
        ("batch_size = 2.5", "line 5: batch_size must be a whole number"),
        ("batch_size = true", "line 5: batch_size must be a whole number"),
        ("discount = nan", "line 5: discount must be a number"),
        ("discount = 0,9", "line 5"),
        ("n-step = 4", "line 5: n_step is set twice"),
        ("[learner]", "line 5: Unknown setting 'learner'"),
        ("preset = 3", "line 5: preset must be"),
        ('preset = "cartpol"', "Did you mean 'cartpole'"),
        ('given = "env"', "line 5: given must be a list"),
        ("format_version = 2", "Upgrade qfleet"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, f"{CLEAN}{line}\n")


def test_a_file_beats_the_agent_and_flags_beat_the_file(tmp_path):
    text = 'env = "any"\nn_step = 10\nbatch_size = 7\n'
    config = from_file(tmp_path, text, agent="r2d2", batch_size=9)
    assert (config.n_step, config.batch_size, config.memory) == (10, 9, "lru")
    assert config.given == {"env": "any", "n_step": 10, "batch_size": 9, "agent": "r2d2"}


def test_a_persons_file_is_theirs_whatever_it_names(tmp_path):
    given = {"env": "any", "replay": "embedded", "progress": True, "adam_epsilon": 1e-8}
    given |= {"sigma_zero": 0.5, "noop_max": 30, "eval_epsilon": 0.0}
    assert from_file(tmp_path, settings_text(given)) == new_config(None, {"env": "any"})


def test_a_file_may_lie_over_a_preset(tmp_path):
    config = from_file(tmp_path, settings_text({"n_step": 7, "epsilon": None}, "cartpole"))
    assert config == new_config("cartpole", {"n_step": 7})
    assert config.preset == "cartpole"


@pytest.mark.parametrize(
    ("preset", "agent"),
    [*((preset, "rainbow") for preset in PRESETS), *(("cartpole", agent) for agent in AGENTS)],
)
def test_a_written_config_is_complete_and_reads_back_the_same(tmp_path, preset, agent):
    kwargs = {"name": 'a "b"\n[c]', "sizes": [1, 2], "rooms": [{"a": 1}]}
    config = new_config(preset, {"agent": agent, "env_kwargs": kwargs, "seed": 2**60 + 1})
    trust.remember(stored_form(config))  # As a run does.
    again = from_file(tmp_path, config_text(config))
    assert (again, again.given, again.preset) == (config, config.given, preset)
    stored = read_config(tmp_path / "run.toml")
    assert stored.keys() | {"run_dir"} == config.flat().keys()
    assert config_text(stored_config(stored)) == config_text(config)


@pytest.mark.parametrize("facts", [NO_FACTS, Facts(image_size=7056), Facts(is_self_play=True)])
@pytest.mark.parametrize("write", [config_text, dry_run_text])
def test_a_whole_config_gives_its_own_values_whatever_the_facts(tmp_path, write, facts):
    config = new_config(None, {"env": "any", "steps": 9000}, Facts(image_size=7056))
    assert from_file(tmp_path, write(config), facts) == config


def test_a_dry_run_shows_origins_and_hides_what_may_be_a_secret(tmp_path):
    kwargs = {"token": "s3cr3t-t0ken", "size": 3}
    text = dry_run_text(new_config("acrobot", {"agent": "c51", "env_kwargs": kwargs, "actors": 2}))
    origins = dict(re.findall(r"(?m)^(\w+) = .* # (.*)", text))
    assert origins["agent"] == "given"
    assert origins["n_step"] == "agent c51"
    assert origins["discount"] == "preset acrobot"
    assert origins["exploration"] == "auto: for several actors"
    assert origins["seed"] == "default"
    assert "s3cr3t" not in text
    with pytest.raises(InputError, match=r"'token'.*Pass it again"):
        restored_keywords(from_file(tmp_path, text).env_kwargs)
    again = from_file(tmp_path, text, env_kwargs={"token": kwargs["token"]})
    assert restored_keywords(again.env_kwargs) == kwargs


@pytest.mark.parametrize("preset", [None, "cartpole"])
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"batch_size": 7}, {"agent": "rainbow", "noisy": False}),
        ({"n_step": 2}, {"agent": "r2d2"}),
        ({}, {"agent": "soft-q"}),
        ({}, {"agent": "dqfd", "demonstrations": "shown.npz"}),
        ({"agent": "rainbow"}, {"agent": "dqn"}),
        ({"agent": "rainbow"}, {"noisy": False}),
        ({"agent": "r2d2"}, {"agent": "dqn"}),
        ({"actors": 2}, {"epsilon_end": 0.3}),
        ({"steps": 5000}, {"steps": 10**6}),
    ],
    ids=str,
)
def test_a_runs_config_with_flags_is_its_command_with_those_flags(tmp_path, preset, first, then):
    first = {"env": "CartPole-v1"} | first
    for write in (config_text, dry_run_text):
        config = from_file(tmp_path, write(new_config(preset, first)), **then)
        assert config == new_config(preset, first | then)


def test_what_was_given_for_another_agent_or_engine_is_left_behind(tmp_path):
    first = {"agent": "dqfd", "margin": 2, "launch": "ray", "address": "auto", "replay": "embedded"}
    text = config_text(new_config("cartpole", first))
    then, facts = {"agent": "dqn", "launch": "launchpad"}, Facts(tables=("reverb",))
    assert from_file(tmp_path, text, facts, **then) == new_config("cartpole", then, facts)
    resumed = resumed_config(
        read_config(tmp_path / "run.toml"), {"launch": "launchpad"}, ("reverb",)
    )
    assert (resumed.replay, resumed.address) == ("reverb", None)


@pytest.mark.parametrize("flags", [{}, {"agent": "r2d2"}, {"steps": 1000}])
def test_a_value_that_is_edited_by_hand_holds(tmp_path, flags):
    text = config_text(new_config(None, {"env": "any"})).replace("n_step = 2 ", "n_step = 10")
    assert from_file(tmp_path, text, **flags).n_step == 10
    assert resumed_config(read_config(tmp_path / "run.toml"), {}).n_step == 10


def test_epsilon_and_exploration_may_be_edited_together(tmp_path):
    config = new_config("cartpole", {"agent": "rainbow", "actors": 2})
    edited = dataclasses.replace(config, epsilon=None, exploration="ladder")
    assert from_file(tmp_path, config_text(edited)) == edited


def test_a_larger_budget_does_not_rewind_schedules_and_the_network_cannot_change(tmp_path):
    first = new_config(None, {"env": "x", "steps": 1000})
    stored = as_stored(tmp_path, first)
    config = resumed_config(stored, {"steps": 9000, "n_step": "auto"})
    assert (config.epsilon_decay_steps, config.importance_sampling_anneal_steps) == (500, 1000)
    assert config == dataclasses.replace(first, steps=9000)
    assert config.given == {"env": "x", "steps": 9000}
    with pytest.raises(InputError, match="hidden_sizes cannot change"):
        resumed_config(stored, {"hidden_sizes": [3]})


@pytest.mark.parametrize(
    ("first", "change", "exploration", "epsilon"),
    [
        ({"actors": 2}, {"epsilon_end": 0.3}, "schedule", None),
        ({"actors": 2}, {"epsilon_end": 0.05}, "ladder", None),
        ({"epsilon": 0.1}, {"exploration": "ladder"}, "ladder", None),
        ({"epsilon": 0.1}, {"epsilon_start": 1}, "schedule", 0.1),
    ],
)
def test_a_resume_explores_in_a_new_way_only_for_a_new_value(
    tmp_path, first, change, exploration, epsilon
):
    config = resumed_config(as_stored(tmp_path, new_config(None, {"env": "x"} | first)), change)
    assert (config.exploration, config.epsilon) == (exploration, epsilon)


def test_a_command_that_is_repeated_goes_on_with_its_own_run_only(tmp_path):
    config = new_config("cartpole", {"actors": 2})
    stored = as_stored(tmp_path, config)
    assert repeated_config(stored, Layers.of("cartpole", {"actors": 2})) == config
    assert repeated_config(stored, Layers.of(tmp_path / "run.toml", {})).given == {"actors": 2}
    with pytest.raises(InputError, match="holds a run on CartPole-v1"):
        repeated_config(stored, Layers.of("acrobot", {}))


def test_keywords_come_back_as_they_were_and_are_overridden_one_by_one(tmp_path):
    kwargs = {"shape": (3, [4, None]), "map": {"start": (0,)}, "size": 1}
    text = config_text(new_config("cartpole", {"env_kwargs": kwargs}))
    config = from_file(tmp_path, text, env_kwargs={"size": 2})
    assert restored_keywords(config.env_kwargs) == kwargs | {"size": 2}
    text = config_text(new_config("cartpole", {"env_kwargs": {"walls": [{1, 2}]}}))
    with pytest.raises(InputError, match=r"'walls'.*Pass it again"):
        restored_keywords(from_file(tmp_path, text).env_kwargs)


def test_what_an_earlier_release_lacked_is_as_it_was_then():
    assert "normalize_rewards" not in (STORED / "embedded/config.toml").read_text()
    stored = read_config(STORED / "embedded/config.toml")
    config = new_config(STORED / "embedded/config.toml", FORK)
    assert config == stored_config(stored)
    assert stored.keys() == stored_form(config).keys()
    assert (config.normalize_rewards, config.learning_rate_schedule) == (False, "constant")
    assert (config.action_mask, config.cooperative, config.given) == ("action_mask", True, FORK)
    assert migrate.filled_in(stored) == stored


def test_an_old_true_is_the_old_normaliser_and_a_new_one_is_not(tmp_path):
    assert read_config(STORED / "compressed/config.toml")["normalize_observations"] == "variance"
    policy = read_policy_settings({"agent": "dqn", "normalize_observations": True})
    assert (policy["normalize_observations"], policy["layer_norm"]) == ("variance", False)
    text = config_text(new_config("acrobot", {}))
    text = text.replace("normalize_observations = false", "normalize_observations = true")
    assert from_file(tmp_path, text).normalize_observations == "auto"


def test_another_agent_brings_its_parts_to_a_config_that_marks_nothing():
    config = new_config(STORED / "embedded/config.toml", FORK | {"agent": "rainbow"})
    assert (config.dueling, config.noisy, config.distributional) == (True, True, True)
    assert read_config(STORED / "qr-rainbow/config.toml")["epsilon"] == 0
    assert new_config(STORED / "qr-rainbow/config.toml", FORK | {"agent": "dqn"}).epsilon is None


@pytest.mark.parametrize(("stored", "expected"), [(3, 5), (8, 5), (10, 10)])
def test_but_not_over_a_value_that_no_default_or_preset_has(tmp_path, stored, expected):
    text = (STORED / "embedded/config.toml").read_text()
    text = re.sub(r"(?m)^n_step = .*", f"n_step = {stored}", text)
    assert from_file(tmp_path, text, **FORK, agent="r2d2").n_step == expected


def test_the_table_of_absent_settings_is_frozen():
    """Stored runs rest on every entry. New ones go at its end, which this leaves free."""
    assert migrate.ABSENT.keys() <= SETTINGS.keys()
    assert zlib.crc32(repr(list(migrate.ABSENT.items())[:127]).encode()) == 899849457
