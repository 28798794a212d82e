import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qfleet.losses.categorical import categorical_q_learning, expected_values
from qfleet.losses.returns import n_step_return
from qfleet.losses.scalar import double_q_error, huber
from tests.support import ROOT

CASES = json.loads((ROOT / "tests/data/loss-vectors.json").read_text())["cases"]


def n_step(params, rewards, terminated, truncated, v_t, gamma=None):
    gamma = params["gamma"] if gamma is None else gamma[:, None]
    result = n_step_return(rewards, gamma * ~terminated, terminated | truncated)
    return result._asdict() | {"returns": result.r_t + result.discount_t * v_t}


def double_q(params, q_tm1, a_tm1, r_t, discount_t, q_t=None, q_t_value=None, q_t_selector=None):
    if q_t is not None:
        q_t_value = q_t_selector = q_t
    error = double_q_error(
        q_tm1, a_tm1, per_agent(r_t, a_tm1), per_agent(discount_t, a_tm1), q_t_value, q_t_selector
    )
    # With a delta that no error reaches, Huber is half the square.
    is_huber = params["td_loss"] == "huber"
    loss = huber(error, params["huber_delta"]) if is_huber else 2 * huber(error, 1e6)
    return {"loss": loss, "td_error": error}


def categorical(params, q_logits_tm1, a_tm1, r_t, discount_t, q_logits_t, q_t_selector=None):
    atoms = jnp.linspace(params["v_min"], params["v_max"], params["num_atoms"])
    if q_t_selector is None:
        q_t_selector = expected_values(atoms, q_logits_t)
    r_t, discount_t = per_agent(r_t, a_tm1), per_agent(discount_t, a_tm1)
    return categorical_q_learning(
        atoms, q_logits_tm1, a_tm1, r_t, discount_t, q_logits_t, q_t_selector
    )._asdict()


def per_agent(shared, a_tm1):
    return shared if a_tm1.ndim == 1 else shared[:, None]


LOSSES = {
    "nstep_return": n_step,
    "q_learning": double_q,
    "double_q_learning": double_q,
    "categorical_q_learning": categorical,
}


@pytest.fixture(params=[(True, 1e-9), (False, 1e-4)], ids=["float64", "float32"])
def tolerance(request):
    jax.config.update("jax_enable_x64", request.param[0])
    yield request.param[1]
    jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["loss"] in LOSSES], ids=lambda case: case["name"]
)
def test_loss_vectors(case, tolerance):
    def compute(inputs):
        return LOSSES[case["loss"]](case["params"], **inputs)

    @jax.jit
    def with_gradients(inputs):
        results = compute(inputs)
        if "loss" not in results:
            return results
        values = {name: x for name, x in inputs.items() if name.startswith("q_")}
        gradients = jax.grad(lambda values: compute(inputs | values)["loss"].sum())(values)
        return results | {f"grad_{name}": x for name, x in gradients.items()}

    results = with_gradients({name: jnp.asarray(x) for name, x in case["inputs"].items()})
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(results[name], expected, tolerance, tolerance, err_msg=name)
    for name in results.keys() - case["expected"].keys():
        assert not (name.startswith("grad_") and results[name].any()), f"{name} must be constant"


@pytest.mark.parametrize(
    ("r_t", "discount_t", "expected"),
    [(0, 1, (0.2, 0.3, 0.5)), (0, 0, (0, 1, 0)), (5, 1, (0, 0, 1)), (0.5, 0, (0, 0.5, 0.5))],
)
def test_b1_projection_loses_no_mass_on_atoms_or_edges(r_t, discount_t, expected):
    logits = jnp.log(jnp.array([[0.2, 0.3, 0.5]]))
    r_t, discount_t = jnp.float32(r_t), jnp.float32(discount_t)
    atoms = jnp.array([-1.0, 0.0, 1.0])
    result = categorical_q_learning(
        atoms, logits, jnp.int32(0), r_t, discount_t, logits, jnp.zeros(1)
    )
    np.testing.assert_allclose(result.target_probs, expected, atol=1e-6)


def test_rlax_loads_without_distrax_and_still_works_for_its_other_users():
    script = """
import sys
import jax.numpy as jnp
from qfleet.losses.rlax_import import import_rlax
import_rlax()
assert "distrax" not in sys.modules and "tensorflow_probability" not in sys.modules
import rlax
assert rlax.softmax().probs(jnp.zeros(4)).tolist() == [0.25] * 4
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
