import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from qfleet.launch.launchpad.reverb.server import ReverbTable
from tests.replay.test_tables import LAYOUT, Harness
from tests.support import ROOT


def print_growth_from_a_save(folder):
    def megabytes():
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6

    replay = Harness(ReverbTable(LAYOUT, 50_000, 1.0))
    for _ in range(100):
        replay.add(np.ones(500))
    before = megabytes()
    replay.table.save(Path(folder))
    print(megabytes() - before)
    replay.table.close()


@pytest.mark.launchpad
def test_a_server_gives_back_the_memory_that_a_save_took(tmp_path):
    """In a process of its own, which has no freed memory to reuse. The save takes about 25 MB."""
    script = f"import {__name__} as test; test.print_growth_from_a_save({str(tmp_path)!r})"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
    assert float(output) < 8
