"""Windows has no `fcntl`, and so no qfleet."""

import pytest

from tests.support import Command


@pytest.mark.parametrize("start", ["import qfleet", "import runpy; runpy.run_module('qfleet')"])
def test_windows_is_sent_to_wsl(tmp_path, start):
    with Command(tmp_path, "-c", f"import sys; sys.modules['fcntl'] = None; {start}") as command:
        assert command.finish() != 0
    assert "Install it in WSL" in command.output.splitlines()[-1]
    assert "fcntl" not in command.output
