"""Writes docs/settings.md from the settings' declarations, the agents and the presets."""

from collections.abc import Mapping
from pathlib import Path

from qfleet.agents.registry import AGENTS, OF_AGENTS, SETTINGS, takers_of
from qfleet.cli.flags import BY_TITLE, COMMON, GROUPS, default_text
from qfleet.config import presets
from qfleet.config.declare import Declaration, describe

INTRODUCTION = """\
<!-- Written by `python -m scripts.settings_page`. -->
# Settings

A setting has one name: `n_step` in Python and TOML, `--n-step` on the command line. `none` stands
for Python's `None`. A switch is `--noisy`, `--no-noisy` or `--noisy false`. Unknown names are
errors. Settings marked † cannot change on `resume`.

`qfleet train --help` shows the common settings, and `--help-all` the rest. `--dry-run` shows the
value that each has in your run, and why.
"""

ORIGINS = """\
## Where a value comes from

There are four layers, and each beats those before it.

1. The default, as in these tables. One that is `auto` follows from other settings, and from the
   environment or log. [The reasons](learning.md#defaults) have a page, and the formulas end
   `qfleet/config/resolve.py`.
2. [The agent](#what-an-agents-name-sets).
3. [The preset](#presets). It leaves alone the parts that define an agent, unless it names that one.
4. You: the network of `init_from`, then a config file, then flags or keywords.

`qfleet train cartpole --agent c51 --seed 3 --dry-run` trains nothing, and prints lines like these:

```text
agent = "c51"                               # given
steps = 100000                              # preset cartpole, for c51
seed = 3                                    # given
n_step = 1                                  # agent c51
discount = 0.99                             # default
```

Giving a setting the value that it already has changes nothing. Another value may move an `auto`:
`--actors 4` explores by the ladder, and with `--epsilon-end 0.2` by the schedule. A run names any
setting that you gave and that has no effect, though it cannot know what your own agent ignores.
Give `auto` to take a setting back from an agent or a preset, as in `--n-step auto`.

These are in the reward's units: {in_units}.
Changing one from the value that the default, agent or preset gives it switches
`normalize_rewards` off.

## Config files

```toml
env = "my_simulator:make"
agent = "rainbow"
steps = 1e6
hidden_sizes = [256, 256]
samples_per_insert = "none"

[env_kwargs]
difficulty = 3
```

Run that with `qfleet train FILE.toml`. A line such as `preset = "cartpole"` lays the file over that
preset.

A run's `config.toml` and the output of `--dry-run` are config files too. They hold every value,
and list in `given` the settings that you gave; a dry run does so in a comment, which is read too.
Training from one gives exactly its values, with any that you have edited. With a flag, such as
`--agent` or `--steps`, the values that you gave or edited stay, and the rest follow the flag.
`resume` keeps every value that you do not change. A dry run hides text and long numbers in
`env_kwargs`, so give those again.

A value beyond a stated limit is refused at once, and so is a run that cannot fit the memory: the
machine's, a container's or `ulimit`'s. A config file may have 64 MB, `env_kwargs` 50 levels, and
`hidden_sizes` 200 layers.
"""

RAINBOW = """
To switch off one of Rainbow's six parts: `--no-double`, `--no-dueling`,
`--priority-exponent 0`, `--n-step 1`, `--no-distributional` or `--no-noisy`.
"""

PRESETS = """\
## Presets

A preset's `envs_per_actor` is shared among the actors, its `v_min` and `v_max` are multiplied by
`reward_scale`, and its `min_replay_size` is cut to half the budget. With memory, `batch_size` is
left at its default.

With an `env` of another kind than its own, a preset gives up the settings that depend on the size
of rewards or observations: {with_units}.
The Atari presets keep theirs, since they clip rewards. On a log, a
preset gives up those, and every setting whose default is `auto`.

Every preset starts from {base}. With memory it starts from {with_memory}, and for noisy and soft
agents from {exploring}.
"""


def listed(settings: Mapping[str, object]) -> str:
    return ", ".join(f"`{name}={value}`" for name, value in settings.items())


def with_units(*units: str) -> str:
    return ", ".join(f"`{name}`" for name, x in SETTINGS.items() if x.units in units)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|-" * len(header) + "|")
    return "\n".join(lines) + "\n"


def group_section(title: str, group: Mapping[str, Declaration]) -> str:
    rows = []
    for name, declared in group.items():
        mark = " †" if declared.fixed else ""
        most = "" if declared.at_most is None else f"{declared.at_most:,}"
        takers = f" ({', '.join(takers_of(name))})" if name in OF_AGENTS else ""
        meaning = f"{declared.help}{takers}"
        rows.append([f"`{name}`{mark}", describe(declared), most, default_text(name), meaning])
    above = ", ".join(f"`{name}`" for name in BY_TITLE.get(title, ()) if name in COMMON)
    note = f"Also {above}, among the [common settings](#common-settings).\n\n" if above else ""
    return f"## {title}\n\n{note}" + table(
        ["Setting", "Takes", "At most", "Default", "Meaning"], rows
    )


def agents_section() -> str:
    rows = [
        [f"`{name}`", listed(recipe.parts), listed(recipe.defaults)]
        for name, recipe in AGENTS.items()
        if recipe.parts or recipe.defaults
    ]
    header = ["[Agent](agents.md)", "Its parts", "Unless a preset says otherwise"]
    return f"## What an agent's name sets\n\n{table(header, rows)}{RAINBOW}"


def presets_section() -> str:
    text = PRESETS.format(
        with_units=with_units("reward", "return", "observation"),
        base=listed(presets.BASE),
        with_memory=listed(presets.BASE_WITH_MEMORY),
        exploring=listed(presets.BASE_WITH_OWN_EXPLORATION),
    )
    rows, for_agents = [], []
    for name, preset in presets.PRESETS.items():
        cases = (preset.settings, preset.distributional, preset.several_actors)
        rows.append([f"`{name}`", *map(listed, cases)])
        for agent, changes in preset.agents.items():
            for_agents.append([f"`{name}`", f"`{agent}`", listed(changes)])
    for name, preset in presets.FAMILIES.items():
        rows.append([f"Chosen {name} if you name none", listed(preset.settings), "", ""])
    main = table(["Preset", "Sets", "With C51, also", "With several actors, also"], rows)
    return "\n".join([text, main, table(["Preset", "With this agent", "Also sets"], for_agents)])


def render() -> str:
    common, *others = (group_section(title, group) for title, group in GROUPS.items())
    origins = ORIGINS.format(in_units=with_units("reward"))
    return "\n".join([INTRODUCTION, common, origins, *others, agents_section(), presets_section()])


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/settings.md").write_text(render())
