"""HL-Gauss, against numerical integration and in whole runs."""

import jax
import numpy as np
import pytest
from scipy import integrate, special

import qfleet
from qfleet import losses
from tests.agents.tasks import LIT
from tests.agents.test_family import exported, learn, task
from tests.support import in_full_only, train_tiny

LOGITS = np.float32([[9, 9, 9, 9, 9], [0.5, -1, 2, 0, 1]])


def integrated(centre, sigma):
    """Over five bins from -2 to 8."""
    masses = [
        integrate.quad(lambda x: np.exp(-(((x - centre) / sigma) ** 2) / 2), low, low + 2)[0]
        for low in range(-2, 8, 2)
    ]
    return np.divide(masses, sum(masses))


@pytest.mark.parametrize("sigma", [0.75, 0.2])
@pytest.mark.parametrize(("target", "centre"), [(3, 3), (0.3, 0.3), (-2, -2), (1e9, 8), (-50, -2)])
def test_loss_and_gradients(target, centre, sigma):
    def loss(logits, target):
        return losses.hl_gauss(logits, 1, target, v_min=-2, v_max=8, sigma=sigma)

    probs = integrated(centre, 2 * sigma)
    gradient = jax.value_and_grad(loss, (0, 1), has_aux=True)
    (value, found), (by_logits, by_target) = gradient(LOGITS, float(target))
    np.testing.assert_allclose(found, probs, atol=1e-6)
    assert value == pytest.approx(-probs @ special.log_softmax(LOGITS[1]), abs=1e-5)
    np.testing.assert_allclose(by_logits, [[0] * 5, special.softmax(LOGITS[1]) - probs], atol=1e-6)
    assert by_target == 0


@pytest.mark.parametrize("agent", ["dqn", *map(in_full_only, ("q-lambda", "r2d2"))])
def test_values_are_right_up_to_the_ends_of_the_support(run_dir, agent):
    settings = {"hl_gauss": True, "v_min": 1, "v_max": 2, "num_atoms": 9, "reward_scale": 1}
    settings |= {"discount": 0.5, "n_step": 1, "epsilon": 0.5}
    learn(run_dir, task("Steady"), agent, **settings)
    np.testing.assert_allclose(qfleet.load(run_dir, last=True).q_values(LIT), [1, 2], atol=0.03)
    if agent == "dqn":
        [values] = exported(run_dir).run(["q_values"], {"observation": LIT[None]})
        np.testing.assert_allclose(values[0], qfleet.load(run_dir).q_values(LIT), rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("agent", ["m-dqn", "soft-q"])
def test_soft_heads_learn_with_a_support_that_follows(run_dir, agent):
    result = learn(run_dir, task("Guarded"), agent, hl_gauss=True, discount=0.5)
    assert result.summary["eval_return"] == 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"agent": "iqn"}, "hl_gauss is for dqn"),
        ({"distributional": True}, "Choose one"),
        ({"num_atoms": 4}, "5 or more"),
    ],
)
def test_what_it_cannot_serve_is_refused(run_dir, settings, words):
    with pytest.raises(qfleet.InputError, match=words):
        train_tiny(run_dir, hl_gauss=True, **settings)
