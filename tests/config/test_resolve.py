"""The four layers, and the rules for automatic values."""

import dataclasses
import itertools

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from qfleet import InputError
from qfleet.actors.exploration import epsilons
from qfleet.agents.registry import AGENTS, OFFLINE, SETTINGS
from qfleet.config import presets
from qfleet.config.config_file import config_text, settings_text
from qfleet.config.declare import AUTO
from qfleet.config.layers import new_config
from qfleet.config.presets import PRESETS
from qfleet.config.resolve import NO_FACTS, RULES, Facts, LogSize
from qfleet.config.stored import inherited_settings, policy_settings

ANNEAL = "importance_sampling_anneal_steps"
ACTING = [name for name in AGENTS if name not in OFFLINE]


def untuned(facts=NO_FACTS, **given):
    return new_config(None, {"env": "any"} | given, facts)


def inherited_from(**given):
    return inherited_settings(policy_settings(untuned(**given)), False, has_mask=True)


# Settings on which others depend, at their defaults and off them.
STEERING = {
    "env": ["any", "CartPole-v1", "ALE/Pong-v5", "MinAtar/Asterix-v0"],
    "agent": [*AGENTS, "mine:Head"],
    "steps": [1, 600, 49_152, 100_000, 200_000, 10**7],
    "actors": [1, 2, 64],
    "memory": ["none", "gru"],
    "noisy": [False, True],
    "distributional": [False, True],
    "novelty_bonus": [0, 1],
    "torso": [None, "impala", "mine:torso"],
    "exploration": ["schedule", "ladder"],
    "epsilon": [None, 0, 0.1],
    "epsilon_start": [1, 0.5],
    "epsilon_end": [0, 0.05, 0.2],
    "reward_scale": [1, 0.1],
    "huber_loss_parameter": [1, 100],
    "importance_sampling_exponent": [0.4, 1],
    "max_replay_size": [500, 100_000],
    "n_step": [AUTO, 10],
}
SOME_SETTINGS = st.lists(
    st.sampled_from([(name, x) for name, values in STEERING.items() for x in values]), max_size=6
).map(dict)
FACTS = st.builds(
    Facts,
    image_size=st.sampled_from([None, 0, 400, 7056]),
    is_self_play=st.booleans(),
    log=st.sampled_from([None, None, None, LogSize(60_000, 500, False)]),
    tables=st.sampled_from([(), ("reverb",)]),
    inherited=st.sampled_from([{}, {}, {}, inherited_from(reward_scale=2, layer_norm=False)]),
)


@settings(max_examples=150)
@given(
    preset=st.none() | st.sampled_from(list(PRESETS)),
    in_file=SOME_SETTINGS,
    flags=SOME_SETTINGS,
    facts=FACTS,
    random=st.randoms(use_true_random=True),
)
def test_giving_settings_their_resolved_values_changes_nothing(
    tmp_path_factory, preset, in_file, flags, facts, random
):
    path = tmp_path_factory.getbasetemp() / "property.toml"
    path.write_text(settings_text(in_file if preset else {"env": "any"} | in_file, preset))
    if facts.log:
        flags = flags | {"data": "log.csv"}
    try:
        config = new_config(path, flags, facts)
    except InputError:
        assume(False)
    values = config.flat()
    for name, value in (in_file | flags).items():
        assert values[name] == value or value == AUTO
    steering = [*STEERING, *RULES]
    subsets = [values, random.sample(steering, 1), random.sample(steering, 5), steering[::2]]
    for names in subsets:
        assert (
            new_config(path, flags | {x: values[x] for x in names if x in values}, facts) == config
        ), names
    path.write_text(config_text(config).replace("format_version = 1", ""))
    assert new_config(path, {}, facts) == config


@pytest.mark.parametrize(
    ("preset", "given"),
    [
        (None, {"env": "any"}),
        (None, {"env": "any", "actors": 4, "agent": "m-iqn"}),
        (None, {"env": "any", "agent": "dqfd", "demonstrations": "shown.npz"}),
        (None, {"data": "log.csv"}),
        ("cartpole", {"agent": "rainbow", "actors": 4}),
    ],
    ids=str,
)
def test_nor_does_giving_any_one_setting_its_value(preset, given):
    config = new_config(preset, given)
    for name, value in config.flat().items():
        assert new_config(preset, given | {name: value}) == config, name


def test_a_setting_has_a_rule_if_and_only_if_it_is_declared_auto():
    assert RULES.keys() == {name for name, declared in SETTINGS.items() if declared.auto}


def test_a_plain_run_has_the_declared_defaults():
    values = untuned().flat()
    different = {name for name, value in values.items() if value != SETTINGS[name].default}
    assert different == {"env", "importance_sampling_anneal_steps"}


