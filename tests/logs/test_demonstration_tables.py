"""Demonstrations in CSV files, as people save them."""

import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from qfleet.envs.spaces import make_spec
from qfleet.logs.reading import read_demonstrations
from tests.envs.quirky import Cue, train_cue

SPEC = make_spec(spaces.Box(-9, 9, (2,)), spaces.Discrete(3), {})
CLEAN = """episode,step,x,y,action,reward,terminated
a,0,0.5,1,2,1.5,0
a,1,1.5,2,0,-1,1
b,0,3,4,1,0.25,0
b,1,5,6,1,7,0
"""
LINES = CLEAN.splitlines()


def read(tmp_path, text, spec=SPEC, name="shown.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_demonstrations(str(tmp_path / name), spec)


def test_an_episode_that_merely_stops_is_cut_off(tmp_path):
    expected = [
        ({"observation": [[0.5, 1], [1.5, 2], [1.5, 2]]}, [2, 0], [1.5, -1], [1, 0]),
        ({"observation": [[3, 4], [5, 6]]}, [1], [0.25], [1]),
    ]
    np.testing.assert_equal(read(tmp_path, CLEAN), expected)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ", "),
        "Shown, in March\n\n" + CLEAN.title().replace("\nB,0", "\n,,,\n\nB,0").rstrip(),
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
        "\n".join(f"{n or ''},{line}," for n, line in enumerate(LINES)),
        "\n".join(LINES[n] for n in (0, 2, 4, 3, 1)),
    ],
)
def test_other_ways_of_saving_it_change_nothing(tmp_path, text):
    np.testing.assert_equal(read(tmp_path, text), read(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("0.25", ""), "line 4: reward is '', which is not a number"),
        (CLEAN.replace("0.25", "0,25"), "line 4, has more cells"),
        (CLEAN.replace("b,1", "b,0"), "repeats a step"),
        (CLEAN.replace("step", "z"), "2 columns for the observation, and has 3: z, x, y"),
        (CLEAN.replace("reward", "pay"), "no header"),
        (CLEAN.replace("y", "X"), "two columns"),
        (CLEAN.replace(",2,1.5", ",3,1.5"), "outside the action space"),
        (LINES[0], "no episode"),
    ],
)
def test_a_fault_is_named(tmp_path, text, cause):
    with pytest.raises(qfleet.InputError, match=cause):
        read(tmp_path, text)


def test_a_dicts_fields_are_found_by_name(tmp_path):
    space = spaces.Dict(Speed=spaces.Box(-9, 9, (2,)), gear=spaces.Discrete(5))
    text = "speed_1,gear,speed_0,action_0,action_1,reward,terminated\n2,4,1,1,0,5,1\n"
    [episode] = read(tmp_path, text, make_spec(space, spaces.MultiBinary(2), {}))
    shown = {"observation/Speed": [[1, 2]] * 2, "observation/gear": [4, 4]}
    np.testing.assert_equal(episode[:2], (shown, [[1, 0]]))


def test_any_number_of_different_actions_go_to_their_bins(tmp_path):
    spec = make_spec(spaces.Box(-9, 9, (1,)), spaces.Box(0, 1, (1,)), {}, bins=2)
    lines = "".join(f"0,{n / 1999},0,{int(n == 1999)}\n" for n in range(2000))
    [episode] = read(tmp_path, f"x,action,reward,terminated\n{lines}", spec)
    assert episode.actions.ravel().tolist() == [0] * 1000 + [1] * 1000


def test_another_format_is_refused_with_the_list(tmp_path):
    with pytest.raises(qfleet.InputError, match=r"no format.*\.csv, \.tsv, .*\.npz"):
        read(tmp_path, "[{}]", name="shown.xml")


def test_a_file_of_perfect_play_teaches_it(tmp_path):
    env, lines = Cue(), ["o0,o1,o2,action,reward,terminated"]
    for seed in range(5):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            shown, action = observation, env.cue
            observation, reward, ended, _, _ = env.step(action)
            lines.append(",".join(map(str, [*shown, action, reward, ended])))
    (path := tmp_path / "shown.csv").write_text("\n".join(lines))
    settings = {"agent": "dqfd", "demonstrations": path, "pretraining_steps": 200, "steps": 50}
    assert train_cue(tmp_path / "run", **settings).summary["eval_return"] == 10
