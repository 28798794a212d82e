import dataclasses

import pytest

from qfleet import InputError
from qfleet.actors.exploration import epsilons
from qfleet.agents.registry import AGENTS
from qfleet.config.files import config_text, read_config
from qfleet.config.layers import new_config, resumed_config
from qfleet.config.presets import PRESETS
from qfleet.config.settings import Config
from qfleet.config.stored import restored_keywords

CLEAN = 'env = "CartPole-v1"\nsteps = 1000000\nn_step = 5\nsamples_per_insert = "none"\n'


def from_file(tmp_path, data, **given):
    path = tmp_path / "run.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return new_config(path, given)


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
        ("format_version = 2", "Upgrade qfleet"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, f"{CLEAN}{line}\n")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"agent": "rainbw"}, "Did you mean 'rainbow'"),
        ({"steps": 0}, "at least 1"),
        ({"hidden_sizes": [64, 0]}, "at least 1"),
        ({"samples_per_insert": 0}, "above 0"),
        ({"launch": "launchpad", "replay": "embedded"}, "Use replay=reverb"),
        ({"private_network": True}, "needs launch=launchpad"),
        ({"min_replay_size": 10, "max_replay_size": 9}, "could never start"),
    ],
)
def test_impossible_settings_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        new_config("cartpole", given)


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("preset", PRESETS)
def test_a_written_config_is_complete_and_reads_back_the_same(tmp_path, preset, agent):
    kwargs = {"name": 'a "b"\n[c]', "sizes": [1, 2]}
    in_one = {} if AGENTS[agent].has_replay else {"launch": "local", "samples_per_insert": 2}
    config = new_config(preset, {"agent": agent, "env_kwargs": kwargs, "seed": 2**60 + 1} | in_one)
    assert from_file(tmp_path, config_text(config), env=config.env) == config
    written = read_config(tmp_path / "run.toml").keys() | {"run_dir"}
    assert (
        written
        == {field.name for field in dataclasses.fields(Config)} - {"own"} | config.own.keys()
    )


def test_flags_beat_the_file_and_another_agent_brings_its_own_parts(tmp_path):
    text = config_text(new_config("cartpole", {"batch_size": 7}))
    config = from_file(tmp_path, text, agent="rainbow", launch="launchpad", noisy=False)
    assert (config.batch_size, config.replay) == (7, "reverb")
    assert (config.dueling, config.distributional, config.noisy) == (True, True, False)


@pytest.mark.parametrize(
    ("given", "exploration", "epsilon"),
    [
        ({}, "schedule", None),
        ({"actors": 2}, "ladder", None),
        ({"actors": 2, "epsilon_end": 0.1}, "schedule", None),
        ({"agent": "rainbow"}, "schedule", 0),
        ({"agent": "rainbow", "epsilon": 0.1}, "schedule", 0.1),
        ({"agent": "rainbow", "exploration": "ladder"}, "ladder", None),
        ({"agent": "rainbow", "noisy": False}, "schedule", None),
        ({"epsilon": 0}, "schedule", 0),
        ({"agent": "rainbow", "actors": 2}, "schedule", 0),
    ],
)
def test_which_exploration_holds(given, exploration, epsilon):
    config = new_config("cartpole", given)
    assert (config.exploration, config.epsilon) == (exploration, epsilon)


LADDER = [0.4, 0.4**8]  # Ape-X's, for two environments.


@pytest.mark.parametrize(
    ("given", "is_self_play", "first", "last"),
    [
        ({}, False, 1, [0.05]),
        ({"actors": 2}, False, 1, LADDER),
        ({"novelty_bonus": 1}, False, 0.1, [0.1]),
        ({"novelty_bonus": 1, "actors": 2}, False, 1, LADDER),
        ({"novelty_bonus": 1, "actors": 2, "epsilon": 0.2}, False, 0.2, [0.2, 0.2]),
        ({"agent": "dqfd", "demonstrations": "shown.npz", "actors": 2}, False, 0.01, [0.01] * 2),
        ({"agent": "qr-rainbow"}, False, 1, [0]),
        ({"noisy": True}, False, 1, [0]),
        ({"agent": "soft-q"}, False, 1, [0]),
        ({"agent": "rainbow", "noisy": False}, False, 1, [0.05]),
        ({"agent": "rainbow", "epsilon": 0}, False, 0, [0]),
        ({"agent": "rainbow", "actors": 2}, False, 1, LADDER),
        ({"agent": "boot-dqn", "actors": 2}, False, 0, [0, 0]),
        ({}, True, 1, [0.3]),
        ({"actors": 2}, True, 1, [0.3, 0.3]),
        ({"novelty_bonus": 1}, True, 1, [0.3]),
        ({"novelty_bonus": 1, "actors": 2}, True, 1, [0.3, 0.3]),
        ({"agent": "rainbow"}, True, 1, [0.3]),
        ({"actors": 2, "exploration": "ladder"}, True, 1, LADDER),
        ({"epsilon": 0.1}, True, 0.1, [0.1]),
    ],
)
def test_with_no_preset_actors_explore_as_the_config_says(given, is_self_play, first, last):
    given = {"env": "any", "envs_per_actor": 1} | given
    config = new_config(None, given, (), is_self_play=is_self_play)
    at_end = [epsilons(config, slot, config.steps).item() for slot in range(config.actors)]
    assert epsilons(config, 0, 0) == pytest.approx([first])
    assert at_end == pytest.approx(last)
    assert (config.exploration == "ladder") == (last == LADDER)


