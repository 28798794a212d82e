import platform

import psutil
import pytest

import qfleet
from tests.support import TINY


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Needs glibc's allocator.")
def test_a_checkpoint_gives_freed_memory_back(run_dir):
    pieces, sizes = [], []

    def leave_holes(row):
        if not sizes:  # The pieces that stay keep glibc from shrinking its heap.
            pieces.extend([bytes([n % 256]) * 50_000 for n in range(8000)][::100])
            sizes.append(psutil.Process().memory_info().rss)

    qfleet.train(env="CartPole-v1", run_dir=run_dir, on_metrics=leave_holes, **TINY)
    assert psutil.Process().memory_info().rss < sizes[0] - 200e6
