import functools
import inspect
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qfleet import InputError, losses
from tests.support import ROOT

CASES = json.loads((ROOT / "tests/data/loss-vectors.json").read_text())["cases"]
BATCH_MEANS = {"action_gap", "clipfrac"}


def compute(case, inputs):
    """The function of the case's name, with the case's own names for arguments and results."""
    arguments = case["params"] | inputs
    arguments.pop("num_atoms", None)
    if "lambda_t" in arguments:
        arguments["lambda_"] = arguments.pop("lambda_t")
    result = getattr(losses, case["loss"])(**arguments)
    if case["loss"] == "value_rescale":
        return {"h": result, "h_inv": losses.value_rescale_inverse(**arguments)}
    if isinstance(result, tuple):
        return result._asdict()
    return {"loss" if "loss" in case["expected"] else "returns": result}


def with_gradients(case, inputs):
    results = compute(case, inputs)
    if "loss" not in results:
        return results
    numbers = {name: x for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    numbers.pop("is_demo", None)
    gradients = jax.grad(lambda numbers: compute(case, inputs | numbers)["loss"].sum())(numbers)
    return results | {f"grad_{name}": x for name, x in gradients.items()}


@pytest.fixture(scope="module", params=[True, False], ids=["float64", "float32-vmap"])
def computed(request):
    """The results of every case in order, and their tolerance. One program compiles soonest."""
    is_double = request.param

    def of_case(case, inputs):
        function = functools.partial(with_gradients, case)
        return function(inputs) if is_double else jax.vmap(function)(inputs)

    jax.config.update("jax_enable_x64", is_double)
    try:
        inputs = [{name: np.asarray(x) for name, x in case["inputs"].items()} for case in CASES]
        results = jax.device_get(jax.jit(lambda x: list(map(of_case, CASES, x)))(inputs))
    finally:
        jax.config.update("jax_enable_x64", False)
    return results, 1e-9 if is_double else 1e-4


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_loss_vectors(case, computed):
    results, tolerance = computed[0][CASES.index(case)], computed[1]
    for name, expected in case["expected"].items():
        result = results[name].mean() if name in BATCH_MEANS else results[name]
        assert result.shape == np.shape(expected), name
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=name)
    for name in results.keys() - case["expected"].keys():
        assert not (name.startswith("grad_") and results[name].any()), f"{name} must be constant"


def test_loss_vectors_and_the_docs_cover_every_public_function():
    tested_apart = {"value_rescale_inverse", "hl_gauss"}
    tested_apart |= {"bcq_selector", "cloning"}
    assert {case["loss"] for case in CASES} | tested_apart == set(losses.__all__)
    page = (ROOT / "docs/losses.md").read_text()
    for name in losses.__all__:
        parameters = inspect.signature(getattr(losses, name)).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        listed = ", ".join(positional).replace("a_tm1, r_t, discount_t", "…")
        assert f"`{name}({listed}" in page


@pytest.mark.parametrize(
    ("r_t", "discount_t", "expected"),
    [(0, 1, (0.2, 0.3, 0.5)), (0, 0, (0, 1, 0)), (5, 1, (0, 0, 1)), (0.5, 0, (0, 0.5, 0.5))],
)
def test_projection_loses_no_mass_on_atoms_or_edges(r_t, discount_t, expected):
    logits = jnp.log(jnp.array([[0.2, 0.3, 0.5]]))
    result = losses.categorical_q_learning(logits, 0, r_t, discount_t, logits, v_min=-1, v_max=1)
    np.testing.assert_allclose(result.target_probs, expected, atol=1e-6)


def test_rescaling_is_undone_and_has_a_slope_at_zero():
    x = np.array([-1e5, -3, -1e-6, 0, 1e-6, 8, 1e5], np.float32)
    np.testing.assert_allclose(losses.value_rescale_inverse(losses.value_rescale(x)), x, 1e-6)
    assert jax.grad(losses.value_rescale)(0.0, 0.25) == 0.75
    assert jax.grad(losses.value_rescale_inverse)(0.0, 0.25) == pytest.approx(1 / 0.75)


def test_a_teams_shared_rewards_stay_with_their_item():
    rewards, never = jnp.array([[1.0], [10.0]]), jnp.zeros((2, 1), bool)
    n_step = losses.nstep_return(rewards, never, never, jnp.zeros((2, 2)), 0.9).returns
    traced = losses.lambda_returns(rewards, rewards, jnp.zeros((2, 2, 1)), 0.5)[..., 0]
    assert n_step.tolist() == traced.tolist() == [[1, 1], [10, 10]]


def test_an_unknown_penalty_is_named():
    with pytest.raises(InputError, match="Did you mean 'huber'"):
        losses.q_learning(jnp.ones(2), 0, 0.0, 1.0, jnp.ones(2), td_loss="hubert")


def test_rlax_loads_without_distrax_and_still_works_for_its_other_users():
    script = """
import sys
import jax.numpy as jnp
from qfleet.losses.shared import import_rlax
import_rlax()
assert "distrax" not in sys.modules and "tensorflow_probability" not in sys.modules
import rlax
assert rlax.softmax().probs(jnp.zeros(4)).tolist() == [0.25] * 4
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