def test_an_agent_and_a_torso_of_ones_own_get_the_good_defaults():
    own = untuned(Facts(image_size=0), agent="mine:Head", torso="mine:torso")
    assert dataclasses.replace(own, agent="dqn", torso=None, own={"hl_gauss": False}) == untuned()
    assert untuned(Facts(image_size=400), torso="mine:torso").normalize_observations is False
    assert not untuned(agent="mine:Head", v_max=10).normalize_rewards


@pytest.mark.parametrize(
    ("agent", "name", "default", "other"),
    [
        ("dqn", "reward_scale", 1, 2),
        ("dqn", "reward_clip", None, 1),
        ("dqn", "huber_loss_parameter", 100, 1),
        ("r2d2", "reward_scale", 50, 1),
        ("iqn", "kappa", 1, 2),
    ],
)
def test_only_a_change_of_units_switches_normalisation_off(agent, name, default, other):
    assert untuned(agent=agent, **{name: default}).normalize_rewards
    assert not untuned(agent=agent, **{name: other}).normalize_rewards
    assert untuned(agent=agent, normalize_rewards=True, **{name: other}).normalize_rewards


def test_only_another_exponent_switches_annealing_off():
    def span(**given):
        return untuned(steps=9000, **given).importance_sampling_anneal_steps

    assert span(importance_sampling_exponent=0.4) == 9000
    assert span(importance_sampling_exponent=0) is None
    assert span(importance_sampling_exponent=0, agent="rainbow") == 9000


@pytest.mark.parametrize(
    ("preset", "given", "facts"),
    [
        (None, {"env": "any"}, NO_FACTS),
        (None, {"env": "any", "agent": "r2d2", "actors": 3}, Facts(is_self_play=True)),
        (None, {"data": "any"}, Facts(log=LogSize(60_000, 500, False))),
        ("atari-btr", {}, NO_FACTS),
    ],
)
def test_budgets_have_no_cliff(preset, given, facts):
    """Four percent more steps move no number by more than five percent, and any rounding."""
    budgets = [round(1000 * 1.04**power) for power in range(160)]
    configs = [new_config(preset, given | {"steps": steps}, facts).flat() for steps in budgets]
    for before, after in itertools.pairwise(configs):
        for name in (name for name in before if before[name] != after[name]):
            is_whole = float(before[name]).is_integer()
            most = 0.05 * before[name] + (1 if is_whole else 0)
            assert abs(after[name] - before[name]) <= most, (name, before["steps"])


@pytest.mark.parametrize(
    ("steps", "n_step", "learning_rate"),
    [
        (5000, 3, 5e-4),
        (49_152, 3, 5e-4),
        (100_000, 3, 6.69e-4),
        (199_999, 2, 1e-3),
        (10**7, 2, 1e-3),
    ],
)
def test_the_defaults_of_a_short_run_give_way_to_the_usual(steps, n_step, learning_rate):
    config = untuned(steps=steps)
    assert (config.n_step, config.learning_rate) == (n_step, learning_rate)


def test_actors_share_the_environments_with_or_without_a_preset():
    assert untuned(actors=4).envs_per_actor == 4
    assert new_config("lunar-lander", {"actors": 4}).envs_per_actor == 4
    assert new_config("cartpole", {"actors": 4}).envs_per_actor == 8
    assert new_config("cartpole", {"actors": 4, "envs_per_actor": 32}).envs_per_actor == 32
    assert untuned(actors=4, steps=10**7).envs_per_actor == 16


def test_a_preset_keeps_its_units_for_its_own_environments_only():
    def units(preset, **given):
        config = new_config(preset, given)
        return config.normalize_observations, config.normalize_rewards, config.reward_scale

    assert units("acrobot") == units("acrobot", env="envpool:Acrobot-v1") == (False, False, 0.1)
    assert units("acrobot", env="MyEnv-v0") == ("auto", True, 1)
    assert units("minatar", env="MinAtar/Asterix-v0") == units("minatar")
    other = new_config("acrobot", {"env": "MyEnv-v0", "agent": "rainbow"})
    assert (other.v_min, other.v_max, other.discount) == (None, None, 0.98)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_states_all_that_would_follow_the_budget_or_the_observations(preset):
    in_self_play = Facts(image_size=7056, is_self_play=True)
    config = new_config(preset, {"steps": 1000}, in_self_play)
    automatic = {x for x in RULES.keys() & config.flat() if config.origin(x).layer == "declared"}
    automatic -= {"start_from_rule", "epsilon_start"}  # They follow rule and init_from.
    assert automatic <= {"agent", "replay", "epsilon", "exploration", "batch_size", ANNEAL}
    assert ("batch_size" in automatic) == config.has_memory


@pytest.mark.parametrize("preset", PRESETS)
def test_an_agents_parts_survive_a_preset_that_does_not_name_it(preset):
    for agent in ACTING:
        config = new_config(preset, {"agent": agent})
        parts = AGENTS[agent].parts | PRESETS[preset].agents.get(agent, {})
        for name in parts.keys() & AGENTS[agent].parts.keys():
            assert getattr(config, name) == (config.steps if name == ANNEAL else parts[name])


