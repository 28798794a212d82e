"""What the docs show, run as a user would run it."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings

import pytest

from qfleet.agents.registry import AGENTS
from qfleet.cli import main
from scripts.settings_page import render
from tests.support import ROOT, Command, in_full_only

EXAMPLES = sorted(path.name for path in ROOT.glob("examples/own_*.py"))
IN_EVERY_RUN = {"own_agent.py", "own_loop.py"}
CHECKS = {
    "own_agent.py": lambda output: float(output.split()[-1]) > 100,
    "own_ensemble.py": lambda output: float(output.split()[-1]) > 100,
    "own_environment.py": lambda output: "Arrived after 3 steps." in output,
    "own_loop.py": lambda output: float(output.split()[-1]) > 50,  # Random play scores about 22.
}


@pytest.fixture
def output(tmp_path, monkeypatch, capsys):
    """Gives what has been printed, by programs that run in a folder of their own."""
    monkeypatch.chdir(tmp_path)
    return lambda: capsys.readouterr().out


def first_block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def run_as_main(code):
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else in_full_only(name) for name in EXAMPLES]
)
def test_example(output, name):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    printed = output()
    assert CHECKS[name](printed), printed


@pytest.mark.usefixtures("optimised")
def test_the_readme_beats_its_rule_and_plays(output):
    run_as_main(first_block("README.md", "python"))
    printed = output()
    assert re.search(r"(?m)^reorder .* the first is better$", printed), printed
    assert int(printed.split()[-1]) in range(9)


def test_the_page_on_logs_goes_from_a_file_to_an_onnx_policy_and_its_estimate(output, monkeypatch):
    shutil.copy(ROOT / "examples/offers.py", ".")
    for line in first_block("docs/logs.md", "sh").replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "qfleet":
            assert main(words) == 0
        else:
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
        assert ("is better than the logger" in output()) == (words[0] == "eval")
    run_as_main(first_block("docs/logs.md", "python"))
    assert output().split()[-3:] == ["coupon", "['coupon'", "'nothing']"]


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
    some = ("--only", "r2d2 on CartPole", "cql on a log", "atari-rainbow")
    with Command(tmp_path, "-m", "benchmarks.gpu_check", "--rehearse", *some) as command:
        assert command.process.wait() == 0, command.output
        assert command.output.count("is 0.00% from what the CPU does") == 2
        assert re.search(r'"updates_per_second": [1-9].*"bare": [1-9]', command.output)


def drop_the_tpu_extra_if_not_served(uv, pyproject):
    """uv resolves every extra before it runs anything, and some mirrors do not carry libtpu."""
    command = [*uv, "pip", "compile", "-", "--no-deps"]
    lookup = subprocess.run(command, input="libtpu", capture_output=True, text=True)
    if "libtpu was not found in the package registry" in lookup.stderr:
        warnings.warn("NOT TESTED: uv with the tpu extra; the index has no libtpu.", stacklevel=1)
        pyproject.write_text(re.sub(r"(?m)^tpu = .*\n", "", pyproject.read_text()))


UV = (sys.executable, "-m", "uv")


def run(folder, *command, env=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what the package is built from."""
    folder, caches = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "qfleet", folder / "qfleet", ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_the_wheel_holds_the_whole_package_and_its_command_runs(tmp_path, source):
    """It borrows this environment's dependencies. The next test installs them too."""
    run(tmp_path, *UV, "build", "--wheel", source)
    [wheel] = source.glob("dist/*.whl")
    site = tmp_path / "site"
    run(tmp_path, *UV, "pip", "install", "-p", sys.executable, "--no-deps", "--target", site, wheel)

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "qfleet").rglob("*.*")}

    assert files(site) == files(source)
    assert (site / "qfleet/py.typed").exists()
    env = os.environ | {"PYTHONPATH": str(site)}
    where = run(tmp_path, sys.executable, "-c", "import qfleet; print(qfleet.__file__)", env=env)
    assert where.startswith(str(site))
    command = (site / "bin/qfleet", "train", "cartpole", "--steps", "2000")
    assert "Trained 2,0" in run(tmp_path, *command, env=env)


@pytest.mark.full
@pytest.mark.parametrize("way", ["git", "uv run"])
def test_the_package_installs_with_its_dependencies(tmp_path, source, way):
    if way == "uv run":
        drop_the_tpu_extra_if_not_served(UV, source / "pyproject.toml")
        qfleet = (*UV, "run", "--python", sys.executable, "--project", source, "qfleet")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run(source, "git", *words)
        run(tmp_path, *UV, "venv", "--python", sys.executable, "venv")
        install = [*UV, "pip", "install", "--python", "venv", f"git+{source.as_uri()}"]
        if sys.version_info >= (3, 11):
            install.append(f"--constraint={ROOT}/constraints/python-3.11-and-later.txt")
        run(tmp_path, *install)
        assert list(tmp_path.glob("venv/lib/*/site-packages/qfleet/py.typed"))
        qfleet = (tmp_path / "venv/bin/qfleet",)
    assert "Trained 2,0" in run(tmp_path, *qfleet, "train", "cartpole", "--steps", "2000")


def test_the_notebook_runs_on_a_kernel_and_shows_its_results(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    shutil.copy(ROOT / "examples/inventory.py", tmp_path)
    text = (ROOT / "examples/service_level.ipynb").read_text()
    notebook = nbformat.reads(text.replace("40_000", "2000, samples_per_insert=1"), 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    training, comparison, report = (x.outputs for x in notebook.cells if x.cell_type == "code")
    bar, result = (x.data["text/html"] for x in training if "data" in x)
    assert '<progress value="2000" max="2000">' in bar
    assert not any("step " in x.get("text", "")[:5] for x in training)
    for html in (result, comparison[-1].data["text/html"]):
        assert "<table" in html
        assert "lost/demand&lt;=0.02" in html
    assert "<iframe" in report[-1].data["text/html"]
    assert (tmp_path / "inventory.html").exists()


@pytest.mark.full
def test_the_simpy_page_runs_to_onnx(output):
    blocks = re.findall(
        "```python\n(.*?)```", (ROOT / "docs/simulations.md").read_text(), re.DOTALL
    )
    assert blocks[0].partition("now):")[2] in (ROOT / "examples/shop.py").read_text()
    run_as_main("\n".join(blocks).replace("600_000", "3000").replace("episodes=500", "episodes=5"))
    assert re.search(r"\n\[[012]\]\n$", output())
