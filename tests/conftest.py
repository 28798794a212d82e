import importlib.util
import os
import shutil
import socket
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

UNOPTIMISED = "--xla_backend_optimization_level=0"
HAS_LAUNCHPAD = importlib.util.find_spec("launchpad") is not None
HAS_RAY = importlib.util.find_spec("ray") is not None


def pytest_configure(config):
    state = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="qfleet-state-")
    config.add_cleanup(lambda: shutil.rmtree(state, ignore_errors=True))
    # Small runs spend most of their time compiling the same few programs.
    os.environ["XLA_FLAGS"] = f"{UNOPTIMISED} {os.getenv('XLA_FLAGS', '')}"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".venvs/jax-cache"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Its idle threads spin, and would take the core of another process that runs tests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("clusters") and "clusters" not in os.getenv("QFLEET_REQUIRE", ""):
        pytest.skip("left to `make test-clusters`")
    lacks = {"launchpad": _lack_of_launchpad, "ray": _lack_of_a_safe_ray, "cuda": _lack_of_cuda}
    for marker, lack in lacks.items():
        if item.get_closest_marker(marker) and (reason := lack()):
            is_required = marker in os.environ.get("QFLEET_REQUIRE", "")
            (pytest.fail if is_required else pytest.skip)(reason)


def _lack_of_launchpad():
    return None if HAS_LAUNCHPAD else "needs the launchpad extra"


def _lack_of_cuda():
    return None if importlib.util.find_spec("jax_cuda12_plugin") else "needs the cuda extra"


def _lack_of_a_safe_ray():
    if not HAS_RAY:
        return "needs the ray extra"
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        return "Ray queries cloud metadata, so run this under scripts/offline"
    return None


@pytest.fixture
def optimised(monkeypatch):
    """Compiles acting and learning as a user's run does, which pays in a long run."""
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(UNOPTIMISED, "").strip())


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"
