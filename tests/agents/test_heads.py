"""Each head's loss, under networks that give values we choose."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from qfleet.agents.assemble import agent_class, make_agent
from qfleet.agents.quantile import Drawn, Proposed
from qfleet.agents.registry import AGENTS, OFFLINE
from qfleet.agents.soft import CriticsAndPolicy
from qfleet.agents.support import Histograms
from qfleet.config.layers import new_config
from qfleet.envs.spaces import actions_of
from qfleet.replay.items import Steps, Transitions

ATOMS = np.linspace(0, 100, 101)
LEVELS = np.array([[0.1, 0.3, 0.5, 0.7, 0.9]], np.float32)
QUANTILE_HEADS = ["qr-dqn", "iqn", "fqf", "m-iqn"]
# The first three have the heads of others, pqn is given its returns, and boot-dqn is no head.
HEADS = sorted(AGENTS.keys() - {"rainbow", "qr-rainbow", "r2d2", "pqn", "boot-dqn", *OFFLINE})


def outputs_for(agent, values, at_edges=False, **_):
    """A network's outputs for one state in which each action's return is certain."""
    values = jnp.float32(values)[None]
    quantiles = (
        values[..., None].repeat(9 if at_edges else 5, axis=-1) if values.ndim == 2 else values
    )
    match agent:
        case "c51":
            return Histograms(-2 * (ATOMS - values[..., None]) ** 2)
        case "qr-dqn":
            return quantiles
        case "iqn" | "m-iqn":
            return Drawn(LEVELS, quantiles)
        case "fqf":
            padded = jnp.pad(quantiles, [(0, 0), (0, 0), (0, at_edges * (9 - quantiles.shape[-1]))])
            return Proposed(jnp.linspace(0, 1, 6)[None], jnp.zeros(1), padded)
        case "sac-discrete":
            return CriticsAndPolicy(values, values + 1, values / 10, jnp.zeros(1))
        case "bdq":
            return values[:, None]
    return values


def loss_of(agent, online, target, mask=None, r_t=3.0, discount_t=0.5, is_demo=False, **settings):
    """The loss of the last action, under networks whose values are the same in every state."""
    settings |= {"v_min": 0, "v_max": 100, "num_atoms": 101, "huber_loss_parameter": 1000}
    settings |= {"num_quantiles": 5} if agent in QUANTILE_HEADS else {}
    config = new_config(None, {"env": "unused", "agent": agent} | settings)
    kind = agent_class(agent)
    head = make_agent(
        kind,
        SimpleNamespace(**config.flat()),
        actions_of(spaces.Discrete(len(online)), None, kind.has_action_branches),
    )
    shape = head.action_spec.exists.shape
    shown = {"x": np.ones((1, 1))}
    s_t = shown if mask is None else shown | {"action_mask": np.reshape(mask, (1, 1, *shape)) > 0}
    s_tm1 = s_t if mask is None or any(mask) else shown
    a_tm1 = jnp.full((1, *shape[:-1]), len(online) - 1)
    step = Steps(a_tm1, jnp.array([r_t]), jnp.array([discount_t]), s_t)
    steps = jax.tree.map(lambda x: x[:, None], step)
    batch = Transitions(s_tm1, *step, steps, jnp.array([is_demo]))

    def apply(values, observation, **options):
        outputs = outputs_for(agent, values, **options)
        return outputs[:, None] if observation["x"].ndim == 3 else outputs

    networks = (functools.partial(apply, values) for values in (online, target))
    return head.loss_at_step(*networks, batch, None, 0)


@pytest.mark.parametrize("agent", ["dqn", "q-lambda", "bdq"])
@pytest.mark.parametrize(("double", "next_value"), [(True, 2), (False, 8)])
def test_double_q_lets_the_online_network_choose(agent, double, next_value):
    output = loss_of(agent, [9, 0, 1], [2, 8, 4], double=double)
    assert output.priority == pytest.approx(3 + 0.5 * next_value - 1)
    assert output.loss == pytest.approx(output.priority**2 / 2)


@pytest.mark.parametrize("agent", ["qr-dqn", "iqn", "fqf"])
@pytest.mark.parametrize(("double", "next_value"), [(True, 2), (False, 8)])
def test_quantile_heads_have_double_q_too(agent, double, next_value):
    output = loss_of(agent, [9, 0, 1], [2, 8, 4], double=double, kappa=0)
    assert output.priority == pytest.approx(LEVELS.sum() * (3 + 0.5 * next_value - 1))


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("agent", HEADS)
def test_a_masked_action_is_as_good_as_deleted(agent, double):
    masked = loss_of(agent, [100, 1, 0], [100, 1, 0], [0, 1, 1], double=double, is_demo=True)
    deleted = loss_of(agent, [1, 0], [1, 0], double=double, is_demo=True)
    unmasked = loss_of(agent, [100, 1, 0], [100, 1, 0], double=double, is_demo=True)
    for found, expected in zip(*map(jax.tree.leaves, (masked, deleted)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert masked.loss < unmasked.loss / 10


@pytest.mark.parametrize("mask", [[0, 0, 0], [0, 0, 1]], ids=["nothing allowed", "one allowed"])
@pytest.mark.parametrize("agent", HEADS)
def test_a_narrow_mask_at_termination_gives_a_finite_loss(agent, mask):
    output = loss_of(agent, [100, 1, 0], [100, 1, 0], mask, discount_t=0.0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(output))


@pytest.mark.parametrize(("reward", "expected"), [(1.0, 0.45), (-1.0, 0.05)])
@pytest.mark.parametrize("agent", QUANTILE_HEADS)
def test_the_ninetieth_percentile_fears_too_low_a_guess(agent, reward, expected):
    quantiles = [[reward] * 4 + [0]]  # The lower four are right, and cost nothing.
    output = loss_of(agent, quantiles, quantiles, r_t=reward, discount_t=0.0)
    assert output.loss == pytest.approx(expected)


def test_c51_priority_is_the_kl_so_a_perfect_prediction_has_none():
    output = loss_of("c51", [20, 0, 23], [20, 0, 0], discount_t=1.0)
    assert output.loss > 0.5
    assert output.priority == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("agent", ["m-dqn", "m-iqn"])
def test_munchausen_adds_the_clipped_log_policy_and_bootstraps_softly(agent):
    settings = {"temperature": 1, "munchausen_alpha": 0.5} | (
        {"kappa": 0} if "iqn" in agent else {}
    )
    output = loss_of(agent, [0, 1], [2, 0], **settings)
    error = 3 + 0.5 * -1 + 0.5 * np.log(np.exp(2) + 1) - 1
    assert output.priority == pytest.approx(error * (LEVELS.sum() if "iqn" in agent else 1))
    assert (output.metrics["action_gap"], output.metrics["clip_fraction"]) == (2, 1)


@pytest.mark.parametrize(("is_demo", "margin", "bonus"), [(True, 2.8, 1), (False, 0, 0.001)])
def test_dqfd_holds_demonstrations_to_a_margin_and_keeps_them_in_play(is_demo, margin, bonus):
    output = loss_of("dqfd", [3, 1], [2, 0], is_demo=is_demo)
    assert output.loss == pytest.approx(2 * 3**2 / 2 + margin)
    assert output.priority == pytest.approx(3 + bonus)


@pytest.mark.parametrize(
    "agent", ["dqn", "q-lambda", "bdq", "dqfd", "soft-q", "m-dqn", "sac-discrete"]
)
def test_value_rescale_reaches_every_scalar_head(agent):
    # With no linear term h(8) = 2 and h(3) = 1, so the target is h(11 + 8 / 2) = 3.
    output = loss_of(agent, [1], [2], r_t=11.0, value_rescale=True, rescale_eps=0)
    expected = {"dqfd": 2.001, "sac-discrete": (2 + 1) / 2}.get(agent, 2)
    assert output.priority == pytest.approx(expected)
