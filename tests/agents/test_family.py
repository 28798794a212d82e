"""Every agent on a fixed batch, and each family and each kind of item in whole runs."""

import itertools
import json

import jax
import numpy as np
import onnxruntime
import pytest

import qfleet
from qfleet.agents.algorithm import BoundNetwork
from qfleet.agents.registry import AGENTS
from qfleet.cli import main
from qfleet.runs.policy_file import SavedPolicy
from tests.agents.fitting import CUES, MASKS, allowed_values, few_quantiles, fit
from tests.agents.tasks import LIT, Guarded
from tests.support import LAUNCHPAD, LOCAL, RAY, in_full_only, rows_of, toy, train_tiny
from tests.toy_envs import Chain, Fork

QUICK = {"steps": 3000, "batch_size": 32, "samples_per_insert": 8, "hidden_sizes": (32, 32)}
QUICK |= {"learning_rate": 3e-3, "target_update_period": 20, "eval_episodes": 8}
SHORT = {"sequence_length": 8, "burn_in": 2, "memory_size": 16, "batch_size": 4}


def task(name):
    return f"tests.agents.tasks:{name}"


def learn(run_dir, env, agent="dqn", **settings):
    few = few_quantiles(agent)
    if agent == "r2d2" or "memory" in settings:
        few |= SHORT
    return train_tiny(run_dir, env, agent=agent, **QUICK | few | settings)


def exported(run_dir):
    assert main(["export", str(run_dir)]) == 0
    return onnxruntime.InferenceSession(run_dir / "policy.onnx")


def assert_exports_as_it_acts(run_dir, policy):
    session = exported(run_dir)
    shown = {"observation": CUES}
    for each in session.get_inputs():
        if each.name == "action_mask":
            shown[each.name] = MASKS.reshape(3, *each.shape[1:])
        elif each.name == "state":
            shown[each.name] = np.zeros((3, each.shape[1]), np.float32)
    values, actions = session.run(["q_values", "action"], shown)
    np.testing.assert_allclose(values, policy.q_values(CUES, MASKS), rtol=1e-4, atol=1e-5)
    assert actions.tolist() == policy(CUES, MASKS).tolist() == [0, 1, 2]


# The values of the action that pays and of the other, where they are not the plain 2 and 1.
# Munchausen's bonus takes 0.9 from the second, and pqn is given its returns as rewards.
WORTH = {"m-dqn": [2, 0.1], "m-iqn": [2, 0.1], "pqn": [1, 0]}
# The temperature would add entropy to the values, and FQF's levels need a hidden layer to gate.
STEADIER = {"sac-discrete": {"temperature_learning_rate": 0}, "fqf": {"hidden_sizes": (16, 16)}}


@pytest.mark.parametrize("agent", AGENTS)
def test_each_agent_learns_the_values_under_masks_and_exports(run_dir, agent):
    policy = fit(agent, normalize_rewards=False, **STEADIER.get(agent, {})).policy(run_dir)
    values = allowed_values(policy)
    if agent == "bc":  # Its values are the logarithms of the logger's odds.
        np.testing.assert_allclose(values[:, 0] - values[:, 1], np.log(2), atol=0.01)
    else:
        np.testing.assert_allclose(values, [WORTH.get(agent, [2, 1])] * 3, atol=0.1)
    assert_exports_as_it_acts(run_dir, policy)


# Engines never see an agent's name: only the items that it needs, and what its acting gives. In
# one process, test_memory.py, test_own_agent.py and the test of bins below run the last three.
KINDS = {
    # Transitions with their single steps, noisy acting, and a support among the parameters.
    "steps": {"agent": "q-lambda", "noisy": True, "hl_gauss": True},
    "sequences": {"agent": "r2d2"},
    "state": {"agent": "boot-dqn"},  # Transitions, from acting that has a state and scores.
    "branches": {"agent": "bdq"},
}


def on(kind, pairing):
    [launch] = pairing.values
    return pytest.param(KINDS[kind] | launch, id=f"{kind}-{pairing.id}", marks=pairing.marks)


