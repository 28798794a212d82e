"""Only the learner opens the device, even if the user's module computes as it is imported."""

import json
import sys
from importlib.util import find_spec

import pytest

import qfleet
from tests.accelerator.support import run_with_plugin
from tests.support import ROOT, TINY, Command, flags, in_full_only, summary_of, train_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads process titles from /proc")
EAGER = TINY | {"env": "eager:make", "torso": "eager:torso", "steps": 300}
ON_RAY, ON_LAUNCHPAD = {"marks": pytest.mark.ray}, {"marks": pytest.mark.launchpad}
NAMES = {"local": "caller", "compiled": "caller", "ray": "Learner", "launchpad": "learner"}


def train(folder, run_dir, variables=None, **settings):
    arguments = flags(**EAGER | settings, run_dir=run_dir)
    return run_with_plugin(folder, "-m", "qfleet", "train", *arguments, **variables or {})[1]


LAUNCHES = [
    pytest.param({"launch": "local", "vectorization": "workers"}, id="workers"),
    in_full_only(pytest.param({"launch": "compiled", "env": "CartPole-v1"}, id="compiled")),
    in_full_only(pytest.param({"launch": "ray"}, id="ray", **ON_RAY)),
    pytest.param({"launch": "launchpad"}, id="launchpad", **ON_LAUNCHPAD),
]


@pytest.mark.parametrize("settings", LAUNCHES)
def test_the_learner_alone_opens_the_device(tmp_path, run_dir, settings):
    [opener] = train(tmp_path, run_dir, **settings)
    assert NAMES[settings["launch"]] in opener
    assert summary_of(run_dir)["learner_steps"] > 0


@pytest.mark.parametrize("settings", list(map(in_full_only, LAUNCHES)))
def test_a_learner_on_the_cpu_opens_nothing(tmp_path, run_dir, settings):
    assert train(tmp_path, run_dir, **settings, learner_device="cpu") == []
    assert summary_of(run_dir)["learner_device"] == "cpu"


@pytest.mark.full
def test_jax_platforms_need_not_name_the_cpu(tmp_path, run_dir):
    assert train(tmp_path, run_dir, {"JAX_PLATFORMS": "noting"}) == ["caller"]


PLAYING = """
import json, os, sys, numpy as np, qfleet
from qfleet.cli import main

def opened():
    return bool(open(os.environ["NOTING_LOG"]).read())

assert main(["eval", "run", "--env", "eager:make"]) == main(["export", "run"]) == 0
assert main(["eval", "run", "--env", "Catch-bsuite"]) == 2  # A gymnax id, with other spaces.
policy, batch = qfleet.load("run"), np.ones((3, 4), np.float32)
values = policy.q_values(batch)
policy(batch[0]), policy(batch[0]), policy.reset()
assert not opened()

# The program's own training and computing still get the device.
qfleet.train(**json.loads(sys.argv[1]), env="eager:make", run_dir="again")
assert opened()
import jax
assert jax.numpy.ones(1).device.client is not jax.devices("cpu")[0].client
assert (policy.q_values(batch) == values).all() and policy(batch[:2]).shape == (2,)
"""


@pytest.mark.full
def test_eval_export_and_load_open_nothing_and_leave_the_device_to_be_opened(tmp_path, run_dir):
    train_tiny(run_dir, memory="gru", sequence_length=4)
    assert run_with_plugin(tmp_path, "-c", PLAYING, json.dumps(TINY))[1] == ["caller"]


LOADING = f"""
import os, jax, qfleet
from jax._src import xla_bridge
{{}}
assert qfleet.load("{ROOT}/tests/data/format-1/dqn").q_values(0).shape == (2,)
{{}}
"""
HAS_THE_DEVICE = "assert jax.numpy.ones(1).device.client is not jax.devices('cpu')[0].client"
# Without it JAX itself still computes, and only fails to clear up as Python exits.
WITHOUT_A_PRIVATE_NAME = "clear = xla_bridge._clear_backends; del xla_bridge._clear_backends"
RESTORED = "xla_bridge._clear_backends = clear"


def test_a_plugin_checks_itself_when_its_device_is_opened_after_a_load(tmp_path):
    code = LOADING.format("", f"assert not open(os.environ['NOTING_LOG']).read()\n{HAS_THE_DEVICE}")
    assert run_with_plugin(tmp_path, "-c", code)[1] == ["caller"]


def test_a_jax_whose_private_names_have_changed_still_loads_and_has_its_device(tmp_path):
    code = LOADING.format(WITHOUT_A_PRIVATE_NAME, f"{HAS_THE_DEVICE}\n{RESTORED}")
    assert run_with_plugin(tmp_path, "-c", code)[1] == ["caller"]


@pytest.mark.skipif(find_spec("jax_plugins") is not None, reason="a plugin is installed")
def test_with_no_plugin_jax_is_started_once_and_left_alone(tmp_path):
    code = LOADING.format("", "assert xla_bridge.backends_are_initialized()")
    with Command(tmp_path, "-c", code) as command:
        assert command.finish() == 0, command.output


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_an_absent_device_is_refused(run_dir, kind):
    extra = {"gpu": "cuda", "tpu": "tpu"}[kind]
    with pytest.raises(qfleet.InputError, match=rf"learner_device is {kind}.*\[{extra}\]"):
        train_tiny(run_dir, learner_device=kind)
    assert not run_dir.exists()


@pytest.mark.full
def test_a_run_names_its_device_and_a_gpu_that_goes_unused(tmp_path, monkeypatch, capsys):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho NVIDIA L4\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert train_tiny(tmp_path / "auto", progress=True).summary["learner_device"] == "cpu"
    said = capsys.readouterr().err
    assert "Learning on the CPU." in said
    assert "NVIDIA L4, which JAX cannot use. Check CUDA_VISIBLE_DEVICES=''" in said
    train_tiny(tmp_path / "chosen", learner_device="cpu")
    assert "NVIDIA" not in capsys.readouterr().err
