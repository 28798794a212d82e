"""`--help` shows the common settings, and `--help-all` every one."""

import re
import subprocess
import sys

from qfleet.agents.registry import SETTINGS, tagged
from tests.support import ROOT

PROGRAM = """
import contextlib, sys
from qfleet.cli import main
for flag in ("--help", "--help-all"):
    with contextlib.suppress(SystemExit):
        main(["train", flag])
    print("\\f")
print({"jax", "numpy"} & sys.modules.keys())
"""


def test_help_shows_the_common_settings_and_help_all_the_rest_without_slow_imports():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    short, whole, imported = done.stdout.split("\f")

    def settings_in(text):
        flags = re.findall(r"(?m)^  --([\w-]+)", text)
        return {flag.replace("-", "_") for flag in flags} & SETTINGS.keys()

    assert settings_in(short) == set(tagged("common"))
    assert len(settings_in(short)) == 24
    assert "--help-all" in short
    assert settings_in(whole) == SETTINGS.keys()
    assert imported.strip() == "set()"