def test_a_noisy_agents_epsilon_of_zero_is_not_handed_to_another_agent(tmp_path):
    stored = new_config(None, {"env": "any", "agent": "rainbow", "epsilon": 0}, ())
    assert from_file(tmp_path, config_text(stored)).epsilon == 0
    assert from_file(tmp_path, config_text(stored), agent="dqn").epsilon is None


@pytest.mark.parametrize(
    ("first", "then", "epsilon", "n_step"),
    [
        ({}, {"agent": "rainbow"}, 0, 5),
        ({}, {"agent": "soft-q"}, 0, 1),
        ({}, {"agent": "dqfd", "demonstrations": "shown.npz"}, 0.01, 5),
        ({"agent": "dqfd", "demonstrations": "shown.npz", "margin": 2}, {"agent": "dqn"}, None, 5),
    ],
)
def test_a_stored_config_run_with_another_agent_gets_its_ways(
    tmp_path, first, then, epsilon, n_step
):
    (tmp_path / "config.toml").write_text(config_text(new_config("cartpole", first)))
    config = new_config(tmp_path / "config.toml", then)
    assert (config.epsilon, config.n_step, config.own.get("margin", 0.8)) == (epsilon, n_step, 0.8)


def test_c51_is_rainbow_with_the_other_parts_off():
    off = {"double": False, "dueling": False, "noisy": False, "n_step": 1, "priority_exponent": 0}
    off["importance_sampling_anneal_steps"] = None
    rainbow = new_config("acrobot", {"agent": "rainbow"} | off)
    assert dataclasses.replace(rainbow, agent="c51") == new_config("acrobot", {"agent": "c51"})


def test_a_larger_budget_does_not_rewind_schedules_and_the_network_cannot_change():
    stored = new_config(None, {"env": "x", "steps": 1000, "agent": "rainbow"}).flat()
    config = resumed_config(stored, {"steps": 9000})
    assert (config.epsilon_decay_steps, config.importance_sampling_anneal_steps) == (200, 1000)
    with pytest.raises(InputError, match="hidden_sizes cannot change"):
        resumed_config(stored, {"hidden_sizes": [3]})


def test_keywords_come_back_as_they_were_and_are_overridden_one_by_one(tmp_path):
    kwargs = {"shape": (3, [4, None]), "map": {"start": (0,)}, "size": 1}
    text = config_text(new_config("cartpole", {"env_kwargs": kwargs}))
    config = from_file(tmp_path, text, env_kwargs={"size": 2})
    assert restored_keywords(config.env_kwargs) == kwargs | {"size": 2}
    text = config_text(new_config("cartpole", {"env_kwargs": {"walls": [{1, 2}]}}))
    with pytest.raises(InputError, match=r"'walls'.*Pass it again"):
        restored_keywords(from_file(tmp_path, text).env_kwargs)


@pytest.mark.parametrize(
    ("stored", "given"),
    [({"agent": "rainbow"}, {"noisy": False}), ({"actors": 2}, {"epsilon_end": 0.3})],
)
def test_a_file_does_not_keep_the_exploration_that_a_flag_undoes(tmp_path, stored, given):
    config = from_file(tmp_path, config_text(new_config("cartpole", stored)), **given)
    assert (config.exploration, config.epsilon) == ("schedule", None)


def test_a_presets_support_follows_the_reward_scale():
    assert new_config("cartpole", {"agent": "c51", "reward_scale": 0.01}).v_max == 1


def test_a_presets_changes_for_several_actors_yield_to_the_agents_and_to_the_users():
    def steps(**given):
        return new_config("cartpole", given).steps

    assert (steps(), steps(actors=4)) == (80_000, 100_000)
    assert steps(actors=4, agent="soft-q") == 150_000
    assert steps(actors=4, steps=5000) == 5000


def test_a_preset_shares_its_environments_among_the_actors():
    assert new_config("cartpole", {"actors": 4}).envs_per_actor == 8
    assert new_config("cartpole", {"actors": 4, "envs_per_actor": 32}).envs_per_actor == 32


def test_a_given_schedule_replaces_a_presets_ladder():
    assert new_config("atari-apex", {"epsilon_end": 0.3}).exploration == "schedule"
