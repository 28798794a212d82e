"""The manual's links lead somewhere, and the source is described as contributors are told."""

import ast
import collections
import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = {
    path: ast.parse(path.read_text())
    for path in sorted(ROOT.glob("qfleet/**/*.py"))
    if path.name != "__main__.py"
}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def public_classes():
    for path, module in MODULES.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield str(path.relative_to(ROOT)), node


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = []
    for target in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)[)"]', page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(target)
    assert broken == []


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_every_file_that_contributors_are_sent_to_exists(name):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / name).read_text())
    assert paths
    assert [x for x in paths if not ((ROOT / x).exists() or (ROOT / "qfleet" / x).exists())] == []


def test_every_module_and_public_class_has_a_docstring():
    assert [path for path, module in MODULES.items() if not ast.get_docstring(module)] == []
    assert [node.name for _, node in public_classes() if not ast.get_docstring(node)] == []


def test_no_two_public_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path, node in public_classes():
        homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
