"""What the docs show, run as a user would run it."""

import re
import shlex
import shutil
import subprocess
import sys
import warnings

import pytest

from qfleet.agents.registry import AGENTS
from scripts.settings_page import render
from tests.support import ROOT, Command, in_full_only

pytestmark = pytest.mark.slow

EXAMPLES = sorted(path.name for path in ROOT.glob("examples/own_*.py"))
IN_EVERY_RUN = {"own_agent.py", "own_loop.py"}
CHECKS = {
    "own_agent.py": lambda output: float(output.split()[-1]) > 100,
    "own_ensemble.py": lambda output: float(output.split()[-1]) > 100,
    "own_environment.py": lambda output: "Arrived after 3 steps." in output,
    "own_loop.py": lambda output: float(output.split()[-1]) > 50,  # Random play scores about 22.
}


@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else in_full_only(name) for name in EXAMPLES]
)
def test_example(tmp_path, name):
    with Command(tmp_path, ROOT / "examples" / name) as command:
        assert command.finish() == 0, command.output
        assert CHECKS[name](command.output), command.output


def test_the_readme_trains_and_plays(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with Command(tmp_path, "-c", code) as command:
        assert command.finish() == 0, command.output
        assert float(command.output.split()[-1]) > 200


def test_the_page_on_logs_goes_from_a_file_to_an_onnx_policy_and_its_estimate(tmp_path):
    page = (ROOT / "docs/logs.md").read_text()
    commands, code = (re.search(f"```{x}\n(.*?)```", page, re.DOTALL)[1] for x in ("sh", "python"))
    shutil.copy(ROOT / "examples/offers.py", tmp_path)
    for line in commands.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        with Command(tmp_path, *["-m", "qfleet"] * (program == "qfleet"), *words) as command:
            assert command.finish() == 0, command.output
            assert ("is better than the logger" in command.output) == (words[0] == "eval")
    with Command(tmp_path, "-c", code) as command:
        assert command.finish() == 0, command.output
        assert command.output.split()[-3:] == ["coupon", "['coupon'", "'nothing']"]


def test_the_agents_page_lists_every_agent():
    page = (ROOT / "docs/agents.md").read_text()
    assert all(f"| `{name}` |" in page for name in AGENTS)


@pytest.mark.parametrize("name", ["own_agent.py", "own_ensemble.py"])
def test_the_docs_show_the_example_as_it_is(name):
    page, example = (
        (ROOT / "docs/own-agents.md").read_text(),
        (ROOT / "examples" / name).read_text(),
    )
    assert example[example.index("class ") : example.index("\n\nif __name__")] in page


def test_the_settings_page_is_current():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == render(), "run: python -m scripts.settings_page"


@pytest.mark.full
def test_the_gpu_check_can_be_rehearsed(tmp_path):
    with Command(tmp_path, "-m", "benchmarks.gpu_check", "--rehearse") as command:
        assert command.process.wait() == 0, command.output
        assert len(re.findall(r"\d+% of the bare loop", command.output)) == 3
        assert "rainbow, Nature CNN" in command.output
        assert "compiled, CartPole" in command.output


def drop_the_tpu_extra_if_not_served(uv, pyproject):
    """uv resolves every extra before it runs anything, and some mirrors do not carry libtpu."""
    command = [*uv, "pip", "compile", "-", "--no-deps"]
    lookup = subprocess.run(command, input="libtpu", capture_output=True, text=True)
    if "libtpu was not found in the package registry" in lookup.stderr:
        warnings.warn("NOT TESTED: uv with the tpu extra; the index has no libtpu.", stacklevel=1)
        pyproject.write_text(re.sub(r"(?m)^tpu = .*\n", "", pyproject.read_text()))


@pytest.mark.parametrize(
    "way", ["wheel", *(pytest.param(way, marks=pytest.mark.full) for way in ("git", "uv run"))]
)
def test_the_package_runs_outside_the_checkout(tmp_path, way):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    source, uv = tmp_path / "source", (sys.executable, "-m", "uv")
    shutil.copytree(
        ROOT / "qfleet", source / "qfleet", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if way == "uv run":
        drop_the_tpu_extra_if_not_served(uv, source / "pyproject.toml")
        qfleet = (*uv, "run", "--python", sys.executable, "--project", source, "qfleet")
    else:
        if way == "wheel":
            run(*uv, "build", "--wheel", source)
            [package] = source.glob("dist/*.whl")
        else:
            author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
            for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
                run("git", *words, cwd=source)
            package = f"git+{source.as_uri()}"
        run(*uv, "venv", "--python", sys.executable, "venv")
        pins = [f"--constraint={ROOT}/constraints/python-3.11-and-later.txt"]
        run(*uv, "pip", "install", "--python", "venv", package, *pins * (sys.version_info[1] > 10))
        assert list(tmp_path.glob("venv/lib/*/site-packages/qfleet/py.typed"))
        qfleet = (tmp_path / "venv/bin/qfleet",)
    assert "Trained 2,0" in run(*qfleet, "train", "cartpole", "--steps", "2000")
