import importlib.metadata
import importlib.util
import os
import platform
import sys

import pytest

from qfleet.cli import main
from qfleet.cli.doctor import report


def lines_of(text):
    return dict(line.split(maxsplit=1) for line in text.splitlines() if line.startswith("  "))


def hide(monkeypatch, *modules):
    """Makes extras count as missing, so that no process is started to import them."""
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)


@pytest.fixture(autouse=True)
def without_the_extras_that_no_test_reads(monkeypatch):
    hide(monkeypatch, "ray", "flashbax", "ale_py", "minatar", "pyarrow", "minari", "optuna")


def test_a_sound_installation(capsys):
    assert main(["doctor"]) == 0
    lines = lines_of(capsys.readouterr().out)
    assert lines["Python"].startswith(platform.python_version())
    assert lines["jax"] == importlib.metadata.version("jax")
    assert lines["JAX"].split()[1] in ("cpu", "gpu", "tpu")
    modules = {"launchpad": "reverb", "box2d": "Box2D", "onnx": "onnx", "video": "av"}
    for extra, module in (modules | {"tpu": "libtpu"}).items():
        if importlib.util.find_spec(module):
            assert lines[extra].startswith("present")
        else:
            assert lines[extra].startswith("missing")
            assert f'pip install ".[{extra}]"' in lines[extra]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that comes first for imports and programs. More extras are hidden."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    hide(monkeypatch, "launchpad", "Box2D", "av")
    return tmp_path


def test_broken_and_missing_packages_are_told_apart(site):
    (site / "jax.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    (site / "onnx.py").write_text("raise TypeError('protobuf is too old\\nMore advice')\n")
    lines = lines_of(report())
    assert lines["JAX"].startswith("broken (killed by signal 9)")
    assert lines["onnx"].startswith("broken (TypeError: protobuf is too old)")
    assert lines["video"].startswith("missing")


@pytest.mark.full
@pytest.mark.parametrize(("exit_status", "cuda"), [(0, "broken"), (9, "present, but")])
def test_a_gpu_that_jax_does_not_see(site, monkeypatch, exit_status, cuda):
    (site / "nvidia-smi").write_text(f"#!/bin/sh\necho NVIDIA T4\nexit {exit_status}\n")
    (site / "nvidia-smi").chmod(0o755)
    (site / "jax_cuda12_plugin.py").touch()
    hide(monkeypatch, "onnx")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    lines = lines_of(report())
    assert lines["cuda"].startswith(cuda)
    if exit_status:
        assert "Hint" not in lines
    else:
        assert "NVIDIA T4" in lines["Hint"]
        assert "JAX_PLATFORMS='cpu'" in lines["Hint"]
