"""Writes docs/settings.md from the settings' declarations."""

from collections.abc import Mapping
from pathlib import Path

from qfleet.agents.registry import AGENTS, GENERAL, OF_AGENTS, takers_of
from qfleet.cli.flags import GROUPS, default_text
from qfleet.config.declare import describe
from qfleet.config.presets import MEMORY_DEFAULTS, PRESETS, SEQUENCES_PER_BATCH, games
from qfleet.config.presets.untuned import IMAGE_DEFAULTS, IN_REWARD_UNITS, SELF_PLAY, UNTUNED

INTRODUCTION = """\
<!-- Written by `python -m scripts.settings_page`. -->
# Settings

A setting has one name: `n_step` in Python and TOML, `--n-step` on the command line. Flags beat a
file or preset. `none` stands for Python's `None`. A switch is `--noisy`, `--no-noisy` or
`--noisy false`. Unknown names are errors.

```toml
env = "my_simulator:make"
agent = "rainbow"
steps = 1e6
hidden_sizes = [256, 256]
samples_per_insert = "none"

[env_kwargs]
difficulty = 3
```

Run that with `qfleet train FILE.toml`. Settings marked † cannot change on `resume`.

A value beyond a stated limit is refused at once, and so is a run that cannot fit the memory: the
machine's, a container's or `ulimit`'s. A config file may have 64 MB, `env_kwargs` 50 levels, and
`hidden_sizes` 200 layers.
"""


def listed(settings: Mapping[str, object]) -> str:
    return ", ".join(f"`{name}={value}`" for name, value in settings.items())


def takers(name: str) -> str:
    return f" ({', '.join(takers_of(name))})" if name in OF_AGENTS else ""


def render() -> str:
    lines = [INTRODUCTION]
    for title, group in GROUPS.items():
        lines += [
            f"## {title}\n",
            "| Setting | Takes | At most | Default | Meaning |",
            "|-|-|-|-|-|",
        ]
        for name, declared in group.items():
            most = "" if declared.at_most is None else f"{declared.at_most:,}"
            cells = (
                f"`{name}`{' †' * declared.fixed}",
                describe(declared),
                most,
                default_text(name),
            )
            lines.append(f"| {' | '.join(cells)} | {declared.help}{takers(name)} |")
        lines.append("")
    lines += ["## What an agent's name sets\n", "| [Agent](agents.md) | Sets |", "|-|-|"]
    lines += [f"| `{name}` | {listed(a.parts)} |" for name, a in AGENTS.items() if a.parts]
    lines += [
        "\nTo switch off one of Rainbow's six parts: `--no-double`, `--no-dueling`,",
        "`--priority-exponent 0`, `--n-step 1`, `--no-distributional` or `--no-noisy`.\n",
        "## Presets\n",
        "A preset's environments are shared out among the actors, unless you set",
        "`envs_per_actor`.\n",
        "| Preset | Sets | With C51, also | With several actors, also |",
        "|-|-|-|-|",
        *(f"| `{name}` | {' | '.join(map(listed, p[:3]))} |" for name, p in PRESETS.items()),
        "\n| Preset | With this agent | Also sets |",
        "|-|-|-|",
        *(
            f"| `{name}` | `{agent}` | {listed(changes)} |"
            for name, preset in PRESETS.items()
            for agent, changes in preset.agents.items()
        ),
        "\n## Which defaults apply\n",
        "The tables give the [defaults](learning.md#defaults) of a run with no preset.",
        "Presets, games, and a stored config that lacks a setting start from these instead:",
        f"{listed({name: GENERAL[name].default for name in UNTUNED if name != 'action_mask'})}.",
        "`normalize_rewards` is also off if you give any of",
        f"`{'`, `'.join(IN_REWARD_UNITS.split())}`.\n",
        "With no preset, a budget below the usual one [sets the pace](learning.md#defaults).",
        f"With no preset, images of over 1,024 numbers get {listed(IMAGE_DEFAULTS)}.",
        f"An Atari game also gets {listed(games.ATARI)}.",
        f"A MinAtar game gets {listed(games.MINATAR)}.",
        *(
            f"With no preset, `{name}` gets {listed(recipe.untuned)}."
            for name, recipe in AGENTS.items()
            if recipe.untuned
        ),
        "With no preset, noisy and soft agents but `boot-dqn` get `epsilon_end=0`, and a fifth of",
        "the budget as `epsilon_decay_steps`.",
        "A run on a log has [defaults of its own](logs.md#agents).",
        f"Self-play gets {listed(SELF_PLAY)}, and ten evaluations, with any agent and actors.",
        f"With `memory`, `batch_size` is {SEQUENCES_PER_BATCH}, and what none of these sets is",
        f"{listed(MEMORY_DEFAULTS)}.\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/settings.md").write_text(render())
