"""The benchmarks reach into qfleet's internals, so a change there could break them unseen."""

import importlib
import re

import pytest

from benchmarks import harness, tables
from benchmarks.suites import SUITES
from tests.support import ROOT

PROBES = sorted(path.stem for path in ROOT.glob("benchmarks/probes/[!_]*.py"))
MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
PUBLISHED = sorted(set(re.findall(r"(?m)^<!-- ([\w-]+) -->$", MANUAL)) - {"end"})
ON_COURIER = {"variables"}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.launchpad) if x in ON_COURIER else x for x in PROBES]
)
def test_a_probe_imports(name):
    assert importlib.import_module(f"benchmarks.probes.{name}").__doc__


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_manual_shows_the_stored_results(name):
    [shown] = re.findall(rf"<!-- {name} -->\n(.*?)\n<!-- end -->", MANUAL, flags=re.DOTALL)
    results = harness.stored(name)
    assert shown == f"{SUITES[name].table(results)}\n\n{tables.machines(results)}"
