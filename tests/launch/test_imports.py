"""What forking and quick starts need: some processes must do without the heavy libraries."""

import subprocess
import sys

import pytest

from tests.support import ROOT

LAUNCHPAD = "qfleet.launch.launchpad"


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (f"{LAUNCHPAD}.host", "numpy"),  # It must first limit NumPy's threads.
        (f"{LAUNCHPAD}.program, {LAUNCHPAD}.node_commands, {LAUNCHPAD}.replay_node", "jax numba"),
        ("qfleet.launch.ray.host", "ray numba"),  # It must first set Ray's variables.
    ],
    ids=["launchpad-host", "replay-node", "ray-host"],
)
def test_a_process_imports_no_more_than_it_may(modules, unwanted):
    script = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert not set(unwanted.split()) & set(imported.split())
