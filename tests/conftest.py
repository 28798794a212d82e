import importlib.util
import os

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

HAS_LAUNCHPAD = importlib.util.find_spec("launchpad") is not None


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
