"""qfleet writes and reads Reverb's messages itself. Reverb's own client is the judge of both."""

import contextlib

import numpy as np
import pytest

from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.reverb.client import ReverbClient
from qfleet.launch.launchpad.reverb.encoding import TABLE, SampleBuffer, insert_request
from qfleet.launch.launchpad.reverb.server import ReverbTable
from tests.launch.launchpad.reverb_fuzzing import fuzz
from tests.replay.test_tables import LAYOUT

pytestmark = pytest.mark.launchpad


@pytest.fixture
def clients():
    with (
        contextlib.closing(ReverbTable(LAYOUT, 1000, 0)) as server,
        contextlib.closing(ReverbClient(server.address)) as ours,
    ):
        yield ours, import_launchpad_module("reverb").Client(server.address)


def random_rows(count, width):
    return np.random.default_rng(0).integers(256, size=(count, width), dtype=np.uint8)


def drawn(client, count, widths):
    batch = SampleBuffer(count, [(np.dtype([("bytes", "u1", (width,))]), 1) for width in widths])
    client.draw(batch, np.arange(count))
    return batch


@pytest.mark.parametrize(
    ("count", "width", "per_chunk"), [(1, 1, 16), (37, 44, 16), (16, 8, 16), (3, 20_000, 1)]
)
def test_reverb_reads_what_we_write_and_a_repeat_adds_nothing(clients, count, width, per_chunk):
    ours, reverbs = clients
    rows, priorities = random_rows(count, width), np.arange(count) / 3
    request = insert_request(TABLE, rows, priorities, per_chunk)
    for _ in range(2):
        ours.send_items(request, count)
        assert reverbs.server_info()[TABLE].current_size == ours.size() == count
    seen = set()
    for info, [row] in reverbs.sample(TABLE, 40 * count, emit_timesteps=False):
        seen.add(index := round(info.priority * 3))
        assert info.priority == priorities[index]
        np.testing.assert_array_equal(row, rows[index], strict=True)
    assert len(seen) == count


def test_we_read_what_reverb_writes_though_an_item_spans_responses(clients):
    """A response ends at a megabyte. Zeros are compressed, and a priority of 0 is left out."""
    ours, reverbs = clients
    widths = [700_000, 700_000, 300, 5]
    columns = [random_rows(7, width) for width in widths]
    columns[2][:, 10:] = 0
    with reverbs.trajectory_writer(num_keep_alive_refs=4) as writer:
        for column, per_chunk in enumerate([1, 1, 1, 4]):
            writer.configure((column,), num_keep_alive_refs=4, max_chunk_length=per_chunk)
        for index in range(7):
            writer.append([column[index] for column in columns])
            writer.create_item(TABLE, float(index), [history[-1] for history in writer.history])
    keys = {i.priority: i.key for i, _ in reverbs.sample(TABLE, 150, emit_timesteps=False)}
    batch = drawn(ours, 40, widths)
    assert batch.keys.tolist() == [keys[priority] for priority in batch.priorities]
    np.testing.assert_allclose(batch.probabilities, 1 / 7)
    for part, column in zip(batch.parts, columns, strict=True):
        np.testing.assert_array_equal(part["bytes"][:, 0], column[batch.priorities.astype(int)])


@pytest.mark.parametrize("widths", [[100], [2], [44, 44]])
def test_items_of_another_shape_are_refused(clients, widths):
    clients[0].send_items(insert_request(TABLE, random_rows(1, 44), np.ones(1), 16), 1)
    with pytest.raises(ValueError, match="not of this run's shape"):
        drawn(clients[0], 1, widths)


def test_any_answer_gives_whole_items_or_one_clear_error():
    outcomes = fuzz(seed=0, count=3000)
    assert min(outcomes["read"], outcomes["refused"]) > 300
