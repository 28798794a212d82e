"""Frames on their way from actors, through each kind of table, to a batch."""

import contextlib
import multiprocessing
import zlib
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pytest

from qfleet.actors.adders import NStepAdder
from qfleet.config.settings import Config, LearningSettings
from qfleet.envs.batched import Step
from qfleet.launch.tables import open_table
from qfleet.replay.table import Layout
from qfleet.runs.task import Task

KINDS = [
    pytest.param({}, id="plain"),
    pytest.param({"replay_compression": True}, id="compressed"),
    pytest.param({"replay": "reverb"}, id="reverb", marks=pytest.mark.launchpad),
]
FIELDS = {"a_tm1": "int32", "r_t": "float32", "discount_t": "float32"}
LAYOUT = Layout({"observation": ("uint8", (84, 84))}, {"s_tm1": 4, "s_t": 4}, FIELDS)


def table_of(kind, capacity, saved=None, staging=None):
    settings = LearningSettings(min_replay_size=1, max_replay_size=capacity, **kind)
    return contextlib.closing(open_table(settings, LAYOUT, saved, staging))


class Player:
    """Plays short games of Breakout. Each transition's action is replaced by a name of its own."""

    def __init__(self, writer):
        limit = {"max_num_frames_per_episode": 60 + 12 * writer}
        task = Task.of(Config(env="ALE/Breakout-v5", env_kwargs=limit, noop_max=5))
        self.envs = task.source.make_batched(task.spec, 2, "auto", writer)
        first = self.envs.reset(writer)
        self.blocks = NStepAdder(LAYOUT, writer, first, n_step=3, discount=0.5, frame_stack=4)
        self.games = [[frame] for frame in first["observation"]]
        self.random = np.random.default_rng(writer)

    def block(self, seen):
        """`seen` gets each transition's game so far, and its place in that game."""
        for _ in range(5):
            names = np.arange(2) + len(seen)
            seen += [(game, len(game) - 1) for game in self.games]
            step = self.envs.step(self.random.integers(4, size=2))
            self.blocks.add(names, step)
            for index, frame in enumerate(step.observation["observation"]):
                if step.first[index]:
                    self.games[index] = []
                self.games[index].append(frame)
        return self.blocks.build()


def stack_at(game, place):
    return [game[max(0, earlier)] for earlier in range(place - 3, place + 1)]


def assert_stacks_are_as_seen(table, seen):
    data = table.sample(64).data
    assert data["s_t"]["observation"].dtype == np.uint8
    for row, name in enumerate(data["a_tm1"]):
        game, place = seen[name]
        later = min(place + 3, len(game) - 1)
        np.testing.assert_array_equal(data["s_tm1"]["observation"][row], stack_at(game, place))
        np.testing.assert_array_equal(data["s_t"]["observation"][row], stack_at(game, later))


@pytest.mark.parametrize("kind", KINDS)
def test_each_sampled_stack_is_what_the_actor_saw_also_after_saving(kind, tmp_path):
    players, seen = [Player(0), Player(1)], []
    with table_of(kind, 60, staging=tmp_path / "staging") as table:
        for _ in range(14):
            for player in players:
                table.insert(player.block(seen))
                assert_stacks_are_as_seen(table, seen)
        (saved := tmp_path / "saved").mkdir()
        table.save(saved)
    assert len({id(game) for game, _ in seen}) > 10
    assert len({zlib.crc32(game[place]) for game, place in seen}) > 50
    for other in [kind] if "replay" in kind else [{}, {"replay_compression": True}]:
        with table_of(other, 60, saved, tmp_path / "staging") as table:
            assert len(table) == 60
            table.insert(Player(2).block(seen))
            assert_stacks_are_as_seen(table, seen)


def endless_noise(steps):
    """Blocks of one episode whose frames cannot be compressed."""
    random, no, yes = np.random.default_rng(0), np.zeros(1, bool), np.ones(1, bool)

    def frame():
        return {"observation": random.integers(256, size=(1, 84, 84), dtype=np.uint8)}

    blocks = NStepAdder(LAYOUT, 0, frame(), n_step=3, discount=0.5, frame_stack=4)
    for _ in range(steps // 50):
        for _ in range(50):
            blocks.add(np.zeros(1, int), Step(frame(), no, yes, np.ones(1), np.ones(1), no, None))
        yield blocks.build()


def bytes_per_item_in_an_endless_episode(kind):
    process, capacity = psutil.Process(), 3000
    with table_of(kind, capacity) as table:
        blocks = endless_noise(5 * capacity)
        table.insert(next(blocks))
        assert table.sample(8).data["r_t"].tolist() == [1.75] * 8
        before = process.memory_info().rss
        for block in blocks:
            table.insert(block)
        assert len(table) == capacity
        return (process.memory_info().rss - before) / capacity


@pytest.mark.parametrize("kind", KINDS)
def test_an_endless_episode_is_sampled_in_bounded_memory(kind):
    # In this process, the resident size would depend on what earlier tests did to the allocator.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        size = fresh.submit(bytes_per_item_in_an_endless_episode, kind).result()
    # Copies for each stack would take eight times the frames, and keeping them all five.
    assert size < 3 * 84 * 84


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_table_holds_each_frame_once(kind, tmp_path):
    with table_of(kind, 1000, staging=tmp_path / "staging") as table:
        for block in endless_noise(200):
            table.insert(block)
        (saved := tmp_path / "saved").mkdir()
        table.save(saved)
        size = sum(path.stat().st_size for path in saved.rglob("*") if path.is_file())
        assert 200 * 84 * 84 < size < 1.1 * 200 * 84 * 84
        assert size < 1.01 * table.size_on_disk()
