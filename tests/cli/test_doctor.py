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
    """A folder that comes first for imports and programs. The slowest extra is hidden."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(sys.modules, "launchpad", None)
    return tmp_path


def test_broken_and_missing_packages_are_told_apart(site, monkeypatch):
    (site / "jax.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    (site / "onnx.py").write_text("raise TypeError('protobuf is too old\\nMore advice')\n")
    monkeypatch.setitem(sys.modules, "av", None)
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
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    lines = lines_of(report())
    assert lines["cuda"].startswith(cuda)
    if exit_status:
        assert "Hint" not in lines
    else:
        assert "NVIDIA T4" in lines["Hint"]
        assert "JAX_PLATFORMS='cpu'" in lines["Hint"]