def test_a_preset_beats_what_merely_suits_an_agent():
    assert untuned(agent="boot-dqn").n_step == 1
    assert new_config("lunar-lander", {"agent": "boot-dqn"}).n_step == 8


def test_a_game_gets_the_preset_of_its_family_unless_one_is_named():
    config = untuned(env="ALE/Breakout-v5")
    assert (config.frame_stack, config.reward_clip, config.preset) == (4, 1, None)
    assert config.origin("frame_stack").layer == "preset"
    assert new_config(presets.PLAIN, {"env": "ALE/Breakout-v5"}).frame_stack == 1


def test_auto_takes_a_setting_back_from_the_agent_and_the_preset():
    config = new_config("cartpole", {"agent": "c51", "n_step": "auto", "hidden_sizes": ["auto"]})
    assert (config.n_step, config.hidden_sizes) == (3, (128, 128))
    with pytest.raises(InputError, match="adam_epsilon must be a number"):
        untuned(adam_epsilon="auto")


def test_a_starting_policy_beats_a_preset_and_yields_to_the_user():
    facts = Facts(inherited=inherited_from(hidden_sizes=[5], activation="tanh"))
    config = new_config("acrobot", {"activation": "elu"}, facts)
    assert (config.hidden_sizes, config.activation) == ((5,), "elu")
    assert config.given == {"activation": "elu"}
    on_a_log = new_config(None, {"data": "any"}, Facts(inherited=inherited_from(agent="qr-dqn")))
    assert on_a_log.agent == "qr-cql"
    with pytest.raises(InputError, match="does not fit agent=rainbow"):
        untuned(facts, agent="rainbow")


def test_what_the_environment_has_settled_holds():
    config = untuned(Facts(settled={"action_mask": "legal", "envs_per_actor": 4}), envs_per_actor=4)
    assert (config.action_mask, config.given) == ("legal", {"env": "any", "envs_per_actor": 4})
    assert new_config("minatar", {}, Facts(image_size=0)).torso is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"agent": "rainbw"}, "Did you mean 'rainbow'"),
        ({"steps": 0}, "at least 1"),
        ({"hidden_sizes": [64, 0]}, "at least 1"),
        ({"samples_per_insert": 0}, "above 0"),
        ({"kappa": 2}, "kappa is for qr-dqn"),
        ({"min_replay_size": 10, "max_replay_size": 9}, "could never start"),
    ],
)
def test_impossible_settings_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        new_config("cartpole", given)


@pytest.mark.parametrize(
    ("given", "exploration", "epsilon"),
    [
        ({}, "schedule", None),
        ({"actors": 2}, "ladder", None),
        ({"actors": 2, "epsilon_end": 0.1}, "schedule", None),
        ({"actors": 4, "epsilon_start": 1}, "ladder", None),
        ({"agent": "rainbow", "epsilon_end": 0.2}, "schedule", None),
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
    config = new_config(None, given, Facts(is_self_play=is_self_play))
    at_end = [epsilons(config, slot, config.steps).item() for slot in range(config.actors)]
    assert epsilons(config, 0, 0) == pytest.approx([first])
    assert at_end == pytest.approx(last)
    assert (config.exploration == "ladder") == (last == LADDER)


def test_c51_is_rainbow_with_the_other_parts_off():
    off = {"double": False, "dueling": False, "noisy": False, "n_step": 1, "priority_exponent": 0}
    off["importance_sampling_anneal_steps"] = None
    rainbow = new_config("acrobot", {"agent": "rainbow"} | off)
    assert dataclasses.replace(rainbow, agent="c51") == new_config("acrobot", {"agent": "c51"})


def test_a_presets_support_follows_the_reward_scale():
    assert new_config("cartpole", {"agent": "c51", "reward_scale": 0.01}).v_max == 1


def test_a_presets_support_is_not_for_an_own_agent_whose_flag_says_false():
    given = {"agent": "mine:Head", "hl_gauss": "false"}
    assert new_config("cartpole", given).v_max is None
    assert new_config("cartpole", given | {"hl_gauss": "true"}).v_max == 100


def test_a_presets_changes_for_several_actors_yield_to_the_agents_and_to_the_users():
    def steps(**given):
        return new_config("cartpole", given).steps

    assert (steps(), steps(actors=4)) == (80_000, 100_000)
    assert steps(actors=4, agent="soft-q") == 150_000
    assert steps(actors=4, steps=5000) == 5000


def test_a_given_schedule_replaces_a_presets_ladder():
    assert new_config("atari-apex", {}).exploration == "ladder"
    assert new_config("atari-apex", {"epsilon_end": 0.3}).exploration == "schedule"
