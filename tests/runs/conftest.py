import shutil

import pytest

import qfleet
from tests.runs.simulators import ONE_ENV
from tests.support import train_tiny


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run of 600 one-step episodes, with checkpoints at 560 and 600. Do not change it."""
    run_dir = train_tiny(tmp_path_factory.mktemp("finished"), steps=560, **ONE_ENV).run_dir
    return qfleet.resume(run_dir, steps=600).run_dir


@pytest.fixture
def copy(finished, run_dir):
    """That run, in a directory of the test's own."""
    return shutil.copytree(finished, run_dir)
