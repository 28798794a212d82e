"""What the supervisor passes on from its processes."""

from qfleet.launch import supervisor


def test_output_is_passed_on_whole_while_its_file_stays_small(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "_MOST_OUTPUT_BYTES", 100)
    path, lines = tmp_path / "output", [f"line {number}\n" for number in range(100)]
    with (
        path.open("w+b") as output,
        (tmp_path / "letters").open("w+b") as letters,
        path.open("ab", buffering=0) as node,
    ):
        relay = supervisor._Relay(print, letters, output)
        for line in lines:
            node.write(line.encode())
            relay.pass_on()
            assert path.stat().st_size <= 100
    assert capsys.readouterr().err == "".join(lines)
