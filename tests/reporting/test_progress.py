"""What a run shows as it goes."""

import pytest

from qfleet.config.settings import Config
from qfleet.reporting.progress import listening
from qfleet.runs.directory import RunDirectory


@pytest.mark.parametrize(("speed", "ending"), [(10, "ratio 2  0:01:00 left"), (0, "ratio 2")])
def test_the_time_left_is_shown_once_there_is_a_speed(capsys, tmp_path, speed, ending):
    row = {"env_steps": 400, "replay_size": 300, "samples_per_insert": 2, "loss": 1}
    with listening(Config(env="any", steps=1000), RunDirectory(tmp_path)) as show:
        show(row | {"steps_per_second": speed})
    assert capsys.readouterr().err == f"step 400/1,000  {speed} steps/s  replay 300  {ending}\n"
