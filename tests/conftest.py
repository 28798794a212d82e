import importlib.util
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

HAS_LAUNCHPAD = importlib.util.find_spec("launchpad") is not None


def pytest_configure(config):
    # Small runs spend most of their time compiling the same few programs.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="qfleet-tests-")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_collection_modifyitems(items):
    if HAS_LAUNCHPAD:
        return
    if os.environ.get("QFLEET_REQUIRE_LAUNCHPAD"):
        raise pytest.UsageError("The launchpad extra should be installed here, but is not.")
    for item in items:
        if item.get_closest_marker("launchpad"):
            item.add_marker(pytest.mark.skip(reason="needs the launchpad extra"))


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"
