"""Several devices, forced on the host, and bfloat16."""

import json

import jax
import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from qfleet.agents.assemble import make_algorithm
from qfleet.config.layers import new_config
from qfleet.envs.spaces import make_spec
from qfleet.replay.items import Transitions
from qfleet.system.xla import traced_for
from tests.support import TINY, Command, last_state, train_tiny

FOUR_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
# In the learner's own thread, any copy from the host that was not made ahead is an error.
SCRIPT = """
import json, sys, jax, qfleet
from qfleet.learners.learner import Learner

compute, seen = Learner._compute, set()

def guarded(self, batches, exponent):
    r_t = batches.data.r_t
    if self.devices.is_host:
        return compute(self, batches, exponent)
    seen.add((len(r_t.devices()), r_t.addressable_data(0).shape[1]))
    with jax.transfer_guard_host_to_device("disallow"):
        return compute(self, batches, exponent)

Learner._compute = guarded
for count in (1, 4):
    qfleet.train(**json.loads(sys.argv[1]), learner_devices=count, run_dir=str(count))
assert seen == {(4, 4)}, seen
"""
# Random play and uniform replay give both the same batches, whatever the rounding.
SAME_DATA = TINY | {"epsilon": 1, "priority_exponent": 0, "target_update_period": 5}


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1", "agent": "qr-rainbow", "normalize_observations": True},
        {"env": "MinAtar/Breakout-v0", "torso": "impala"},
    ],
    ids=["fused", "looped"],
)
def test_four_devices_share_each_batch_and_match_one(tmp_path, settings):
    arguments = json.dumps(SAME_DATA | {"adam_epsilon": 1e-3} | settings)
    with Command(tmp_path, "-c", SCRIPT, arguments, env=FOUR_DEVICES) as command:
        assert command.finish() == 0, command.output
    one, four = last_state(tmp_path / "1"), last_state(tmp_path / "4")
    assert one["steps"] == four["steps"] > 50
    for name in one:
        np.testing.assert_allclose(four[name], one[name], rtol=1e-3, atol=2e-4, err_msg=name)
    # Its checkpoint goes on with one device.
    resumed = qfleet.resume(tmp_path / "4", steps=700, learner_devices=1)
    assert resumed.summary["learner_steps"] > one["steps"]


@pytest.mark.parametrize(("count", "words"), [(16, "JAX sees 1"), (3, "cannot share batch_size")])
def test_devices_that_cannot_be_had_are_refused(run_dir, count, words):
    with pytest.raises(qfleet.InputError, match=words):
        train_tiny(run_dir, learner_devices=count)
    assert not run_dir.exists()


def test_bfloat16_multiplies_short_and_keeps_gradients_close():
    spec = make_spec(spaces.Box(0, 255, (36, 36), np.uint8), spaces.Discrete(3), {})
    random, key = np.random.default_rng(0), jax.random.key(0)
    s_tm1, s_t = (
        {"observation": random.integers(256, size=(8, 1, 36, 36), dtype="u1")} for _ in "ab"
    )
    batch = Transitions(s_tm1, random.integers(3, size=8), np.ones(8, "f4"), np.full(8, 0.5), s_t)
    gradients, products = {}, {}
    for dtype in ("float32", "bfloat16"):
        settings = {"env": "-", "compute_dtype": dtype, "noisy": True, "double": False}
        algorithm = make_algorithm(new_config(None, settings), spec)
        params = jax.jit(algorithm.init)(key)

        def loss(params, algorithm=algorithm):
            return algorithm.loss(params, params, batch, key, 0).loss.mean()

        equations = jax.make_jaxpr(loss)(params).eqns
        dots = [e.invars[1].aval for e in equations if e.primitive.name == "dot_general"]
        products[dtype] = [str(weights.dtype) for weights in dots[:6]]
        leaves = jax.tree.leaves(jax.jit(jax.grad(loss))(params))
        assert {leaf.dtype for leaf in leaves} == {np.dtype("f4")}
        gradients[dtype] = np.concatenate([np.ravel(leaf) for leaf in leaves])
        assert "bf16" not in str(jax.make_jaxpr(algorithm.choose)(params, key, s_t))
    assert products == {"float32": ["float32"] * 6, "bfloat16": ["bfloat16"] * 5 + ["float32"]}
    error = np.linalg.norm(gradients["bfloat16"] - gradients["float32"])
    assert 0 < error < 0.15 * np.linalg.norm(gradients["float32"])


@pytest.mark.parametrize(("platform", "is_exact"), [("tpu", True), ("gpu", False)])
def test_a_tpu_is_asked_to_multiply_in_float32(platform, is_exact):
    spec = make_spec(spaces.Box(0, 255, (36, 36), np.uint8), spaces.Discrete(3), {})
    algorithm = make_algorithm(
        new_config(None, {"env": "-", "torso": "nature", "dueling": False}), spec
    )
    choose = jax.jit(traced_for(platform, lambda params, x: algorithm.choose(params, None, x)))
    traced = choose.trace(algorithm.param_shapes(), algorithm.example())
    lines = (
        traced.lower(lowering_platforms=(platform.replace("gpu", "cuda"),)).as_text().splitlines()
    )
    products = [line for line in lines if "dot_general" in line or "convolution" in line]
    assert len(products) == 6
    assert {"HIGHEST" in line for line in products} == {is_exact}