@pytest.mark.parametrize(
    "settings",
    [
        on("steps", LOCAL),
        on("steps", LAUNCHPAD),
        on("steps", RAY),
        on("sequences", LAUNCHPAD),
        on("sequences", RAY),
        in_full_only(on("state", LAUNCHPAD)),
        in_full_only(on("state", RAY)),
        in_full_only(on("branches", LAUNCHPAD)),
        in_full_only(on("branches", RAY)),
    ],
)
def test_each_kind_of_item_and_of_acting_learns_resumes_and_evaluates(run_dir, settings, capsys):
    result = learn(run_dir, task("Guarded"), priority_exponent=0.6, discount=0.5, **settings)
    assert result.summary["eval_return"] == 3
    rows = rows_of(run_dir)
    qfleet.resume(run_dir, steps=3500, launch="local")
    assert rows_of(run_dir)[len(rows)]["replay_size"] >= rows[-1]["replay_size"]
    capsys.readouterr()
    assert main(["eval", str(run_dir), "--json", "--last"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 3
    policy = qfleet.load(run_dir)
    assert Guarded.action_space.contains(policy(0, MASKS[0]))


@pytest.mark.parametrize("agent", ["qr-dqn", *map(in_full_only, ("c51", "iqn", "fqf"))])
def test_distributional_heads_recover_the_quantiles_of_a_gamble(run_dir, agent):
    settings = {"epsilon": 1, "priority_exponent": 0, "steps": 16_000, "batch_size": 64}
    settings |= {"learning_rate": 1e-3, "envs_per_actor": 16}
    settings |= {"v_min": -2, "v_max": 4, "num_atoms": 61} if agent == "c51" else {"kappa": 0}
    learn(run_dir, task("Gamble"), agent, **settings)
    saved = SavedPolicy.read(run_dir, last=True)
    algorithm = saved.algorithm(None)
    shown = {"observation": LIT[None, None]}
    outputs = BoundNetwork(algorithm, saved.params(algorithm), itertools.repeat(None))(shown)
    outputs, levels = jax.tree.map(lambda x: np.asarray(x[0]), outputs), (np.arange(8) + 0.5) / 8
    if agent == "c51":
        below = jax.nn.softmax(outputs.logits).cumsum(axis=-1)
        outputs = [np.linspace(-2, 4, 61)[np.searchsorted(row, levels)] for row in below]
    elif agent == "fqf":
        levels = (outputs.edges[1:] + outputs.edges[:-1]) / 2
    safe, risky = getattr(outputs, "quantiles", outputs)
    np.testing.assert_allclose(safe, 0.5, atol=0.1)
    np.testing.assert_allclose(risky, -1 + 4 * levels, atol=0.25)


@pytest.mark.parametrize(("cvar", "arm", "worth"), [(1, 1, 1), (0.25, 0, -0.5)])
@pytest.mark.full
def test_a_risk_averse_policy_takes_the_safe_arm(run_dir, cvar, arm, worth):
    settings = {"epsilon": 0.5, "priority_exponent": 0, "kappa": 0, "learning_rate": 1e-3}
    learn(run_dir, task("Gamble"), "iqn", cvar=cvar, steps=8000, **settings)
    policy = qfleet.load(run_dir, last=True)
    assert policy(LIT) == arm
    np.testing.assert_allclose(policy.q_values(LIT), [0.5, worth], atol=0.25)


@pytest.mark.full
def test_soft_q_learns_the_soft_values_and_acts_by_their_softmax(run_dir):
    learn(run_dir, task("Steady"), "soft-q", temperature=1, discount=0.5, steps=6000)
    soft_value = np.log(1 + np.e) / (1 - 0.5)
    values = qfleet.load(run_dir, last=True).q_values(LIT)
    np.testing.assert_allclose(values, [soft_value / 2, 1 + soft_value / 2], atol=0.02)
    returns = [row["episode_return"] for row in rows_of(run_dir)[-50:] if "episode_return" in row]
    assert np.mean(returns) == pytest.approx(6 * np.e / (1 + np.e), abs=0.25)


@pytest.mark.full
def test_sac_finds_the_temperature_that_gives_the_entropy_asked_for(run_dir):
    # Two actions a reward apart, at temperature 1, are taken with the odds 1 to e.
    entropy = np.log(1 + np.e) - np.e / (1 + np.e)
    settings = {"target_entropy": entropy / np.log(2), "temperature_learning_rate": 0.01}
    learn(
        run_dir,
        task("Steady"),
        "sac-discrete",
        discount=0.5,
        steps=8000,
        temperature=0.3,
        **settings,
    )
    row = [row for row in rows_of(run_dir) if "temperature" in row][-1]
    assert (row["temperature"], row["entropy"]) == pytest.approx((1, entropy), abs=0.05)


def test_lambda_returns_stop_at_terminations_and_time_limits(run_dir):
    learn(run_dir, toy("Fork"), "q-lambda", discount=0.8, epsilon=0.5, steps=8000)
    values = qfleet.load(run_dir, last=True).q_values(np.arange(5))
    np.testing.assert_allclose(values, Fork.VALUES, atol=0.15)


def test_lambda_0_leaves_exploration_out_of_the_values(run_dir):
    learn(run_dir, toy("Chain"), "q-lambda", discount=0.5, epsilon=1, trace_decay=0, frame_stack=2)
    values = qfleet.load(run_dir, last=True).q_values(0)
    np.testing.assert_allclose(values, Chain.VALUES[0], atol=0.02)


def test_rescaled_values_come_out_in_the_environments_units(run_dir):
    settings = {"env_kwargs": {"pays": 500}, "discount": 0.5, "n_step": 1, "epsilon": 0.5}
    learn(run_dir, task("Steady"), value_rescale=True, actors=2, **settings)
    np.testing.assert_allclose(
        qfleet.load(run_dir, last=True).q_values(LIT), [500, 1000], rtol=0.03
    )


@pytest.mark.full
@pytest.mark.parametrize("pairing", [LOCAL, LAUNCHPAD, RAY])
def test_one_network_learns_the_values_of_several_discounts(run_dir, pairing):
    settings = {"n_step": 1, "epsilon": 0.5, "steps": 6000} | pairing
    learn(run_dir, task("Steady"), discounts=(0.75, 0, 0.5), **settings)
    for discount, best in [(0, 1), (0.5, 2), (0.75, 4), (None, 4)]:
        values = qfleet.load(run_dir, last=True, discount=discount).q_values(LIT)
        np.testing.assert_allclose(values, [best - 1, best], atol=0.1)
    [values] = exported(run_dir).run(["q_values"], {"observation": LIT[None]})
    np.testing.assert_allclose(values[0], qfleet.load(run_dir).q_values(LIT), rtol=1e-4)
    with pytest.raises(qfleet.InputError, match="one of the run's discounts"):
        qfleet.load(run_dir, discount=0.9)


@pytest.mark.full
def test_bdq_learns_15625_joint_actions(run_dir):
    settings = {"steps": 20_000, "envs_per_actor": 16, "hidden_sizes": (128,), "eval_episodes": 50}
    assert learn(run_dir, task("Dials"), "bdq", **settings).summary["eval_return"] > 0.95


@pytest.mark.full
def test_bdq_takes_uneven_and_masked_branches(run_dir):
    kwargs = {"sizes": (2, 4), "masked": True, "length": 2}
    result = learn(run_dir, task("Dials"), "bdq", env_kwargs=kwargs, actors=2, discount=0.5)
    assert result.summary["eval_return"] == 2
    shown = {"observation": np.array([[1, 3], [0, 2]], np.int32)}
    [actions] = exported(run_dir).run(
        ["action"], shown | {"action_mask": np.zeros((2, 2, 4), bool)}
    )
    assert (actions < [2, 4]).all()
    file = run_dir.parent / "shown.safetensors"
    assert main(["eval", str(run_dir), "--record", str(file), "--episodes", "50"]) == 0
    settings = {"env_kwargs": kwargs, "demonstrations": file, "pretraining_steps": 200, "steps": 10}
    assert (
        learn(run_dir.parent / "pupil", task("Dials"), "dqfd", **settings).summary["eval_return"]
        == 2
    )


@pytest.mark.parametrize("agent", ["bdq", in_full_only("dqn")])
def test_a_box_is_cut_into_bins_that_include_its_bounds(run_dir, agent):
    settings = {"env_kwargs": {"best": [-1, 2.5]}, "action_bins": 5, "epsilon": 0.5}
    learn(run_dir, task("Aim"), agent, **settings)
    action = qfleet.load(run_dir)(LIT)
    assert (action.tolist(), action.dtype) == ([-1, 2.5], np.float32)
    [actions] = exported(run_dir).run(["action"], {"observation": LIT[None]})
    assert actions.tolist() == [[-1, 2.5]]


def test_another_agent_with_the_same_network_may_start_from_a_policy(run_dir, tmp_path, capsys):
    train_tiny(run_dir)
    train_tiny(tmp_path / "next", agent="m-dqn", init_from=run_dir, steps=10, v_max=3)
    values = [qfleet.load(path).q_values(np.ones(4)) for path in (run_dir, tmp_path / "next")]
    np.testing.assert_array_equal(*values)
    assert "v_max has no effect" in capsys.readouterr().err
    with pytest.raises(qfleet.InputError, match="is of another network"):
        train_tiny(tmp_path / "third", agent="iqn", init_from=run_dir)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": "iqm"}, "Unknown agent 'iqm'. Did you mean 'iqn'"),
        ({"cvar": 0.5}, "cvar is for iqn, m-iqn, and dqn has no use for it"),
        ({"agent": "iqn", "value_rescale": True}, "value_rescale is for agents with one value"),
        ({"agent": "iqn", "distributional": True}, "distributional turns dqn into C51"),
        ({"discounts": (0.1, 0.2, 0.3, 0.4, 0.5)}, "5 discounts need as many environments"),
        ({"discounts": (0.5, 0.5)}, "discounts holds a value twice"),
        ({"discounts": (0.5, 2)}, "discounts must be at most 1"),
        ({"env": "Pendulum-v1"}, "or use agent=bdq or action_bins"),
    ],
)
def test_settings_that_do_not_fit_the_agent_are_refused(run_dir, settings, message):
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, **settings)
    assert not run_dir.exists()
