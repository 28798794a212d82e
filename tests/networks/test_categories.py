"""A Discrete observation with very many values."""

import dataclasses

import jax
import numpy as np
import onnxruntime
import pytest

import qfleet
from benchmarks.simulators.sized import States
from qfleet.envs import inspection
from qfleet.envs.spec import Field
from qfleet.networks.categories import category_code
from tests.support import last_state, train_tiny


def weights_of(run_dir):
    return sum(x.size for name, x in last_state(run_dir).items() if name.startswith("params/"))


def test_no_two_categories_share_a_code():
    field = Field((), (), "int32", (2**31 - 1,), (0,), is_folded=True)
    indices = np.unique([*range(3000), *(251 * 255 * 256 * np.arange(1, 130)), 2**31 - 2])
    codes = np.asarray(jax.jit(lambda x: category_code(x, 2**31 - 1, field))(indices))
    assert len(np.unique(codes, axis=0)) == len(indices)
    plain = dataclasses.replace(field, is_folded=False)
    assert category_code(indices[:2], 5000, plain).shape == (2, 5000)


def test_the_network_is_small_and_onnx_has_its_values(run_dir):
    result = train_tiny(run_dir, lambda: States(100_000), steps=200)
    assert weights_of(run_dir) < 100_000
    states = np.int32([0, 251, 65_536, 99_999])
    session = onnxruntime.InferenceSession(qfleet.export(result))
    [values] = session.run(["q_values"], {"observation": states})
    assert values == pytest.approx(result.policy.q_values(states), abs=1e-5)


def test_a_run_that_was_stored_with_an_input_for_each_value_goes_on_so(run_dir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(inspection, "folded", lambda spec: spec)
        result = train_tiny(run_dir, lambda: States(5000), steps=200)
    assert qfleet.resume(result, steps=400).policy.q_values(4999).shape == (11,)
    assert weights_of(run_dir) > 16 * 5000
