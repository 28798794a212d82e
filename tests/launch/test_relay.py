"""What the caller of a run passes on from its processes."""

from qfleet.launch import hosting
from qfleet.launch.launchpad.engine import LaunchpadEngine


def test_output_is_passed_on_whole_while_its_file_stays_small(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hosting, "_MOST_OUTPUT_BYTES", 100)
    path, lines = tmp_path / "output", [f"line {number}\n" for number in range(100)]
    with path.open("w+b") as output, path.open("ab", buffering=0) as node:
        for line in lines:
            node.write(line.encode())
            hosting.print_new_output(output, LaunchpadEngine.chatter)
            assert path.stat().st_size <= 100
    assert capsys.readouterr().err == "".join(lines)


def test_reverbs_notes_are_left_out_but_not_the_reason_that_it_aborts(tmp_path, capsys):
    last_words = "[reverb/cc/table.cc:7] Check failed: size > 0\n"
    (tmp_path / "output").write_text(f"[reverb/cc/server.cc:1] Started\n{last_words}")
    with (tmp_path / "output").open("r+b") as output:
        hosting.print_new_output(output, LaunchpadEngine.chatter)
    assert capsys.readouterr().err == last_words
